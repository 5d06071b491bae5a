"""This module holds the engine's whole state, and the only code that changes a job's phase."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from functools import cache, partial

from msgspec.structs import replace

from giveway._engine.base.calendar import Calendar
from giveway._engine.base.changes import Changes
from giveway._engine.base.deadlines import Deadlines
from giveway._engine.base.gated_jobs import GatedJobs
from giveway._engine.base.head_starts import HeadStarts
from giveway._engine.base.job_info import (
    ALLOCATED,
    FINISHED,
    GATED,
    NEW,
    NEXT_PHASES,
    NOMINATED,
    PENDING,
    PLANNED,
    RUNNING,
    STOPPING,
    WAITING,
    Age,
    JobInfo,
    Phase,
)
from giveway._engine.base.loss import CostCurve
from giveway._engine.base.mig_view import MigView
from giveway._engine.base.reservation import NOMINATION, RESTART, Purpose, Reservation
from giveway._engine.base.timers import Timers
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.placement.flavors import Flavor, Flavors
from giveway._engine.placement.limits import Limits
from giveway._engine.placement.packing import Packing
from giveway._engine.queue import JobClass, Queue
from giveway._engine.quota.quotas import Quotas
from giveway._engine.quota.spend_limits import SpendLimits
from giveway._model.decisions import Decision
from giveway._model.events import Demand, Event, Hours
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Admitted, Reason
from giveway._model.resources import ALL_MODELS, Amounts, Node, Placement, Task
from giveway._policy.admission import tier_at_or_below
from giveway._policy.schema import Policy

_HISTORY_KEPT = 20


class State:
    """State is all that the engine knows. Its methods keep the queue and the accounts in step.

    A dict whose values are None is a set that keeps its order, which decisions depend on.
    """

    def __init__(self, policy: Policy, cost_curve: CostCurve, packing: Packing) -> None:
        self.now = float("-inf")
        """The latest time that a driver has given."""
        self.cost_curve = cost_curve
        self.changes = Changes()
        """Whatever could let a waiting job run has to be noted here, or it may wait for ever."""
        self.epoch = 0
        """It grows whenever a job arrives or departs."""

        # What a new policy replaces.
        self.policy = policy
        """The policy in force, with its short names of GPU models spelled out."""
        self.quotas = Quotas(policy, self.changes)
        """The teams, and what each uses."""
        self.queue = Queue(policy.preemption, has_calendar=bool(policy.reservations))
        """The WAITING jobs."""
        self._tier_of = cache(partial(_tier_number, policy))

        # The fleet.
        self.cluster = Cluster()
        """The nodes, and what is free on each."""
        self.flavors = Flavors(self.cluster)
        """The GPU models and slices that could serve each request."""
        self.packing = packing
        """The mix of jobs that have been arriving, by which nodes are scored."""
        self.mig = MigView()

        # Jobs.
        self.jobs: dict[str, JobInfo] = {}
        """Every job that drivers know of, by id."""
        self.planned: dict[JobInfo, None] = {}
        """The NOMINATED, RUNNING and STUCK jobs, with those that the engine made for itself."""
        self.stopping: dict[JobInfo, None] = {}
        """The STOPPING jobs."""
        self.sharers: dict[str, dict[JobInfo, None]] = {}
        """By a job's id, the jobs that have it in their `stops_with`."""
        self.gated = GatedJobs()
        """The GATED jobs, and sweeps."""
        self.reservations: dict[Purpose, dict[str, Reservation]] = {each: {} for each in Purpose}
        """Every place that is held, by its purpose and the id of its job."""
        self.timers: Timers[JobInfo | Reservation] = Timers()
        """When each reservation expires, and when each job next has to get notice or be stopped."""

        # Dates.
        self.calendar = Calendar()
        if policy.reservations:
            self.calendar.invalidate()
        self.deadlines = Deadlines()

        # Other bounds on what may be done.
        self.disruption_budgets: dict[str, int] = {}
        """How many more disruptions each budget allows."""
        self.spend_limits = SpendLimits(policy, hours={}, known_at=0.0)
        self.head_starts = HeadStarts()
        self.reclaims: list[float] = []
        """When idle jobs were given notice, in the last hour."""
        self.demands: tuple[Demand, ...] = ()
        """What waits in another scheduler's queue. It bears only on idle jobs."""
        self.shrinks: dict[str, tuple[float, int]] = {}
        """By the id of an elastic job, when it last shrank and how often it has."""

        # The present cycle.
        self.decisions: list[Decision] = []
        """What has been decided, and not yet handed to the driver."""
        self.pinned: set[JobInfo] = set()
        """Nominated jobs for which this cycle gave notice. Nobody may take their place in it."""
        self.unannounced: dict[JobInfo, None] = {}
        """Jobs that may wait for another reason than the driver was last told."""
        self.shown_reasons: dict[JobClass, Reason] = {}
        """The classes' reasons that views have brought up to date since the last cycle."""

        # For the report of an endless cycle.
        self.recent_events: deque[Event] = deque(maxlen=_HISTORY_KEPT)
        self.recent_moves: deque[tuple[str, Phase, Phase]] = deque(maxlen=_HISTORY_KEPT)

        self._serials = itertools.count()

    # Questions.

    @property
    def nominated(self) -> list[JobInfo]:
        """The jobs that will start once their places are free."""
        return [reservation.job for reservation in self.reservations[NOMINATION].values()]

    def stopped_with(self, job: JobInfo) -> list[JobInfo]:
        """Return the running jobs that share a job's GPUs, and in turn those that share theirs."""
        found = [job]
        for holder in found:
            for sharer in self.sharers.get(holder.id, ()):
                if sharer.phase is RUNNING and not sharer.external and sharer not in found:
                    found.append(sharer)
        return found[1:]

    def wants_protection(self, job: JobInfo) -> bool:
        """Say whether a job is to be protected, if its team's cap has room for it."""
        return self.policy.tiers[job.tier].protected and not job.is_replica

    def limits_for(
        self,
        job: JobInfo,
        usage: Amounts,
        tasks: Sequence[Task] | None = None,
        *,
        as_allocated: bool = False,
    ) -> Limits:
        """Return what says whether a job's limits let it start on these GPUs, as these tasks."""
        return Limits(self.quotas, self.cluster.open_capacity, job, usage, tasks, as_allocated)

    def limits_on(self, job: JobInfo, flavor: Flavor) -> Limits:
        return self.limits_for(job, flavor.usage, flavor.request.tasks)

    def admitted(self, job: JobInfo) -> Admitted:
        """Return the reason for which a job runs."""
        guarantor = job.guarantor.name if job.guarantor and not job.protected else None
        return Admitted(
            job.rank.quota_class, guarantor, self.is_over_cap(job), job.started_starving
        )

    def is_over_cap(self, job: JobInfo) -> bool:
        """Say whether it is a cap that keeps a placed job unprotected. A booking can do so too."""
        if not self.quotas.is_over_cap(job):
            return False
        return not self.calendar.bookings or bool(self.quotas.cap_in_the_way(job.team, job.gpus))

    def starving_at(self, job: JobInfo) -> float | None:
        return job.starving_at(self.policy.preemption)

    # Jobs' arrivals and departures.

    def new_job(self, spec: Job, progress: JobProgress) -> JobInfo:
        age = Age(spec.ages_from, next(self._serials))
        tier = self._tier_of(spec.team, spec.tier)
        team = self.quotas.team(spec.team)
        return JobInfo(spec, age, team, tier, progress, self.quotas.limits_on(team, spec.user))

    def register(self, spec: Job, progress: JobProgress) -> JobInfo:
        """Make a NEW job, in place of any that has the same id."""
        job = self.new_job(spec, progress)
        if old := self.jobs.get(spec.id):
            job.take_over_from(old)
            flagged = self.deadlines.flagged.get(spec.id)
            self.move(old, FINISHED)
            if flagged and spec.deadline is not None:
                self.deadlines.flagged[spec.id] = flagged
        self.jobs[spec.id] = job
        for holder_id in spec.stops_with:
            self.sharers.setdefault(holder_id, {})[job] = None
        self.quotas.count_job(job.team, +1)
        self.epoch += 1
        return job

    def register_internal(self, spec: Job, owner: JobInfo) -> JobInfo:
        """Make a NEW job to serve as a stand-in, or as a replica, of `owner`."""
        self.quotas.count_job(owner.team, +1)
        age = Age(spec.ages_from, next(self._serials))
        progress = JobProgress(
            attempts=owner.progress.attempts, preemptions=owner.progress.preemptions
        )
        return JobInfo(spec, age, owner.team, owner.tier, progress, owner.limits, is_internal=True)

    def start_ageing(self, job: JobInfo) -> None:
        """Make a job that is outside the queue a newcomer to it."""
        job.spec = replace(job.spec, queued_at=self.now)
        job.progress = replace(job.progress, waiting_since=self.now)
        job.age = Age(self.now, next(self._serials))
        job.overtaken_since = None
        job.announced_kind = None
        self.epoch += 1

    def join_queue(self, job: JobInfo) -> None:
        # Packing has to learn the size that the job will really have.
        if job.spec.request.has_device_request:
            flavors = self.flavors.of(job)
            if isinstance(flavors, list):
                job.set_request(flavors[0].request)
        self.packing.observe(job.request)
        self.move(job, WAITING)

    def _forget(self, job: JobInfo) -> None:
        self.quotas.count_job(job.team, -1)
        if not job.is_internal:
            del self.jobs[job.id]
            for holder_id in job.spec.stops_with:
                del self.sharers[holder_id][job]
                if not self.sharers[holder_id]:
                    del self.sharers[holder_id]
            self.epoch += 1
            # One that expires stays until then, for the job that comes in this one's stead.
            restart = self.reservations[RESTART].get(job.id)
            if restart and restart.expires_at is None:
                self.release(restart)

    # Phases.

    def assign(
        self, job: JobInfo, placement: Placement, *, protected: bool, starving: bool
    ) -> None:
        """Say where a job will be, before moving it to a phase that has a place."""
        job.placement = placement
        job.usage = self.cluster.usage_of(placement)
        job.protected = protected and self.wants_protection(job)
        job.started_starving = starving
        if job.spec.request.has_device_request or job.usage[ALL_MODELS] != job.gpus:
            tasks = tuple(binding.task for binding in placement)
            job.set_request(replace(job.spec.request, tasks=tasks))

    def move(self, job: JobInfo, phase: Phase) -> None:
        """Change a job's phase, and with it the queue, accounts and sets that the job is in."""
        before = job.phase
        assert phase in NEXT_PHASES[before], f"{job.id}: {before} -> {phase}"
        self.recent_moves.append((job.id, before, phase))
        if before is NOMINATED:
            self._unlist(self.reservation_of(job))
        elif before is GATED:
            self.quotas.count_job(job.team, +1)
            self.timers.set(job, None)

        # In this order a job that starts or ends is never allocated without being planned, which
        # would make its nodes vacating for a moment.
        if before in ALLOCATED and phase not in ALLOCATED:
            self._vacate(job)
        for replica in job.replicas:
            if replica.placement:
                self.move(replica, phase)
        if before is NOMINATED and phase is RUNNING:
            job.phase = phase  # The plan stays as it is.
            self.quotas.candidates.forget_rows(job)
        else:
            self.leave_plan(job)
            job.phase = phase
            self.enter_plan(job)
        if phase in ALLOCATED and before not in ALLOCATED:
            self._count_allocated(job, +1)

        self.stopping.pop(job, None)
        if phase is STOPPING:
            self.stopping[job] = None
        elif phase in PENDING:
            self.unannounced[job] = None
        elif phase is FINISHED:
            self._forget(job)
        self._note_move(job, before)

    def _note_move(self, job: JobInfo, before: Phase) -> None:
        """Tell the gates, the deadlines and the waiting jobs that a job has changed its phase."""
        phase = job.phase
        if before is GATED or phase is GATED or job.spec.sweep_id:
            self._note_move_at_gate(job)
        if job.spec.deadline is not None:
            self.note_deadline(job)
        if phase is FINISHED or phase is GATED:
            self._note_room_under_cap(job)
        if phase in PLANNED:
            self.changes.other = True
        elif before not in (NEW, GATED, WAITING):
            ran = 0 if before is NOMINATED else self.now - job.started_at
            self._note_place_given_up(job, ran)

    def note_deadline(self, job: JobInfo) -> None:
        """Call this after any change that bears on whether a job will meet its deadline."""
        if job.is_internal or job.spec.deadline is None:
            return
        if job.phase is FINISHED:
            self.deadlines.forget(job)
        else:
            self.deadlines.jobs[job] = None
            self.deadlines.to_review[job] = None

    def _note_room_under_cap(self, job: JobInfo) -> None:
        if self.deadlines.refused and self.wants_protection(job):
            self.deadlines.to_review.update(dict.fromkeys(self.deadlines.refused))

    def _note_move_at_gate(self, job: JobInfo) -> None:
        if job.phase is GATED:
            self.quotas.count_job(job.team, -1)
        self.gated.note_move(job)

    def _vacate(self, job: JobInfo) -> None:
        """Free the devices of a run that has ended. Its replicas and its timer go with it."""
        for replica in job.replicas:
            self.move(replica, FINISHED)
        job.replicas = ()
        job.with_replicas = None
        self.timers.set(job, None)
        self._count_allocated(job, -1)
        for binding in job.placement:
            vacated_at = self.cluster.nodes[binding.node].vacated_at
            for device in binding.devices:
                vacated_at[device] = self.now

    def _note_place_given_up(self, job: JobInfo, ran: float) -> None:
        self.changes.freed = True
        if job.phase is FINISHED or job.phase is GATED:
            self.changes.obstacles.append(job)
        if job in self.head_starts.jobs:
            rules = self.policy.preemption
            had_victims = job in self.head_starts.with_victims
            overhead = rules.save_time + rules.restart_time if had_victims else 0
            self.head_starts.end(job, used=ran + overhead)

    def enter_plan(self, job: JobInfo) -> None:
        """Put a job in the queue, or in the planned accounts, as its phase requires."""
        if job.phase is WAITING:
            self.queue.add(job)
        elif job.phase in PLANNED:
            self.cluster.count_planned(job, +1)
            self.quotas.add_planned(job, self.now)
            self.planned[job] = None

    def leave_plan(self, job: JobInfo) -> None:
        """Undo `enter_plan`. What ranks or places a job may change only between the two."""
        if job.phase is WAITING:
            self.release(self.reservation_of(job))
            self.queue.remove(job)
        elif job.phase in PLANNED:
            self.cluster.count_planned(job, -1)
            self.quotas.remove_planned(job, self.now)
            del self.planned[job]

    def _count_allocated(self, job: JobInfo, change: int) -> None:
        self.cluster.count_allocated(job, change)
        self.quotas.count_allocated(job, change)

    # Changes within a phase.

    def relocate(self, job: JobInfo, placement: Placement) -> None:
        """Account for a running job on other devices, out of those that it holds."""
        self.leave_plan(job)
        self._count_allocated(job, -1)
        self.assign(job, placement, protected=job.protected, starving=job.started_starving)
        self.enter_plan(job)
        self._count_allocated(job, +1)
        self.changes.freed = True

    def update(self, job: JobInfo, spec: Job, *, protected: bool) -> None:
        """Change what ranks a job, in whatever phase it is, and any stand-in for it."""
        restart = self.reservations[RESTART].get(job.id)
        self._note_room_under_cap(job)
        self._update(job, spec, protected)
        if restart and spec != restart.job.spec:
            self._update(restart.job, spec, restart.job.protected)
        self.note_deadline(job)

    def _update(self, job: JobInfo, spec: Job, protected: bool) -> None:
        self.leave_plan(job)
        if spec.tier != job.spec.tier:
            job.overtaken_since = None
        if spec.deadline is None:
            job.start_by = math.inf
        job.spec = spec
        job.tier = self._tier_of(spec.team, spec.tier)
        job.protected = protected and self.wants_protection(job)
        self.enter_plan(job)
        self.changes.freed = True

    def note_cost_changed(self, job: JobInfo) -> None:
        """Call this when preempting a job would lose more work, or less, than it would have."""
        self.quotas.candidates.forget_rows(job)
        self.changes.obstacles.append(job)
        self.changes.other = True
        self.note_deadline(job)

    # Reservations.

    def all_reservations(self) -> list[Reservation]:
        return [each for by_id in self.reservations.values() for each in by_id.values()]

    def reservation_of(self, job: JobInfo) -> Reservation | None:
        for by_id in self.reservations.values():
            if by_id and (found := by_id.get(job.id)) and found.job is job:
                return found
        return None

    def reserve(self, new: Reservation) -> None:
        """Hold a place, instead of any that the job held. For a firm one, `assign` it first."""
        job = new.job
        if new.is_firm and job.phase is not NOMINATED:
            self.move(job, NOMINATED)
        old = self.reservation_of(job)
        self._unlist(old)
        self.reservations[new.purpose][job.id] = new
        self.timers.set(new, new.expires_at)
        if not new.is_firm:
            self.cluster.count_reservation(new, +1)
        if old and not new.has_same_effect(old):
            self.changes.freed = True

    def release(self, reservation: Reservation | None) -> None:
        """Give up a place. A job that was nominated for it waits again, and a stand-in goes."""
        if reservation and reservation.is_firm:
            is_stand_in = reservation.purpose is RESTART
            self.move(reservation.job, FINISHED if is_stand_in else WAITING)
        elif reservation:
            self._unlist(reservation)
            self.changes.freed = True

    def _unlist(self, reservation: Reservation | None) -> None:
        if reservation:
            del self.reservations[reservation.purpose][reservation.job.id]
            self.timers.set(reservation, None)
            if not reservation.is_firm:
                self.cluster.count_reservation(reservation, -1)

    # Changes to the fleet and the policy.

    def set_node(self, node: Node) -> None:
        self.cluster.set_node(node)
        self.flavors.forget()
        self.changes.freed = True

    def remove_node(self, name: str) -> None:
        self.flavors.forget()
        node = self.cluster.nodes.get(name)
        if node is None:
            return
        for reservation in [*map(self.reservation_of, node.planned_jobs), *node.reservations]:
            self.release(reservation)
        self.cluster.remove_node(name)

    def set_disruption_budget(self, name: str, allowed: int | None) -> None:
        if allowed is None:
            self.disruption_budgets.pop(name, None)
        else:
            self.disruption_budgets[name] = allowed
        self.changes.obstacles.append(name)
        self.changes.other = True

    def set_spending(self, hours: Hours, known_at: float) -> None:
        exhausted_before = self.spend_limits.exhausted
        self.spend_limits = SpendLimits(self.policy, hours, known_at)
        if self.spend_limits.exhausted != exhausted_before:
            self.changes.freed = True
            self.queue.activate_all()

    def replace_policy(self, policy: Policy) -> None:
        """Enter every job in a new queue and new accounts. The caller restores the teams' past."""
        replicas = [replica for job in self.jobs.values() for replica in job.replicas]
        stand_ins = [reservation.job for reservation in self.reservations[RESTART].values()]
        everyone = [*self.jobs.values(), *stand_ins, *replicas]
        borrowed_until = {
            next(iter(each)): self.now if each.rank.is_borrowing else each.borrowed_until
            for each in self.queue.classes()
        }
        for job in everyone:
            self.leave_plan(job)

        self.policy = policy
        self.quotas = Quotas(policy, self.changes)
        has_calendar = bool(policy.reservations or self.calendar.drains)
        self.queue = Queue(policy.preemption, has_calendar=has_calendar)
        self._tier_of = cache(partial(_tier_number, policy))

        for job in everyone:
            job.team = self.quotas.team(job.spec.team)
            job.limits = self.quotas.limits_on(job.team, job.spec.user)
            job.set_guarantor(None)
            job.tier = self._tier_of(job.spec.team, job.spec.tier)
            job.protected = job.protected and self.wants_protection(job)
            if job.phase is not GATED:
                self.quotas.count_job(job.team, +1)
            self.enter_plan(job)
            if job.phase in ALLOCATED:
                self.quotas.count_allocated(job, +1)
        for job, moment in borrowed_until.items():
            self.queue.class_of[job].borrowed_until = moment
        self.changes.freed = True


def _tier_number(policy: Policy, team: str, name: str) -> int:
    """Return a job's tier, which a new policy may have dropped, or closed to its team."""
    names = [tier.name for tier in policy.tiers]
    tier = tier_at_or_below(policy, team, name if name in names else policy.default_tier)
    return names.index((tier or policy.tiers[-1]).name)
