"""This module keeps status files written. `StatusFile` says what they are for."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import giveway
from giveway._protocol.run_files import write_json
from giveway._protocol.status import StatusFile
from giveway._service.worker_thread import WorkerThread

log = logging.getLogger(__name__)

_PAUSE_PER_SECOND_OF_WORK = 10
_STALE_AFTER_PAUSES = 3
_FILE_CACHES_LAST = 60.0
"""A client of NFS may see an old file for so long."""


class StatusFiles:
    """This writes one or more copies of what `contents` returns."""

    def __init__(self, contents: Callable[[], Mapping[str, object]]) -> None:
        self._contents = contents
        self.problems: dict[Path, str] = {}

    async def keep(self, path: Path, mode: int, interval: float, dashboard: str = "") -> None:
        """Write a file at each interval. A shared file system that hangs delays nothing else."""
        worker = WorkerThread("publish")
        while True:
            began = time.monotonic()
            contents = self._contents()
            pause = max(interval, (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK)
            now = time.time()
            heading: StatusFile = {
                "version": giveway.__version__,
                "host": os.uname().nodename,
                "written_at": now,
                "stale_at": now + _STALE_AFTER_PAUSES * pause + _FILE_CACHES_LAST,
            }
            whole = {**heading, **contents} | ({"dashboard": dashboard} if dashboard else {})
            try:
                await worker.call(partial(write_json, str(path), whole, mode))
                self.problems.pop(path, None)
            except OSError as error:
                problem = f"cannot write {path}: {error.strerror}."
                if problem != self.problems.get(path):
                    log.warning("%s", problem)
                self.problems[path] = problem
            await asyncio.sleep(pause)
