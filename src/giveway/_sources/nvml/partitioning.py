"""This module has a child process partition a GPU, and kills it if NVML hangs."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from giveway._sources.nvml.reader import kill_child

CALL_WITHIN = 60.0
"""A change of mode resets the GPU, which takes far longer than a reading."""
_EXIT_WITHIN = 5.0


class Progress(Struct, frozen=True):
    """This is one line that the child prints."""

    action: str = ""
    """What it is about to have NVML do."""
    has_ended: bool = False
    problem: str | None = None


async def partition(uuid: str, layout: Sequence[tuple[str, int]] | None, lock: Path) -> str | None:
    """Give a GPU these slices, each a profile and its start, or with None turn MIG off.

    Return a clause on what failed, if anything did. The GPU is then left as far as it had got.
    """
    command = (sys.executable, "-P", "-m", "giveway._sources.nvml.cutter")
    try:
        child = await asyncio.create_subprocess_exec(
            *(*command, str(lock), uuid, json.dumps(layout)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        return f"the process that calls NVML could not be started: {error}"
    assert child.stdout
    progress = Progress("start")
    try:
        while not progress.has_ended:
            line = await asyncio.wait_for(child.stdout.readline(), CALL_WITHIN)
            progress = msgspec.json.decode(line, type=Progress)
    except TimeoutError:
        return f"NVML did not {progress.action} within {CALL_WITHIN:g} s"
    except (ValueError, msgspec.MsgspecError):
        return f"the process that calls NVML died as it tried to {progress.action}"
    finally:
        kill_child(child)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), _EXIT_WITHIN)
    return progress.problem
