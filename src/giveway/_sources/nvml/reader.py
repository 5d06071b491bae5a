"""Reading this machine's GPUs. A sick driver can hang or crash any call, so a child makes them."""

import asyncio
import contextlib
import os
import signal
import sys

import msgspec
from msgspec import Struct

ANSWER_WITHIN = 10.0
_FIRST_ANSWER_WITHIN = 60.0
_MOST_UNKILLABLE = 3


class GpuReading(Struct, frozen=True):
    """A card with a `fault` gave no other answer.

    `slices` is None with MIG off. `processes` has the MiB that each process uses, by its id.
    `busiest_unit` is the per cent of its cores, its memory, or its video encoder or decoder.
    """

    uuid: str = ""
    name: str = ""
    pci: tuple[int, int, int] = (0, 0, 0)
    memory_mib: int | None = None
    memory_used_mib: int | None = None
    utilisation: int | None = None
    busiest_unit: int | None = None
    memory_reserved_mib: int = 0
    slices: "tuple[GpuReading, ...] | None" = None
    processes: dict[int, int] = {}
    fault: str | None = None


class NvmlReading(Struct, frozen=True):
    """`absent` means that NVIDIA's driver is not installed.

    `links` has, for each two cards, the count of NVLinks and NVML's PCIe distance, from 0 to 50.
    """

    cards: tuple[GpuReading, ...] = ()
    links: dict[str, dict[str, tuple[int, int]]] = {}
    error: str | None = None
    absent: bool = False


def in_pci_order(cards: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
    """A card whose address cannot be read keeps the place that NVML gave it."""
    readable = iter(sorted((card for card in cards if not card.fault), key=lambda card: card.pci))
    return tuple(card if card.fault else next(readable) for card in cards)


class Nvml:
    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        self._killed: list[asyncio.subprocess.Process] = []
        # Without persistence mode, the first call wakes every card in turn.
        self._patience = _FIRST_ANSWER_WITHIN

    async def read(self) -> NvmlReading:
        self._killed = [child for child in self._killed if child.returncode is None]
        if len(self._killed) >= _MOST_UNKILLABLE:
            return NvmlReading(error="NVML is stuck in the driver")
        try:
            line = await asyncio.wait_for(self._ask(), self._patience)
            reading = msgspec.json.decode(line, type=NvmlReading)
            self._patience = ANSWER_WITHIN
        except TimeoutError:
            reading = NvmlReading(error=f"NVML did not answer within {self._patience:g} s")
            self._patience = _FIRST_ANSWER_WITHIN
        except (OSError, ValueError, msgspec.MsgspecError):
            reading = NvmlReading(error="the process that reads NVML died")
        if reading.error:
            self.close()
            return reading
        return NvmlReading(in_pci_order(reading.cards), reading.links)

    async def _ask(self) -> bytes:
        if self._child is None:
            pipe = asyncio.subprocess.PIPE
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "giveway._sources.nvml.probe"),
                stdin=pipe,
                stdout=pipe,
                start_new_session=True,
                limit=1 << 22,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(b"\n")
        return await self._child.stdout.readline()

    def close(self) -> None:
        """Kill the child without waiting: one that is stuck in the driver cannot die."""
        if self._child is not None:
            # Its own kill() would reap one that has just exited, and asyncio would then complain.
            with contextlib.suppress(ProcessLookupError):
                if self._child.returncode is None:
                    os.kill(self._child.pid, signal.SIGKILL)
            self._killed.append(self._child)
            self._child = None

    async def aclose(self) -> None:
        self.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(child.wait() for child in self._killed)), 1)
