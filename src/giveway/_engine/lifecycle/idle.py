"""This module deals with jobs that hold GPUs and do not use them.

Such a job is marked as idle, then warned, and then reclaimed where the policy says so. No timer is
involved. Only a fresh measurement moves a job on, so stale telemetry stops nothing.
"""

import math

from giveway._engine.base.job_info import ALLOCATED, IdleSpan, JobInfo, Phase
from giveway._engine.lifecycle import stopping
from giveway._engine.lifecycle.cancel_eviction import cancel_eviction
from giveway._engine.queue import JobClass
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.state import State
from giveway._model.decisions import MarkIdle
from giveway._model.events import Demand, Measured
from giveway._model.reasons import HELD_BY_POLICY, AtLimit, AtUserLimit, Idle, Reason, Reclaimed
from giveway._policy.schema import IdleRules, Policy

_HOUR = 3600
_GAPS_IN_THE_IDLE_TIME = 10
_SHORTEST_GAP = 5.0
_LONGEST_GAP = 300.0


# Keeping track of how long a job has been idle.


def note_measurement(state: State, job: JobInfo, measured: Measured) -> None:
    rules = state.policy.idle
    span = _present_span(job)
    known_until = span.until if span else job.started_at
    if job.phase not in ALLOCATED or measured.until <= known_until:
        return
    if measured.peak >= rules.below:
        job.idle_span = None
        _cancel_reclaim(state, job)
    elif span and measured.since - span.until <= _longest_gap(rules):
        span.until = measured.until
    else:
        since = max(measured.since, job.started_at)
        job.idle_span = IdleSpan(job.started_at, since, measured.until)


def snooze(state: State, job: JobInfo, until: float) -> None:
    job.snoozed_until = until
    if _snooze_ends(state, job) > state.now:
        _cancel_reclaim(state, job)


def _present_span(job: JobInfo) -> IdleSpan | None:
    """Return the job's idle span, unless it is from an earlier run."""
    span = job.idle_span
    if span and job.phase in ALLOCATED and span.run_started_at == job.started_at:
        return span
    return None


def _longest_gap(rules: IdleRules) -> float:
    """Return how long telemetry may be missing before a job's idle time starts again."""
    return min(max(rules.after / _GAPS_IN_THE_IDLE_TIME, _SHORTEST_GAP), _LONGEST_GAP)


def _snooze_ends(state: State, job: JobInfo) -> float:
    """Return when the snooze ends. Snoozing again and again does not keep a job for ever."""
    rules = state.policy.idle
    span = _present_span(job)
    idle_since = span.since if span else state.now
    return min(job.snoozed_until, idle_since + rules.after + rules.longest_snooze)


def _cancel_reclaim(state: State, job: JobInfo) -> None:
    if isinstance(job.stop_reason, Reclaimed):
        cancel_eviction(state, job)


# Saying what will become of an idle job.


def idle_status(state: State, job: JobInfo) -> Idle | None:
    """Return None unless the job has been idle for long enough to be marked, as far as is known."""
    rules = state.policy.idle
    span = _long_span(state, job)
    if span is None:
        return None
    # A stop would free no GPU while another job has the same claim, so they are judged as one.
    together = _with_sharers(state, job)
    if not all(_long_span(state, each) for each in together):
        return None
    if not all(_may_reclaim(state.policy, each) for each in together):
        return Idle(span.since, rules.below)
    if any(each.spec.fails_others for each in together):
        return Idle(span.since, rules.below, fails_others=True)
    snooze_ends = max(_snooze_ends(state, each) for each in together)
    if snooze_ends > state.now:
        return Idle(span.since, rules.below, snoozed_until=snooze_ends)
    warned_at = state.now if span.warned_at is None else span.warned_at
    return Idle(
        span.since,
        rules.below,
        stop_at=warned_at + rules.warning,
        if_wanted=rules.only_when_waiting,
        budget=_budget_in_the_way(state, job),
        cap=rules.most_per_hour if _hourly_cap_is_reached(state) else None,
    )


def next_step_at(state: State, job: JobInfo) -> float | None:
    """Return when a measurement could next move a job on, if it stays idle. Infinity means never.

    None means that time alone will not do it: its GPUs have to be wanted, or a budget to allow it.
    """
    span = _present_span(job)
    if span is None or job.phase is not Phase.RUNNING:
        return math.inf
    status = idle_status(state, job)
    if status is None:
        return span.since + state.policy.idle.after
    if status.stop_at is None:
        return (status.snoozed_until or math.inf) if span.marked else state.now
    if span.warned_at is None:
        return state.now
    if state.now < status.stop_at:
        return status.stop_at
    if status.cap is not None:
        return min(state.reclaims, default=math.inf) + _HOUR
    return None


def _long_span(state: State, job: JobInfo) -> IdleSpan | None:
    """Return the job's idle span, if that is long enough to count and is up to date."""
    rules = state.policy.idle
    span = _present_span(job)
    if span is None or span.until - span.since < rules.after:
        return None
    return None if state.now - span.until > _longest_gap(rules) else span


