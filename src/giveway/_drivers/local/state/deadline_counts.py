"""This module tells the ledger which of the machine's deadlines were met, and which missed."""

from collections import defaultdict

from giveway._drivers.local.state.journal import Journal
from giveway._protocol.task_numbers import TaskNumbers
from giveway._service.clock import Clock
from giveway._service.metering.meter import Meter
from giveway._store.ledger.rows import DeadlineRow
from giveway._store.records import JobRecord, JobState


class DeadlineCounter:
    """A deadline is met when its job succeeds in time, and missed when it passes before the end.

    A sweep's misses are counted all at once, since most of its tasks may have no record yet.
    """

    def __init__(self, journal: Journal, meter: Meter, clock: Clock) -> None:
        self._journal = journal
        self._meter = meter
        self._clock = clock
        self._ended_late: dict[str, set[str]] = defaultdict(set)
        """By sweep, the tasks that ended after the deadline, and before that had been noticed."""

    def note(self, record: JobRecord) -> None:
        """Count a job that has ended, or whose deadline has passed. To repeat this does no harm."""
        job = record.spec
        if job.deadline is None:
            return
        due_at = self._clock.from_wall(job.deadline)
        if record.ended_at is None and self._clock.now() < due_at:
            return  # It has since been given a later deadline, or is to run again.
        sweep = self._journal.find(job.sweep_id) if job.sweep_id else None
        if record.ended_at is not None and record.ended_at <= due_at:
            if not record.sweep:
                self._settle(record, record.ended_at, met=int(record.state is JobState.DONE))
        elif record.sweep:
            self._settle(record, due_at, missed=self._late_tasks(record, due_at))
        elif sweep and sweep.spec.deadline == job.deadline:
            self._ended_late[sweep.id].add(job.id)
        else:
            self._settle(record, due_at, missed=1)
        if record.ended_at is not None:
            self._ended_late.pop(job.id, None)

    def _late_tasks(self, sweep: JobRecord, due_at: float) -> int:
        assert sweep.sweep
        tasks = self._journal.tasks_of(sweep)
        live = (self._journal.jobs.get(each) for each in tasks.ids(tasks.numbers))
        late = {task.id for task in live if task and task.spec.deadline == sweep.spec.deadline}
        cancelled = (each.numbers for each in sweep.sweep.cancelled_early if each.at > due_at)
        uncreated = tasks.uncreated | TaskNumbers.union(map(TaskNumbers.parse, cancelled))
        return len(late | self._ended_late[sweep.id]) + len(uncreated)

    def _settle(self, record: JobRecord, at: float, met: int = 0, missed: int = 0) -> None:
        job = record.spec
        row = DeadlineRow(
            key=f"{job.id} {job.submitted_at:.6f} {job.deadline}",
            at=at,
            job=job.id,
            sweep=job.sweep_id,
            name=record.name,
            team=job.team,
            user=job.user,
            tier=job.tier,
            submitted_at=job.submitted_at,
            met=met,
            missed=missed,
        )
        self._meter.deadline_settled(row)
