"""This module works out how a waiting job would rank on each flavor that could serve it."""

from collections.abc import Container

from msgspec.structs import replace

from giveway._engine.admission.booked_gpus import preferred_devices, within_calendar
from giveway._engine.admission.replicas import why_replica_waits
from giveway._engine.base.changes import LimitsReached, Refusal
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.rank import ELASTIC_RANK, rank_of
from giveway._engine.base.reservation import Reservation
from giveway._engine.cluster.node_info import preemptibility_of
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.placement.flavors import Flavor
from giveway._engine.placement.free_gpus import Fit, place_on_free_gpus
from giveway._engine.placement.scenario import Scenario
from giveway._engine.quota.guarantees import covers
from giveway._engine.rules.calendar import devices_open_to
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.reservations import reservations_against
from giveway._engine.rules.urgency import urgent_class_ahead_of
from giveway._engine.state import State
from giveway._model.reasons import AtProtectedCap, AtUserLimit, OverBudget, Reason
from giveway._model.resources import Placement, is_of_gpus

_WAIT_CARRIED_OVER = 1800


def attempts_for(state: State, job: JobInfo) -> list[Attempt] | Reason:
    """Return a waiting job's attempts, best rank first, or the reason that it is inadmissible."""
    flavors = state.flavors.of(job)
    if isinstance(flavors, Reason):
        return flavors
    # A waiting job counts as its smallest flavor, which changes with the fleet.
    if job.request is not flavors[0].request:
        job.set_request(flavors[0].request)

    if job.spec.replica_of and (reason := why_replica_waits(state, job, job.spec.replica_of)):
        return reason

    attempts = attempts_on(state, job, flavors)
    if isinstance(attempts, Reason) or not state.calendar.bookings:
        return attempts
    return within_calendar(state, attempts)


def attempts_on(state: State, job: JobInfo, flavors: list[Flavor]) -> list[Attempt] | Reason:
    """Rank a job on these flavors, the best first, unless its team's cap or budget holds it."""
    attempts = _ranked(state, job, flavors)
    if isinstance(attempts, Reason):
        return attempts

    # A gang that is partly running holds its GPUs already, so its last part is not held back.
    team_over_budget = state.spend_limits.in_the_way(job.team)
    if team_over_budget and not job.spec.completes_gang:
        attempts = [attempt for attempt in attempts if not _borrows_gpus(state, attempt)]
        if not attempts:
            return OverBudget(team_over_budget)
    if len(attempts) > 1:
        attempts.sort(key=lambda attempt: attempt.rank)
    return attempts


def attempts_if_any(state: State, job: JobInfo) -> list[Attempt]:
    attempts = attempts_for(state, job)
    return [] if isinstance(attempts, Reason) else attempts


def _ranked(state: State, job: JobInfo, flavors: list[Flavor]) -> list[Attempt] | Reason:
    """Make an attempt for each flavor. Past its team's cap a job is unprotected, or else waits."""
    if job.is_replica:
        return [Attempt(job, flavor, ELASTIC_RANK) for flavor in flavors]
    wants_protection = state.wants_protection(job)
    starving = state.queue.class_of[job].team_queue.starving is job
    attempts = []
    for flavor in flavors:
        capped = state.quotas.cap_in_the_way(job.team, flavor.gpus) if wants_protection else None
        if capped and job.spec.serving and not state.policy.tiers[job.tier].serve_past_cap:
            continue
        protected = wants_protection and not capped
        guarantor = None if protected else state.quotas.guarantor_for(job, flavor.usage)
        rank = rank_of(job.team, job.tier, protected, guarantor)
        left = state.quotas.usage[guarantor].guarantee.left if guarantor else {}
        attempts.append(Attempt(job, flavor, rank, protected, starving, guarantor, left))
    if capped and not attempts:
        return AtProtectedCap(capped.name, capped.rules.protected or 0)
    return attempts


