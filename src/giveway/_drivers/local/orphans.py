"""Ending what is left of a run whose supervisor was killed."""

import asyncio
import contextlib

import psutil

from giveway._protocol.run_files import RunFiles

_LOOK_AGAIN_EVERY = 0.1


def _of_run(files: RunFiles, uid: int | None) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real != uid:
                continue
            if process.environ().get("GIVEWAY_NOTICE_FILE") == files.notice:
                found.update([process, *process.children(recursive=True)])
    return found


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


async def end_orphans(files: RunFiles, uid: int | None) -> bool:
    """Returns once they have gone, and says whether there were any."""
    left = _of_run(files, uid)
    any_found = bool(left)
    while left:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(_LOOK_AGAIN_EVERY)
        left = set(filter(_alive, left | _of_run(files, uid)))
    return any_found
