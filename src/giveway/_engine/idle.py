"""Jobs that hold GPUs and do not use them: flagged, warned, and where the policy says, reclaimed.

No timer is involved. Only a fresh measurement moves a job on, so stale telemetry stops nothing.
"""

from giveway._engine import stopping
from giveway._engine.budgets import BudgetTrial
from giveway._engine.entry import ALLOCATED, JobInfo, Phase, Quiet
from giveway._engine.reprieve import reprieve
from giveway._engine.state import State
from giveway._model.decisions import MarkIdle
from giveway._model.events import Measured
from giveway._model.reasons import HELD_BY_POLICY, AtLimit, Idle, Reason, Reclaimed
from giveway._policy.schema import IdleRules, Policy

_HOUR = 3600
_SHORTEST_GAP, _LONGEST_GAP = 5.0, 300.0


def longest_gap(rules: IdleRules) -> float:
    """How long telemetry may be missing before a job's idle time starts again."""
    return min(max(rules.after / 10, _SHORTEST_GAP), _LONGEST_GAP)


def note(state: State, entry: JobInfo, measured: Measured) -> None:
    rules, quiet = state.policy.idle, quiet_of(entry)
    if entry.phase not in ALLOCATED or measured.until <= (
        quiet.until if quiet else entry.started_at
    ):
        return
    if measured.peak >= rules.below:
        entry.quiet = None
        _spare(state, entry)
    elif quiet and measured.since - quiet.until <= longest_gap(rules):
        quiet.until = measured.until
    else:
        entry.quiet = Quiet(entry.started_at, max(measured.since, entry.started_at), measured.until)


def quiet_of(entry: JobInfo) -> Quiet | None:
    quiet = entry.quiet
    return quiet if quiet and entry.phase in ALLOCATED and quiet.run == entry.started_at else None


def snooze(state: State, entry: JobInfo, until: float) -> None:
    entry.snoozed_until = until
    if _snoozed_until(state, entry) > state.now:
        _spare(state, entry)


def _spare(state: State, entry: JobInfo) -> None:
    if isinstance(entry.stop_reason, Reclaimed):
        reprieve(state, entry)


def _snoozed_until(state: State, entry: JobInfo) -> float:
    """Snoozing again and again keeps no job for ever."""
    rules, quiet = state.policy.idle, quiet_of(entry)
    idle_since = quiet.since if quiet else state.now
    return min(entry.snoozed_until, idle_since + rules.after + rules.longest_snooze)


def may_reclaim(policy: Policy, entry: JobInfo) -> bool:
    rules, job, tier = policy.idle, entry.job, policy.tiers[entry.tier]
    serving, protected = job.serving and not job.interactive, tier.protected
    if now := job.relabelled:
        serving |= now.serving
        protected |= (policy.tier(now.tier) or tier).protected
    if entry.outside or (protected and not rules.reclaim_protected):
        return False
    if serving and not rules.reclaim_serving:
        return False
    teams = (*map(policy.team, policy.ancestors(job.team)), policy.team_defaults)
    stated = (team.reclaim_idle for team in teams)
    return next((each for each in stated if each is not None), tier.reclaim_idle)


def verdict(state: State, entry: JobInfo) -> Idle | None:
    """None unless the job has been idle for long enough to be flagged, as far as is known now."""
    rules, quiet = state.policy.idle, quiet_of(entry)
    if quiet is None or quiet.until - quiet.since < rules.after:
        return None
    if state.now - quiet.until > longest_gap(rules):
        return None
    if not may_reclaim(state.policy, entry):
        return Idle(quiet.since, rules.below)
    if entry.job.fails_others:
        return Idle(quiet.since, rules.below, fails_others=True)
    if (until := _snoozed_until(state, entry)) > state.now:
        return Idle(quiet.since, rules.below, snoozed_until=until)
    warned_at = state.now if quiet.warned_at is None else quiet.warned_at
    budget, cap = _in_the_way(state, entry)
    stop_at, if_wanted = warned_at + rules.warning, rules.only_when_waiting
    return Idle(quiet.since, rules.below, stop_at, if_wanted, budget=budget, cap=cap)


def _in_the_way(state: State, entry: JobInfo) -> tuple[str | None, int | None]:
    """A disruption budget that forbids stopping it, and the hour's cap if that is reached."""
    cap, budget = state.policy.idle.most_per_hour, None
    if entry.job.disruption_budgets:
        others = (other for other in state.stopping if other is not entry)
        budget = BudgetTrial(state.budgets, others).exceeded(entry)
    return budget, cap if len(state.reclaims) >= cap else None


def judge(state: State, measured: list[JobInfo]) -> None:
    """The longest idle first, since the hour's cap may not reach to all."""
    state.reclaims = [at for at in state.reclaims if state.now - at < _HOUR]
    for entry in measured:
        if entry.stop_reason and not may_reclaim(state.policy, entry):
            _spare(state, entry)
    running = (e for e in measured if e.phase is Phase.RUNNING and not (e.spare or e.outside))
    idle = [(found, entry) for entry in running if (found := verdict(state, entry))]
    for found, entry in sorted(idle, key=lambda pair: (pair[0].since, pair[1].age)):
        quiet = entry.quiet
        assert quiet is not None
        if not quiet.flagged or (found.stop_at is not None and quiet.warned_at is None):
            state.decisions.append(MarkIdle(entry.job.id, found))
        quiet.flagged = True
        if found.stop_at is None:
            quiet.warned_at = None
            continue
        quiet.warned_at = state.now if quiet.warned_at is None else quiet.warned_at
        if state.now < found.stop_at or _in_the_way(state, entry) != (None, None):
            continue
        if not found.if_wanted or _is_wanted(state, entry):
            state.reclaims.append(state.now)
            quiet.warned_at = None
            stopping.request_stop(state, entry, Reclaimed(quiet.until - quiet.since))


def _is_wanted(state: State, entry: JobInfo) -> bool:
    """Whether a waiting job could use its GPUs, beyond those being reclaimed already."""
    leaving = sum(e.gpus for e in state.stopping if isinstance(e.stop_reason, Reclaimed))
    wanted = 0
    hosts = [state.cluster.hosts[spot.node] for spot in entry.placement if spot.devices]
    for bucket in state.queue.buckets():
        head, reason = bucket.head, bucket.reason
        own_limit = isinstance(reason, AtLimit) and reason.team in (
            t.name for t in entry.team.lineage
        )
        if bucket.aside or (isinstance(reason, HELD_BY_POLICY) and not own_limit):
            continue
        offers = state.offers.of(head.job.request, head.team)
        for offer in () if isinstance(offers, Reason) else offers:
            parts = [part for part in offer.demand.tasks if part.devices]
            if offer.models & entry.usage.keys() and any(
                host.suits.filter(part) is None for host in hosts for part in parts[:1]
            ):
                wanted += offer.gpus * len(bucket.entries)
                break
    return wanted > leaving