def with_its_wait(state: State, attempt: Attempt) -> Attempt:
    """Say since when an attempt counts as having waited, which is what it pays for victims with.

    That is the longest of its class, since it goes ahead of those. A long wait as a borrower counts
    little towards a guarantee, or the job would throw away anyone's work as soon as it had one.
    """
    job_class = state.queue.class_of[attempt.job]
    firsts = [attempt.job, *(jobs[0] for jobs in job_class.by_user.values())]
    since = min([job.waiting_since for job in firsts])
    # A sweep's tasks come to the queue one by one. Short ones would never earn it its guarantee.
    for sweep in map(state.gated.sweep_of, firsts) if state.gated.sweeps else ():
        if sweep and sweep.waiting_since is not None:
            since = min(since, sweep.waiting_since)
    if not attempt.rank.is_borrowing and state.policy.preemption.patience is None:
        borrowed_until = state.now if job_class.rank.is_borrowing else job_class.borrowed_until
        since = max(since, borrowed_until - _WAIT_CARRIED_OVER)
    # The place that it would win is owed to a like job with a deadline, so it wins none sooner.
    urgent = urgent_class_ahead_of(job_class) if job_class.team_queue.urgent else None
    if urgent and urgent.request == job_class.request:
        since = max(since, next(iter(urgent)).waiting_since)
    return replace(attempt, waiting_since=since)


def _borrows_gpus(state: State, attempt: Attempt) -> bool:
    usage = attempt.flavor.usage
    left = (state.quotas.usage[team].guarantee.left for team in attempt.job.team.ancestors)
    is_covered = not attempt.rank.is_borrowing or any(covers(each, usage) for each in left)
    return attempt.flavor.gpus > 0 and (attempt.job.is_replica or not is_covered)


def limit_in_the_way(state: State, job: JobInfo, placement: Placement) -> Reason | None:
    if not state.quotas.is_limited(job):
        return None
    tasks = [binding.task for binding in placement]
    return state.limits_for(job, state.cluster.usage_of(placement), tasks).obstacle()


def is_at_user_limit(state: State, attempt: Attempt) -> bool:
    limits = state.limits_on(attempt.job, attempt.flavor)
    return isinstance(limits.obstacle(), AtUserLimit)


def limits_reached(state: State, attempts: list[Attempt]) -> LimitsReached:
    """Leave out teams' limits on GPUs. Those get room only as GPUs come free, which are offered."""
    return [
        [
            limit
            for limit, resource, *_ in state.limits_on(each.job, each.flavor).reached()
            if limit.is_of_a_user or not is_of_gpus(resource)
        ]
        for each in attempts
    ]


def with_its_limits(state: State, attempts: list[Attempt], refusal: Refusal) -> Refusal:
    """Add to a refusal what the job has to be woken by, if limits bear on it."""
    reached = limits_reached(state, attempts)
    # Nothing may stay reserved for a starving job once its user's other jobs fill their limit.
    if not (any(reached) or attempts[0].starving):
        return refusal
    at_user_limit = all(any(limit.is_of_a_user for limit in limits) for limits in reached)
    return replace(refusal, limits_reached=reached, at_user_limit=at_user_limit)


def fit_on_free_gpus(
    state: State,
    attempt: Attempt,
    reservations: Container[Reservation] = (),
    devices: DeviceFilter | None = None,
) -> Fit | None:
    """Find a place among these devices that needs no victim, and leaves the reservations alone."""
    flavor = attempt.flavor
    if not state.cluster.free.might_fit(flavor.request, flavor.gpus):
        return None
    preemptibility = preemptibility_of(attempt.job.spec, attempt.protected)
    scenario = Scenario(state.cluster, flavor.request, flavor.models, reservations, devices)
    return place_on_free_gpus(scenario, state.packing, preemptibility)


def best_fit_on_free_gpus(state: State, attempt: Attempt) -> Fit | None:
    """Find a place that needs no victim, and that reservations and the calendar allow."""
    reservations = reservations_against(state, attempt)
    if not state.calendar.bookings:
        return fit_on_free_gpus(state, attempt, reservations)
    allowed = devices_open_to(state, attempt.job, attempt.protected)
    fit = fit_on_free_gpus(state, attempt, reservations, allowed)
    for devices in preferred_devices(state, attempt) if fit else ():
        preferred = fit_on_free_gpus(state, attempt, reservations, devices)
        if fit and preferred and preferred.missed_levels <= fit.missed_levels:
            return preferred
    return fit
