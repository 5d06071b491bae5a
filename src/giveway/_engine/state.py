"""The engine's whole state, and the only code that moves a job between phases."""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from giveway._engine.calm import Calm
from giveway._engine.cluster import Cluster
from giveway._engine.costs import Judge
from giveway._engine.entry import ALLOCATED, PLANNED, JobInfo, Phase, standing_of
from giveway._engine.offers import Offers
from giveway._engine.packing import Packing
from giveway._engine.queue import Queue
from giveway._engine.quota import QuotaTrial
from giveway._engine.spending import Spending
from giveway._engine.teams import Teams
from giveway._engine.timers import Timers
from giveway._model.decisions import Decision
from giveway._model.events import Event
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Admitted
from giveway._model.resources import ALL_MODELS, Amounts, Placement
from giveway._policy.admission import tier_at_or_below
from giveway._policy.schema import Policy

if TYPE_CHECKING:
    from giveway._engine.overtaking import Keep


class State:
    def __init__(self, policy: Policy, judge: Judge) -> None:
        self.judge = judge
        self.now = float("-inf")
        self.cluster = Cluster()
        self.offers = Offers(self.cluster)
        self.packing = Packing()
        self.entries: dict[str, JobInfo] = {}
        self.placed: dict[JobInfo, None] = {}
        self.claims: dict[JobInfo, None] = {}
        self.stopping: dict[JobInfo, None] = {}
        self.standbys: dict[str, JobInfo] = {}
        """By the id of the stopping job that each stands for."""
        self.elastic: dict[JobInfo, float | None] = {}
        """Running jobs that the engine may grow, and since when there has been idle room."""
        self.growths: Timers[JobInfo] = Timers()
        self.calm = Calm()
        self.spending = Spending()
        self.reclaims: list[float] = []
        """When idle jobs were given notice, in the last hour."""
        self.just_evicted_for: set[JobInfo] = set()
        """Claimants whose notices have not left the engine yet. Their claims must stand."""
        self.budgets: dict[str, int] = {}
        self.keeps: dict[JobInfo, Keep] = {}
        self.alarms: Timers[JobInfo] = Timers()
        self.decisions: list[Decision] = []
        self.unannounced: dict[JobInfo, None] = {}
        self.version = 0
        """Counts the changes that could let a waiting job displace another."""
        self.epoch = 0
        """Counts arrivals and departures."""
        self.freed = False
        """Whether something has come free since waiting jobs were last offered it."""
        self.recent_events: deque[Event] = deque(maxlen=20)
        self.recent_moves: deque[tuple[str, Phase, Phase]] = deque(maxlen=20)
        self._serials = itertools.count()
        self._open_books(policy)

    def _open_books(self, policy: Policy) -> None:
        self.policy = policy
        self.teams = Teams(policy)
        self.queue = Queue(policy.preemption.max_overtake)
        self._tiers = {tier.name: number for number, tier in enumerate(policy.tiers)}

    def _tier_of(self, job: Job) -> int:
        """A new policy may have dropped the job's tier, or closed it to the job's team."""
        policy = self.policy
        name = job.tier if job.tier in self._tiers else policy.default_tier
        return self._tiers[(tier_at_or_below(policy, job.team, name) or policy.tiers[-1]).name]

    def touch(self, *, freed: bool = False) -> None:
        self.version += 1
        self.freed |= freed

    def quota_trial(self, entry: JobInfo, usage: Amounts, held: bool = False) -> QuotaTrial:
        return QuotaTrial(self.teams, self.cluster.open_capacity, entry.team, usage, held)

    def admitted(self, entry: JobInfo) -> Admitted:
        guarantor = None if entry.protected or not entry.guarantor else entry.guarantor.name
        over_cap = entry in entry.team.unprotected
        return Admitted(standing_of(entry.rank), guarantor, over_cap, entry.started_overdue)

    def register(self, job: Job, history: JobProgress) -> JobInfo:
        team = self.teams.get(job.team)
        entry = JobInfo(job, next(self._serials), team, self._tier_of(job), history)
        if old := self.entries.get(job.id):
            entry.succeed(old)
            self.withdraw(old)
        self.entries[job.id] = entry
        self.teams.count_job(team, +1)
        self.epoch += 1
        return entry

    def make_own(self, job: Job, like: JobInfo) -> JobInfo:
        """A standby or a worker."""
        history = JobProgress(attempts=like.attempts, preemptions=like.preemptions)
        self.teams.count_job(like.team, +1)
        return JobInfo(job, next(self._serials), like.team, like.tier, history)

    def drop_standby(self, job_id: str) -> None:
        if standby := self.standbys.get(job_id):
            self.withdraw(standby)

    def withdraw(self, entry: JobInfo) -> None:
        self.alarms.set(entry, None)
        self.move(entry, Phase.CLOSED)

    def remove_node(self, name: str) -> None:
        host = self.cluster.hosts.get(name)
        if host is None:
            return
        for claimant in [entry for entry in host.tenants if entry.phase is Phase.NOMINATED]:
            self.move(claimant, Phase.WAITING)
        for keep in list(host.keeps):
            self.set_keep(keep.entry, None)
        self.cluster.remove_node(name)

    def assign(self, entry: JobInfo, placement: Placement, protected: bool, overdue: bool) -> None:
        """Say where a job will be, before moving it to a phase that has a place."""
        entry.placement, entry.usage = placement, self.cluster.usage_of(placement)
        entry.protected, entry.started_overdue = protected and not entry.spare, overdue
        if (
            any(spot.task.device_request for spot in placement)
            or entry.usage[ALL_MODELS] != entry.gpus
        ):
            entry.size_as(replace(entry.job.request, tasks=tuple(s.task for s in placement)))

    def move(self, entry: JobInfo, phase: Phase) -> None:
        """Change a job's phase, and with it the books that it is in."""
        before = entry.phase
        if entry.standby and phase is Phase.WAITING:
            phase = Phase.CLOSED
        self.recent_moves.append((entry.job.id, before, phase))
        for worker in entry.workers:
            self.move(worker, phase if phase in ALLOCATED else Phase.CLOSED)
        if phase not in ALLOCATED:
            entry.workers = ()
        stays_on_paper = before is Phase.NOMINATED and phase is Phase.RUNNING
        if not stays_on_paper:
            self.book(entry, -1)
        entry.enter(phase)
        if not stays_on_paper:
            self.book(entry, +1)
        if (before in ALLOCATED) != (phase in ALLOCATED):
            sign = +1 if phase in ALLOCATED else -1
            self.cluster.book(entry, sign, held=True)
            self.teams.book_held(entry, sign)
        for members, of_phase in ((self.claims, Phase.NOMINATED), (self.stopping, Phase.STOPPING)):
            if phase is of_phase:
                members[entry] = None
            else:
                members.pop(entry, None)
        if entry.job.max_devices and phase is Phase.RUNNING:
            self.elastic[entry] = None
        elif entry in self.elastic:
            del self.elastic[entry]
            self.growths.set(entry, None)
        if phase in (Phase.WAITING, Phase.NOMINATED) and not entry.standby:
            self.unannounced[entry] = None
        if phase is Phase.CLOSED:
            self._close(entry)
        if before is not Phase.NEW or phase is not Phase.WAITING:
            gives_up = phase in (Phase.WAITING, Phase.STOPPING, Phase.CLOSED)
            self.touch(freed=gives_up and before is not Phase.WAITING)

    def _close(self, entry: JobInfo) -> None:
        self.teams.count_job(entry.team, -1)
        if entry.standby:
            self.alarms.set(entry, None)
            del self.standbys[entry.job.id]
        elif not entry.core:
            del self.entries[entry.job.id]
            self.epoch += 1
            # One with a lineage is kept for the job that comes in this one's stead.
            if (standby := self.standbys.get(entry.job.id)) and not standby.job.owner_key:
                self.withdraw(standby)

    def book(self, entry: JobInfo, sign: int) -> None:
        """Put a job in (+1), or take it out of (-1), the queue or the books on paper."""
        if entry.phase is Phase.WAITING:
            if sign > 0:
                self.queue.add(entry)
            else:
                self.set_keep(entry, None)
                self.queue.remove(entry)
        elif entry.phase in PLANNED:
            entry.exposure = None
            self.cluster.book(entry, sign, held=False)
            self.teams.book_on_paper(entry, sign, self.now)
            if sign > 0:
                self.placed[entry] = None
            else:
                del self.placed[entry]

    def relocate(self, entry: JobInfo, placement: Placement) -> None:
        """Book a running job on other cards of its own."""
        for sign in (-1, +1):
            if sign > 0:
                self.assign(entry, placement, entry.protected, entry.started_overdue)
            self.book(entry, sign)
            self.cluster.book(entry, sign, held=True)
            self.teams.book_held(entry, sign)
        self.touch(freed=True)

    def amend(self, entry: JobInfo, job: Job, protected: bool) -> None:
        """Change what ranks a job, wherever it is."""
        self.book(entry, -1)
        entry.job, entry.tier = job, self._tier_of(job)
        entry.protected = protected and self.policy.tiers[entry.tier].protected
        self.book(entry, +1)
        self.touch(freed=True)

    def set_keep(self, entry: JobInfo, keep: Keep | None) -> None:
        old = self.keeps.pop(entry, None)
        if old is None and keep is None:
            return
        self.queue.line_of(entry).keeper = entry if keep else None
        if old:
            self.cluster.book_keep(old, -1)
        if keep:
            self.keeps[entry] = keep
            self.cluster.book_keep(keep, +1)
        if keep is None or old is None or keep.terms != old.terms:
            self.touch(freed=old is not None)

    def replace_policy(self, policy: Policy) -> None:
        """Open new books under a new policy, and enter every job in them again."""
        workers = (worker for entry in self.entries.values() for worker in entry.workers)
        everyone = [*self.entries.values(), *self.standbys.values(), *workers]
        for entry in everyone:
            self.book(entry, -1)
        self._open_books(policy)
        self.spending.reckon(policy)
        for entry in everyone:
            entry.team, entry.guarantor = self.teams.get(entry.job.team), None
            entry.tier = self._tier_of(entry.job)
            entry.protected &= policy.tiers[entry.tier].protected
            self.teams.count_job(entry.team, +1)
            self.book(entry, +1)
            if entry.phase in ALLOCATED:
                self.teams.book_held(entry, +1)
        self.touch(freed=True)
