"""This module keeps track of the jobs that are outside the queue, and of sweeps' tasks."""

from collections import deque
from dataclasses import dataclass, field

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._model.gates import Sweep


@dataclass(eq=False)
class SweepInfo:
    """A SweepInfo is a sweep with those of its tasks that are jobs now."""

    job: JobInfo
    """This stands for the whole sweep. It is GATED to its end, and never runs."""
    sweep: Sweep
    active: dict[JobInfo, None] = field(default_factory=dict)
    """The tasks that are in the queue or have a place. `at_once` bounds these."""
    gated: dict[JobInfo, None] = field(default_factory=dict)
    ready: dict[JobInfo, None] = field(default_factory=dict)
    """Those of the gated tasks that wait only for their turn."""


class GatedJobs:
    """GatedJobs holds what `lifecycle/gates.py` has to look at, and what it finds jobs by."""

    def __init__(self) -> None:
        self.jobs: dict[JobInfo, None] = {}
        """The GATED jobs."""
        self.dependents: dict[str, dict[JobInfo, None]] = {}
        """By a job's id, the jobs that wait for its end."""
        self.sweeps: dict[str, SweepInfo] = {}
        self.ended: deque[tuple[str, bool]] = deque()
        """The jobs whose dependents have yet to learn of their end, and whether each succeeded."""
        self.changed_jobs: dict[JobInfo, None] = {}
        """The jobs whose gates may have opened."""
        self.changed_sweeps: dict[SweepInfo, None] = {}
        """The sweeps that may have room for another task."""

    def note_move(self, job: JobInfo) -> None:
        """File a job by the phase that it has just moved to."""
        is_gated = job.phase is Phase.GATED
        if is_gated:
            self.jobs[job] = None
            for job_id in job.gate.awaited if job.gate else ():
                self.dependents.setdefault(job_id, {})[job] = None
        else:
            self.jobs.pop(job, None)
            self.changed_jobs.pop(job, None)
            for job_id in job.gate.awaited if job.gate else ():
                self._forget_dependent(job_id, job)
        if sweep := self.sweep_of(job):
            for tasks in (sweep.active, sweep.gated, sweep.ready):
                tasks.pop(job, None)
            if job.phase is not Phase.FINISHED:
                (sweep.gated if is_gated else sweep.active)[job] = None
            self.changed_sweeps[sweep] = None

    def sweep_of(self, job: JobInfo) -> SweepInfo | None:
        """Return the sweep of which a job is a task."""
        return self.sweeps.get(job.spec.sweep) if job.spec.sweep and not job.is_internal else None

    def _forget_dependent(self, job_id: str, job: JobInfo) -> None:
        if dependents := self.dependents.get(job_id):
            dependents.pop(job, None)
            if not dependents:
                del self.dependents[job_id]
