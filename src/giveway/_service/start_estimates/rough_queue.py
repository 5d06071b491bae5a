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
        self._waits: dict[tuple[frozenset[str], bool, bool], dict[str, float]] = {}
        self.kept_out = self._find_kept_out()
        """The waiting jobs to which too few GPUs are open now, with when enough will be."""
        self._first_opening = min(self.kept_out.values(), default=math.inf)

        everyone = self._waits_for(frozenset(self._capacity))
        in_order = sorted(everyone, key=self.kept_out.__contains__) if self.kept_out else everyone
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
        start_at = self._now + self._waits_for(job.models)[job_id]
        if self.kept_out and job_id not in self.kept_out:
            sooner = self._now + self._waits_for(job.models, without_kept_out=True)[job_id]
            start_at = sooner if sooner < self._first_opening else start_at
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

    def _find_kept_out(self) -> dict[str, float]:
        opens_at: dict[object, float] = {}
        kept_out = {}
        for job_id, job in self._jobs.items() if self._calendar else ():
            kind = job.spec.team, job.models, job.gpus, job.can_leave, job.time_left
            if not job.is_running:
                if kind not in opens_at:
                    opens_at[kind] = self.open_at(job_id, self._now)
                if opens_at[kind] > self._now:
                    kept_out[job_id] = opens_at[kind]
        return kept_out

    def _waits_for(
        self, models: frozenset[str], *, once_promoted: bool = False, without_kept_out: bool = False
    ) -> dict[str, float]:
        key = models, once_promoted, without_kept_out
        if key not in self._waits:
            jobs = [
                self._promoted(job) if once_promoted else job
                for job_id, job in self._jobs.items()
                if not (without_kept_out and job_id in self.kept_out)
            ]
            self._waits[key] = rough_waits(jobs, self._policy, self._capacity, models)
        return self._waits[key]

    def _promoted(self, job: JobOutline) -> JobOutline:
        tier = None if job.promote_at is None else self._policy.tier(job.spec.escalate_to or "")
        return replace(job, tier=self._policy.tiers.index(tier)) if tier else job
