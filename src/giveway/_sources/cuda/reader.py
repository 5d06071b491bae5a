"""This module starts a child process in a given environment, and asks it what CUDA sees."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping

import msgspec
from msgspec import Struct

# Without persistence mode, CUDA's first call wakes every GPU in turn.
ANSWER_WITHIN = 60.0
_EXIT_WITHIN = 5.0


class CudaReading(Struct, frozen=True):
    """This is what CUDA told one process."""

    version: str | None = None
    """The newest CUDA that the driver can run."""
    devices: tuple[str, ...] = ()
    """The UUIDs of the devices that it sees, in its order, without NVML's `GPU-` or `MIG-`."""
    error: str | None = None
    pid: int = 0
    """The id of the process."""


def cuda_uuid(nvml_uuid: str) -> str:
    return nvml_uuid.partition("-")[2]


@contextlib.asynccontextmanager
async def cuda_process(
    environment: Mapping[str, str], *, use: bool = False
) -> AsyncIterator[CudaReading]:
    """Yield the reading of a process, which lives until the block ends. A failure is its `error`.

    With `use`, the process also holds some memory on its first device.
    """
    command = [sys.executable, "-P", "-m", "giveway._sources.cuda.probe", *(["use"] if use else [])]
    child = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, env=environment
    )
    try:
        yield await _answer_of(child)
    finally:
        # Its own kill() would reap one that has just exited, and asyncio would then complain.
        with contextlib.suppress(ProcessLookupError):
            if child.returncode is None:
                os.kill(child.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # One that is stuck in the driver cannot die.
            await asyncio.wait_for(child.wait(), _EXIT_WITHIN)


async def _answer_of(child: asyncio.subprocess.Process) -> CudaReading:
    assert child.stdout
    try:
        line = await asyncio.wait_for(child.stdout.readline(), ANSWER_WITHIN)
        return msgspec.structs.replace(msgspec.json.decode(line, type=CudaReading), pid=child.pid)
    except TimeoutError:
        return CudaReading(error=f"CUDA did not answer within {ANSWER_WITHIN:g} s")
    except (ValueError, msgspec.MsgspecError):
        return CudaReading(error="the process that calls CUDA died")
