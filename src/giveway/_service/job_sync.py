"""This module keeps the engine in line with a system that has its own record of jobs.

A driver for such a system does not follow each change. It says how some jobs are now, and JobSync
works out the events that bring the engine there. So it does no harm if a change is missed, is seen
twice, or is not the one that the engine decided on.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from giveway._model.events import (
    Adopted,
    CheckpointStatsChanged,
    Event,
    JobRemoved,
    Saved,
    Snoozed,
    Submitted,
)
from giveway._model.job import Job
from giveway._model.progress import JobProgress


class DesiredJob(Struct, frozen=True, kw_only=True):
    """This is a job as the engine should know it. A driver's subclass adds what it needs."""

    event: Submitted | Adopted
    saved: Saved | None = None
    """The last checkpoint of its present run."""
    snoozed_until: float = 0.0

    @property
    def job(self) -> Job:
        return self.event.job

    @property
    def progress(self) -> JobProgress:
        return self.event.progress


J = TypeVar("J", bound=DesiredJob)


class JobSync(Generic[J]):
    """This remembers what the engine was sent of each job, and sends only what differs."""

    def __init__(self) -> None:
        self.known: dict[str, J] = {}
        """Each job as the engine knows it, by id."""
        self._to_resend: set[str] = set()

    def resend(self, job_ids: Iterable[str]) -> None:
        """Have the next `reconcile` send these jobs whole, even if they look the same."""
        self._to_resend.update(job_ids)

    def assume_known(self, job: J) -> None:
        """Note a change that the engine made itself, and so need not be sent."""
        self.known[job.job.id] = job

    def reconcile(self, old_ids: Iterable[str], desired: Mapping[str, J]) -> list[Event]:
        """Return the events that replace the jobs `old_ids` with `desired`. Others are untouched.

        Removals come first and running jobs next, so that no waiting job is weighed against GPUs
        that are wrongly thought to be busy or free.
        """
        removed: list[Event] = []
        adopted: list[Event] = []
        submitted: list[Event] = []
        updates: list[Event] = []
        for job_id in dict.fromkeys(old_ids):
            if job_id not in desired:
                del self.known[job_id]
                removed.append(JobRemoved(job_id))
        for job_id, new in desired.items():
            old: DesiredJob | None = self.known.get(job_id)
            if old is None or job_id in self._to_resend or _must_be_replaced(old, new):
                whole_jobs = adopted if isinstance(new.event, Adopted) else submitted
                whole_jobs.append(new.event)
                old = DesiredJob(event=new.event)  # The engine now knows only what that says.
            updates += _updates(old, new)
        self.known.update(desired)
        self._to_resend.clear()
        return [*removed, *adopted, *submitted, *updates]


def _must_be_replaced(old: DesiredJob, new: DesiredJob) -> bool:
    """Say whether a job differs in more than its checkpoints.

    Those change at every save, and have an event of their own. To adopt a job anew would cost far
    more, and would repeat the decisions about it.
    """
    checkpoints = new.progress.checkpoints
    if old.progress.checkpoints == checkpoints:
        return old.event != new.event
    return replace(old.event, progress=old.progress.with_checkpoints(checkpoints)) != new.event


def _updates(old: DesiredJob, new: DesiredJob) -> Iterator[Event]:
    if new.progress.checkpoints != old.progress.checkpoints:
        yield CheckpointStatsChanged(new.job.id, new.progress.checkpoints)
    if new.saved and new.saved != old.saved:
        yield new.saved
    if new.snoozed_until != old.snoozed_until:
        yield Snoozed(new.job.id, new.snoozed_until)
