"""This module gives every waiting job a rough place and start, from outlines of the jobs."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from giveway._engine import JobOutline, Snapshot
from giveway._model.calendar import BookingView
from giveway._model.resources import DeviceState, Node
from giveway._policy.schema import Policy
from giveway._service.start_estimates.rough import rough_waits
from giveway._service.start_estimates.rough_calendar import RoughCalendar
from giveway._store.ledger.rows import Wait


class RoughQueue:
    """A RoughQueue shares nothing that changes with the engine, so another thread may use it."""

    def __init__(
        self,
        now: float,
        jobs: dict[str, JobOutline],
        policy: Policy,
        nodes: Sequence[Node],
        bookings: Sequence[BookingView],
        fleet: Snapshot | None,
    ) -> None:
        """`fleet` is a snapshot with no jobs. It is needed only if there are bookings."""
        self._now = now
        self._jobs = jobs
        self._policy = policy
        self._capacity: Counter[str] = Counter()
        for node in nodes:
            for device in node.devices:
                if device.state is DeviceState.OPEN:
                    self._capacity[device.model] += device.slice.size
        self._calendar = RoughCalendar(fleet, bookings, list(jobs.values())) if fleet else None
        self._waits: dict[tuple[frozenset[str], bool], dict[str, float]] = {}

        in_order = self._waits_for(frozenset(self._capacity), once_promoted=False)
        self.places = {job_id: place for place, job_id in enumerate(in_order, start=1)}
        self.running = {job_id: None for job_id, job in jobs.items() if job.is_running}
        booked_teams = {view.period.team for view in bookings} - {None}
        self.may_pass = [
            job_id
            for job_id in in_order
            if jobs[job_id].spec.deadline is not None
            or (
                booked_teams and booked_teams.intersection(policy.ancestors(jobs[job_id].spec.team))
            )
        ]
        """The waiting jobs that a deadline or a reservation may take past others, in order."""

    def start_of(self, job_id: str) -> float:
        """Return when a job's turn comes. It may then still have to wait until `open_at`."""
        job = self._jobs.get(job_id)
        # CPUs and memory are not modelled, so nothing can be said of a job with no GPUs.
        if job is None or job.is_running or not job.gpus:
            return math.inf
        start_at = self._now + self._waits_for(job.models, once_promoted=False)[job_id]
        if job.promote_at is not None and job.promote_at < start_at:
            if_promoted = self._now + self._waits_for(job.models, once_promoted=True)[job_id]
            start_at = min(start_at, max(job.promote_at, if_promoted))
        return self._calendar.fit(job, start_at) if self._calendar else start_at

    def open_at(self, job_id: str, moment: float) -> float:
        """Return the first time from a moment on when the calendar leaves a job enough GPUs."""
        job = self._jobs.get(job_id)
        return self._calendar.open_at(job, moment) if self._calendar and job else moment

    def waits_so_far(self) -> dict[str, Wait]:
        return {
            job_id: Wait(job.spec.team, job.spec.tier, job.gpus, self._now - job.waiting_since)
            for job_id, job in self._jobs.items()
            if not job.is_running
        }

    def _waits_for(self, models: frozenset[str], *, once_promoted: bool) -> dict[str, float]:
        if (models, once_promoted) not in self._waits:
            jobs = [self._promoted(job) if once_promoted else job for job in self._jobs.values()]
            waits = rough_waits(jobs, self._policy, self._capacity, models)
            self._waits[models, once_promoted] = waits
        return self._waits[models, once_promoted]

    def _promoted(self, job: JobOutline) -> JobOutline:
        tier = None if job.promote_at is None else self._policy.tier(job.spec.escalate_to or "")
        return replace(job, tier=self._policy.tiers.index(tier)) if tier else job
