"""This module answers questions about jobs from the job store, while no server is running.

It reads a copy of the store, so it changes nothing, and does not get in a new server's way.
"""

import os
import time
from collections.abc import Mapping
from typing import Any

import giveway
from giveway._drivers.local.api import requests
from giveway._drivers.local.api.job_reports import JobReports
from giveway._drivers.local.api.targets import find
from giveway._drivers.local.host.users import User
from giveway._drivers.local.state.journal import VIRTUAL_KEY, Journal
from giveway._model.decisions import Finish
from giveway._model.job import Outcome
from giveway._model.reasons import Exited
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles, read_json
from giveway._store.job_store import JobStore
from giveway._store.records import RunRecord

_KNOWN_ONLY_TO_A_SERVER = (
    "pid",
    "virtual",
    "gpus",
    "visible_devices",
    "policy",
    "prices",
    "currency",
)


class StoredJobs:
    """These are the jobs as the last server left them."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._journal = Journal(home, JobStore(home.database, as_copy=True), lambda _: [])
        self.has_any = self._journal.last_serial > 0
        for run in list(self._journal.runs.values()):
            self._note_exit(run)
        self._journal.flush()

    def _note_exit(self, run: RunRecord) -> None:
        """Take a job for ended if it has exited since, and will not be tried again."""
        job = self._journal.jobs[run.job_id]
        match read_json(RunFiles(str(self._home.run_folder(job.id, run.attempt))).ended):
            case {"exit_code": int(code), "interrupted": False, "at": float(at)}:
                if not (code and job.progress.retries < job.spec.retries):
                    self._journal.end_run(job.id, at, Exited(code), False, None)
                    self._journal.record_decision(
                        Finish(job.id, Exited(code), Outcome.FINISHED), at
                    )

    def answer(self, operation: str, arguments: Mapping[str, object]) -> dict[str, Any]:
        """Return what a server would answer to `status`, `why` or `watch`, as far as is stored."""
        caller = User.look_up(os.geteuid(), os.getegid())
        reports = JobReports(self._home, self._journal, caller, time.time())
        reports.virtual = bool(self._journal.store.value_of(VIRTUAL_KEY))
        match requests.parse_request({"operation": operation, **arguments}):
            case requests.Status() as request:
                listing = reports.listed(request)
                server = dict.fromkeys(_KNOWN_ONLY_TO_A_SERVER) | {
                    "version": giveway.__version__,
                    "now": reports.now,
                    "home": str(self._home.path),
                    "shared": self._home.is_shared,
                }
                nothing: dict[str, list[Any]] = {"problems": [], "gpus": [], "teams": []}
                nothing["calendar"] = []
                return {"server": server, **nothing, **listing}
            case requests.Why(job=job_id):
                return dict(reports.story(find(self._journal, job_id)))
            case requests.Watch(job=job_id):
                return {"job": reports.report(find(self._journal, job_id)), "revision": ""}
        raise ValueError(f"only a server can answer '{operation}'")
