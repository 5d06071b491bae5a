"""This module writes what only the server knows to files, for `status` and `why`."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import giveway
from giveway._drivers.slurm.driver import SlurmDriver
from giveway._protocol.run_files import write_json
from giveway._protocol.status import DecisionStatus
from giveway._service.monitoring import Monitoring
from giveway._service.reports import idle_report, team_reports
from giveway._service.worker_thread import WorkerThread
from giveway._slurm.published import Published, PublishedJob

log = logging.getLogger(__name__)

_STALE_AFTER_INTERVALS = 3
_FILE_CACHES_LAST = 60.0
"""A client of NFS may see an old file for so long."""


class Publisher:
    """The Publisher keeps the server's own copy, and with `--publish` one for login nodes."""

    def __init__(
        self,
        driver: SlurmDriver,
        monitoring: Monitoring,
        decisions: Callable[[], dict[str, list[DecisionStatus]]],
        *,
        shadow: bool,
    ) -> None:
        self._driver = driver
        self._monitoring = monitoring
        self._decisions = decisions
        self._shadow = shadow
        self.problems: dict[Path, str] = {}

    async def keep(self, path: Path, mode: int, interval: float, dashboard: str = "") -> None:
        """Write a file at each interval. A shared file system that hangs delays nothing else."""
        worker = WorkerThread("publish")
        while True:
            published = self._published(interval)
            if dashboard:
                published["dashboard"] = dashboard
            try:
                await worker.call(partial(write_json, str(path), published, mode))
                self.problems.pop(path, None)
            except OSError as error:
                problem = f"cannot write {path}: {error.strerror}."
                if problem != self.problems.get(path):
                    log.warning("%s", problem)
                self.problems[path] = problem
            await asyncio.sleep(interval)

    def _published(self, interval: float) -> Published:
        driver = self._driver
        now = driver.clock.now()
        uses = self._monitoring.utilisation
        jobs: dict[str, PublishedJob] = {}
        for view in driver.engine.jobs():
            if known := driver.jobs.known.get(view.job.id):
                idle = idle_report(view, now)
                if idle and self._shadow:
                    idle["stop_at"] = None
                    idle["text"] = f"{idle['text'].partition(';')[0]}; shadow mode stops no job"
                jobs[view.job.id] = {
                    "started_at": known.record.start or 0,
                    "utilisation": uses.get(view.job.id),
                    "idle": idle,
                }
        return {
            "version": giveway.__version__,
            "host": os.uname().nodename,
            "shadow": self._shadow,
            "written_at": now,
            "stale_at": now + _STALE_AFTER_INTERVALS * interval + _FILE_CACHES_LAST,
            "problems": self._monitoring.driver_info.problems(),
            "teams": team_reports(driver.engine),
            "jobs": jobs,
            "decisions": dict(self._decisions()),
        }
