"""This module keeps track of the jobs that are outside the queue, and of sweeps' tasks."""

from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._model.gates import Gate, Sweep


@dataclass(eq=False)
class SweepInfo:
    """A SweepInfo is a sweep with those of its tasks that are jobs now."""

    job: JobInfo
    """This stands for the whole sweep. It is GATED to its end, and never runs."""
    sweep: Sweep
    active: dict[JobInfo, None] = field(default_factory=dict)
    """The tasks that are in the queue or have a place. `at_once` bounds these."""
    in_line: dict[JobInfo, None] = field(default_factory=dict)
    """Those of the active tasks that have no place."""
    gated: dict[JobInfo, None] = field(default_factory=dict)
    ready: dict[JobInfo, None] = field(default_factory=dict)
    """Those of the gated tasks that wait only for their turn."""
    waiting_since: float | None = None
    """Since when it has had a task in line without a break."""

    @property
    def has_more(self) -> bool:
        """Whether more tasks would take the GPUs that its running ones leave."""
        return bool(self.in_line or self.ready or self.sweep.uncreated)


class End(Struct, frozen=True):
    """An End is the news that a job has ended for good."""

    job_id: str
    succeeded: bool
    sweep: SweepInfo | None = None
    """The sweep of which it was a task."""


class GatedJobs:
    """GatedJobs holds what `lifecycle/gates.py` has to look at, and what it finds jobs by."""

    def __init__(self) -> None:
        self.jobs: dict[JobInfo, None] = {}
        """The GATED jobs."""
        self.dependents: dict[str, dict[JobInfo, None]] = {}
        """By a job's id, the jobs that wait for its end."""
        self.sweeps: dict[str, SweepInfo] = {}
        self.ended: deque[End] = deque()
        """These are passed on only by the cycle, since the rest of a batch may bear on them."""
        self.changed_jobs: dict[JobInfo, None] = {}
        """The jobs whose gates may have opened."""
        self.changed_sweeps: dict[SweepInfo, None] = {}
        """The sweeps that may have room for another task."""

    def note_move(self, job: JobInfo) -> None:
        """File a job by the phase that it has just moved to."""
        is_gated = job.phase is Phase.GATED
        if is_gated:
            self.jobs[job] = None
        else:
            self.jobs.pop(job, None)
            self.changed_jobs.pop(job, None)
            self._forget_dependent(job)
        if sweep := self.sweep_of(job):
            for tasks in (sweep.active, sweep.in_line, sweep.gated, sweep.ready):
                tasks.pop(job, None)
            if job.phase is not Phase.FINISHED:
                (sweep.gated if is_gated else sweep.active)[job] = None
            if job.phase is Phase.WAITING:
                sweep.in_line[job] = None
            self.changed_sweeps[sweep] = None

    def set_gate(self, job: JobInfo, gate: Gate) -> None:
        """Give a GATED job its gate, in place of any that it had."""
        self._forget_dependent(job)
        job.gate = gate
        for job_id in gate.awaited:
            self.dependents.setdefault(job_id, {})[job] = None
        if sweep := self.sweep_of(job):
            sweep.ready.pop(job, None)
        self.changed_jobs[job] = None

    def sweep_of(self, job: JobInfo) -> SweepInfo | None:
        """Return the sweep of which a job is a task."""
        return (
            self.sweeps.get(job.spec.sweep_id)
            if job.spec.sweep_id and not job.is_internal
            else None
        )

    def _forget_dependent(self, job: JobInfo) -> None:
        for job_id in job.gate.awaited if job.gate else ():
            if dependents := self.dependents.get(job_id):
                dependents.pop(job, None)
                if not dependents:
                    del self.dependents[job_id]