def _with_sharers(state: State, job: JobInfo) -> list[JobInfo]:
    """Return a job, and the running jobs that use GPUs through the same claims."""
    if not (job.spec.stops_with or any(binding.claimed for binding in job.placement)):
        return [job]
    holders = {job.id, *job.spec.stops_with}
    others = (
        other
        for name in job.nodes
        for other in state.cluster.nodes[name].allocated_jobs
        if other is not job and other.phase is Phase.RUNNING
        if other.id in holders or not holders.isdisjoint(other.spec.stops_with)
    )
    return [job, *others]


def _may_reclaim(policy: Policy, job: JobInfo) -> bool:
    spec = job.spec
    tier = policy.tiers[job.tier]
    serving = spec.serving and not spec.interactive
    protected = tier.protected
    if spec.relabelled:
        serving = serving or spec.relabelled.serving
        protected = protected or (policy.tier(spec.relabelled.tier) or tier).protected
    if job.external or (protected and not policy.idle.reclaim_protected):
        return False
    if serving and not policy.idle.reclaim_serving:
        return False
    # The nearest team that says anything decides, and failing that the tier does.
    for team in (*map(policy.team, policy.ancestors(spec.team)), policy.team_defaults):
        if team.reclaim_idle is not None:
            return team.reclaim_idle
    return tier.reclaim_idle


def _budget_in_the_way(state: State, job: JobInfo) -> str | None:
    if not job.spec.disruption_budgets:
        return None
    others = (other for other in state.stopping if other is not job)
    return DisruptionBudgets(state.disruption_budgets, others).exceeded(job)


def _hourly_cap_is_reached(state: State) -> bool:
    return len(state.reclaims) >= state.policy.idle.most_per_hour


# Acting on it.


def evaluate(state: State, measured: list[JobInfo]) -> None:
    """Mark, warn or reclaim each of the jobs that have just been measured."""
    state.reclaims = [at for at in state.reclaims if state.now - at < _HOUR]
    for job in measured:
        if job.stop_reason and not _may_reclaim(state.policy, job):
            _cancel_reclaim(state, job)

    idle = {}
    for job in measured:
        is_ours_to_stop = job.phase is Phase.RUNNING and not (job.is_replica or job.external)
        if is_ours_to_stop and (status := idle_status(state, job)):
            idle[job] = status
    # The longest idle go first, since the hourly cap may not reach to all.
    for job in sorted(idle, key=lambda job: (idle[job].since, job.age)):
        _act_on(state, job, idle[job])


def _act_on(state: State, job: JobInfo, status: Idle) -> None:
    span = job.idle_span
    assert span is not None
    is_first_warning = status.stop_at is not None and span.warned_at is None
    if is_first_warning or not span.marked:
        state.decisions.append(MarkIdle(job.id, status))
    span.marked = True
    if status.stop_at is None:
        span.warned_at = None
        return
    if is_first_warning:
        span.warned_at = state.now

    if state.now < status.stop_at or _hourly_cap_is_reached(state):
        return
    if _budget_in_the_way(state, job) or (status.if_wanted and not _is_wanted(state, job)):
        return
    state.reclaims.append(state.now)
    span.warned_at = None
    stopping.request_stop(state, job, Reclaimed(span.until - span.since))


def _is_wanted(state: State, job: JobInfo) -> bool:
    """Say whether waiting jobs could use its GPUs, beyond those being reclaimed already."""
    reclaimed = (other for other in state.stopping if isinstance(other.stop_reason, Reclaimed))
    wanted = sum(_gpus_wanted(state, job_class, job) for job_class in state.queue.classes())
    wanted += sum(demand.gpus for demand in state.demands if _could_use(demand, job))
    return wanted > sum(other.gpus for other in reclaimed)


def _could_use(demand: Demand, idle_job: JobInfo) -> bool:
    if demand.user:
        return demand.user == idle_job.spec.user
    if demand.team:
        return any(team.name == demand.team for team in idle_job.team.ancestors)
    has_the_model = not demand.models or any(model in idle_job.usage for model in demand.models)
    return has_the_model and not demand.nodes.isdisjoint(idle_job.nodes)


def _gpus_wanted(state: State, waiting: JobClass, idle_job: JobInfo) -> int:
    """Return what a class of waiting jobs needs in all, or 0 if the idle job's GPUs are no use."""
    reason = waiting.refusal.reason
    teams = (team.name for team in idle_job.team.ancestors)
    shares_its_limit = (isinstance(reason, AtLimit) and reason.team in teams) or (
        isinstance(reason, AtUserLimit) and reason.user == idle_job.spec.user
    )
    is_held_by_policy = isinstance(reason, HELD_BY_POLICY) and not shares_its_limit
    if waiting.refusal.inadmissible or is_held_by_policy:
        return 0
    flavors = state.flavors.of(waiting.head)
    if isinstance(flavors, Reason):
        return 0
    nodes = [state.cluster.nodes[binding.node] for binding in idle_job.placement if binding.devices]
    for flavor in flavors:
        task = next((task for task in flavor.request.tasks if task.devices), None)
        if task is None or flavor.models.isdisjoint(idle_job.usage):
            continue
        if any(node.node_filter.filter(task) is None for node in nodes):
            return flavor.gpus * len(waiting)
    return 0
