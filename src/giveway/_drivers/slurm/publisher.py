"""This module writes what only the server knows to files, for `status` and `why`."""

from collections.abc import Callable

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._protocol.status import DecisionStatus
from giveway._service.monitoring import Monitoring
from giveway._service.reports import idle_report, team_reports
from giveway._service.status_files import StatusFiles
from giveway._slurm.published import Contents, PublishedJob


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
        self.files = StatusFiles(self._contents)

    def _contents(self) -> Contents:
        driver = self._driver
        now = driver.clock.now()
        uses = self._monitoring.utilisation
        jobs: dict[str, PublishedJob] = {}
        for view in driver.engine.jobs():
            if known := driver.jobs.known.get(view.job.id):
                idle = idle_report(view, now)
                if idle and self._shadow:
                    idle["stop_at"] = None
                    idle["text"] = self._monitoring.job_source.idleness_of(view) or ""
                jobs[view.job.id] = {
                    "started_at": known.record.start or 0,
                    "utilisation": uses.get(view.job.id),
                    "idle": idle,
                }
        return {
            "shadow": self._shadow,
            "problems": self._monitoring.driver_info.problems(),
            "teams": team_reports(driver.engine),
            "jobs": jobs,
            "decisions": dict(self._decisions()),
        }
