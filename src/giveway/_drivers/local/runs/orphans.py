"""This module kills what is left of a run whose supervisor was killed."""

import asyncio
import contextlib

import psutil

from giveway._protocol.run_files import RunFiles

_POLL_INTERVAL = 0.1


async def kill_orphans(files: RunFiles, uid: int | None) -> bool:
    """Kill a run's processes and wait until they have gone. Return whether there were any."""
    orphans = _find_processes(files, uid)
    if not orphans:
        return False
    while orphans:
        for process in orphans:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(_POLL_INTERVAL)
        orphans = set(filter(is_alive, orphans | _find_processes(files, uid)))
    return True


def _find_processes(files: RunFiles, uid: int | None) -> set[psutil.Process]:
    """Return the user's processes that have the run's environment, and their descendants."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real != uid:
                continue
            if process.environ().get("GIVEWAY_NOTICE_FILE") == files.notice:
                found.update([process, *process.children(recursive=True)])
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
