"""This module tells the dashboard of the jobs in Slurm's last poll, by Slurm's own ids."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import Poll
from giveway._drivers.slurm.translate import tier_of
from giveway._model.resources import WHOLE
from giveway._policy.slurm import team_of_job
from giveway._service.job_source import JobDetails, JobSource, ListedJob, Outlooks
from giveway._slurm.jobs import Job
from giveway._slurm.places import outlook_of, places_of
from giveway._slurm.reasons import reason_of, state_of


class SlurmJobs(JobSource):
    """Slurm keeps the queue, and the server hears nothing of checkpoints."""

    command_flag = "--slurm"
    keeps_submit_time = False
    knows_lost_work = False

    def __init__(self, driver: SlurmDriver) -> None:
        super().__init__(driver.engine, driver.clock, lambda job_id: None)
        self._poll: Poll | None = None

    def take_poll(self, poll: Poll) -> None:
        self._poll = poll

    def current(self) -> Iterator[ListedJob]:
        """A poll also has the jobs that have just ended, which the ledger may not have yet."""
        poll = self._poll
        jobs = chain(poll.running.values(), poll.others.values()) if poll else ()
        return map(self._listed_record, jobs)

    def other_outlooks(self) -> Callable[[], Outlooks]:
        poll = self._poll
        return partial(_outlooks, poll.at, poll.others) if poll else partial(_outlooks, 0, {})

    def own_spelling(self, job_id: str) -> str:
        return re.sub(r"^([0-9]+)\.(?=[0-9]+$)", r"\1_", job_id)

    def find(self, job_id: str) -> JobDetails | None:
        poll = self._poll
        record = poll and (poll.running.get(job_id) or poll.others.get(job_id))
        if not record:
            return None
        view = self._engine.job(job_id)
        return JobDetails(
            job=self._listed_record(record),
            reason=reason_of(record)["text"],
            handle=re.sub(r"%[0-9]+", "", job_id),  # An array's limit is no part of an id.
            is_held=record.is_held,
            nodes=[record.nodelist] if record.is_running else [],
            time_limit=record.time_limit,
            idle=self.idleness_of(view) if view else None,
        )

    def _listed_record(self, record: Job) -> ListedJob:
        policy = self._engine.policy
        submitted_at = record.submit or 0
        since = record.end if record.has_ended else record.start
        return ListedJob(
            record.id,
            state_of(record),
            record.user,
            team_of_job(policy, record.account, record.user),
            tier_of(policy, record.qos, record.partition),
            record.tres.gpus * WHOLE,
            submitted_at,
            submitted_at if record.is_pending else since or submitted_at,
            record.name,
            record.array_id,
            record.tasks if "[" in record.id else 1,
            reason_of(record)["text"] if record.has_ended else None,
        )


def _outlooks(at: float, jobs: dict[str, Job]) -> Outlooks:
    places = places_of(jobs.values())
    return Outlooks(
        at,
        {job_id: place for job_id, (place, _) in places.items()},
        lambda job_id: outlook_of(jobs[job_id], places),
    )
