"""This module asks a child process for readings of this machine's GPUs."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from giveway._model.mig import MigProfile

ANSWER_WITHIN = 10.0
# Without persistence mode, a child's first call wakes every GPU in turn.
_FIRST_ANSWER_WITHIN = 60.0
_MAX_STUCK_CHILDREN = 3
_MAX_ANSWER_BYTES = 1 << 22


class GpuReading(Struct, frozen=True):
    """This is what NVML says of one GPU or MIG instance. None means that it would not say."""

    uuid: str = ""
    name: str = ""
    pci: tuple[int, int, int] | None = None
    """Its domain, bus and device."""
    memory_mib: int | None = None
    memory_used_mib: int | None = None
    utilisation: int | None = None
    """In per cent."""
    busiest_unit: int | None = None
    """The highest utilisation among its cores, its memory, and its video encoder and decoder."""
    memory_reserved_mib: int = 0
    slices: "tuple[GpuReading, ...] | None" = None
    """Its MIG instances, or None if MIG is off."""
    instance: str = ""
    """For a MIG instance, the ids of its GPU instance and its compute instance, as in "1/0"."""
    profile: str = ""
    """For a MIG instance, its profile."""
    start: int | None = None
    """For a MIG instance, the memory slice at which it begins. Only root is told."""
    profiles: tuple[MigProfile, ...] = ()
    """The sizes of slice that a GPU can have. Only root is told, and perhaps only with MIG on."""
    refuses_partitioning: bool = False
    """Whether NVML has shown that this user may not partition the GPU."""
    has_pending_mode: bool = False
    """Whether the GPU's next reset will turn MIG on if it is off, or off if it is on."""
    processes: dict[int, int] = {}
    """The MiB that each compute process uses, by its id. It is 0 where NVML would not say."""
    graphics: dict[int, int] = {}
    """The same, for the processes that only draw."""
    lists_processes: bool = True
    is_integrated: bool = False
    """Whether its memory is the machine's own, as on a GB10."""
    is_exclusive: bool = False
    """Whether its compute mode admits only one process at a time."""
    is_prohibited: bool = False
    """Whether its compute mode admits no process."""
    fault: str | None = None
    """The error that reading it gave. If there is one, no other field is set."""


class NvmlReading(Struct, frozen=True):
    """This is what NVML says of the whole machine at one moment."""

    cards: tuple[GpuReading, ...] = ()
    links: dict[str, dict[str, tuple[int, int]]] = {}
    """For each two UUIDs, the number of NVLinks, and NVML's PCIe distance from 0 to 50."""
    driver: str | None = None
    """The driver's version."""
    error: str | None = None
    absent: bool = False
    """Whether the error is that NVIDIA's driver is not installed."""


def in_pci_order(gpus: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
    """Sort GPUs by address. One whose address cannot be read keeps the place that NVML gave it."""
    readable = iter(sorted((gpu for gpu in gpus if gpu.pci), key=lambda gpu: gpu.pci or ()))
    return tuple(next(readable) if gpu.pci else gpu for gpu in gpus)


def kill_child(child: asyncio.subprocess.Process) -> None:
    """Its own kill() would reap one that has just exited, and asyncio would then complain."""
    with contextlib.suppress(ProcessLookupError):
        if child.returncode is None:
            os.kill(child.pid, signal.SIGKILL)


class Nvml:
    """This keeps one probe process running, and replaces it after any error."""

    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        # Children that were killed and have not exited, since a call into the driver hangs.
        self._killed: list[asyncio.subprocess.Process] = []
        self._timeout = _FIRST_ANSWER_WITHIN
        self._turn = asyncio.Lock()

    async def read(self) -> NvmlReading:
        """Return a reading. A failure is reported in its `error`, and never raised."""
        async with self._turn:
            try:
                return await self._read()
            except asyncio.CancelledError:
                self.close()  # Its answer would be taken for that to the next question.
                raise

    @contextlib.asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """End the probe, whose handles would keep a GPU from being changed. Readings wait."""
        async with self._turn:
            self._timeout = _FIRST_ANSWER_WITHIN
            await self.aclose()
            yield

    async def _read(self) -> NvmlReading:
        self._killed = [child for child in self._killed if child.returncode is None]
        if len(self._killed) >= _MAX_STUCK_CHILDREN:
            return NvmlReading(error="NVML is stuck in the driver")
        try:
            line = await asyncio.wait_for(self._ask_child(), self._timeout)
            reading = msgspec.json.decode(line, type=NvmlReading)
            self._timeout = ANSWER_WITHIN
        except TimeoutError:
            reading = NvmlReading(error=f"NVML did not answer within {self._timeout:g} s")
            self._timeout = _FIRST_ANSWER_WITHIN
        except (OSError, ValueError, msgspec.MsgspecError):
            reading = NvmlReading(error="the process that reads NVML died")
        if reading.error:
            self.close()
            return reading
        return msgspec.structs.replace(reading, cards=in_pci_order(reading.cards))

    async def _ask_child(self) -> bytes:
        if self._child is None:
            command = (sys.executable, "-P", "-m", "giveway._sources.nvml.probe")
            self._child = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                limit=_MAX_ANSWER_BYTES,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(b"\n")
        return await self._child.stdout.readline()

    def close(self) -> None:
        """Kill the child without waiting: one that is stuck in the driver cannot die."""
        if self._child is not None:
            kill_child(self._child)
            self._killed.append(self._child)
            self._child = None

    async def aclose(self) -> None:
        """Kill the child, and wait up to a second for every child to exit."""
        self.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(child.wait() for child in self._killed)), 1)
