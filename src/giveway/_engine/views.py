"""What the engine shows of its state."""

from collections import Counter

from msgspec import Struct

from giveway._engine.claims import awaited_by
from giveway._engine.elastic import whole_placement
from giveway._engine.entry import PLANNED, JobInfo, Phase, job_ids, standing_of
from giveway._engine.idle import verdict
from giveway._engine.overtaking import overdue_at
from giveway._engine.state import State
from giveway._engine.teams import TeamBooks
from giveway._model import reasons
from giveway._model.job import Job, QuotaClass
from giveway._model.progress import JobProgress
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts, Placement

_TRUE_OF_THE_HEAD_ALONE = (
    reasons.WithinMinRuntime,
    reasons.NotYetWorthIt,
    reasons.Starving,
    reasons.StarvingBlocked,
)


class JobView(Struct, frozen=True):
    job: Job
    tier: str
    phase: Phase
    reason: reasons.Reason
    quota_class: QuotaClass | None
    placement: Placement
    gpus: int
    over_cap: bool
    starving_at: float | None
    idle: reasons.Idle | None
    external: bool
    waiting_since: float
    progress: JobProgress


class TeamView(Struct, frozen=True):
    """Use covers the team's whole subtree; `borrowed` and `spare` are of its own jobs."""

    name: str
    parent: str | None
    guarantee: Amounts
    limit: Amounts
    protected_cap: int | None
    used: int
    protected: int
    borrowed: int
    elastic: int
    over_limit: int


def reason_for(state: State, entry: JobInfo) -> reasons.Reason:
    if entry.stop_reason:
        return entry.stop_reason
    if entry.phase is Phase.RUNNING:
        return state.admitted(entry)
    if entry.phase is Phase.NOMINATED:
        return reasons.AwaitingRelease(job_ids(awaited_by(state, entry)))
    bucket = state.queue.bucket_of(entry)
    if bucket.head is not entry and isinstance(bucket.reason, _TRUE_OF_THE_HEAD_ALONE):
        return reasons.Behind(bucket.head.job.id)
    return bucket.reason


def view_job(state: State, entry: JobInfo) -> JobView:
    waiting = entry.phase is Phase.WAITING
    if waiting:
        wants_protection = state.policy.tiers[entry.tier].protected and not entry.spare
        over_cap = wants_protection and entry.team.cap_in_the_way(entry.gpus) is not None
    else:
        over_cap = entry in entry.team.unprotected
    return JobView(
        job=entry.job,
        tier=state.policy.tiers[entry.tier].name,
        phase=entry.phase,
        reason=reason_for(state, entry),
        quota_class=standing_of(entry.rank) if entry.phase in PLANNED else None,
        placement=() if waiting else whole_placement(entry),
        gpus=_gpus_of(entry),
        over_cap=over_cap,
        starving_at=overdue_at(state, entry) if waiting else None,
        idle=verdict(state, entry),
        external=entry.outside,
        waiting_since=entry.waiting_since,
        progress=entry.progress,
    )


def _gpus_of(entry: JobInfo) -> int:
    """A wish that no device can meet has no size, so its devices are counted."""
    if entry.demand is entry.job.request and any(
        part.device_request for part in entry.demand.tasks
    ):
        return WHOLE * sum(part.devices for part in entry.demand.tasks)
    return entry.gpus + sum(worker.gpus for worker in entry.workers)


def borrowed_part(entry: JobInfo) -> float | None:
    """Of its GPUs. A job that is stopping has no standing."""
    if entry.phase not in PLANNED:
        return None
    if standing_of(entry.rank) in (QuotaClass.BORROWING, QuotaClass.ELASTIC):
        return 1.0
    spare = sum(worker.gpus for worker in entry.workers)
    return spare / (entry.gpus + spare) if spare else 0.0


def short_of_nodes(state: State) -> set[str]:
    """Those that wait for room, as far as their teams' limits would admit them in turn."""
    waiting = [
        entry
        for bucket in state.queue.buckets()
        if not isinstance(bucket.reason, reasons.HELD_BY_POLICY)
        for entry in bucket.entries
    ]
    added: Counter[tuple[TeamBooks, str]] = Counter()
    found = set()
    for entry in sorted(waiting, key=lambda entry: (entry.tier, entry.age)):
        offers = state.offers.of(entry.job.request, entry.team)
        usages = (
            [{ALL_MODELS: entry.gpus}]
            if isinstance(offers, reasons.Reason)
            else [offer.usage for offer in offers]
        )
        for usage in usages:
            charges = [
                (team, model, limit)
                for team in entry.team.limited_by
                for model, limit in team.rules.limit.items()
                if usage.get(model)
            ]
            if all(t.use.get(m, 0) + added[t, m] + usage[m] <= limit for t, m, limit in charges):
                added.update({(team, model): usage[model] for team, model, _ in charges})
                found.add(entry.job.id)
                break
    return found


def view_teams(state: State) -> list[TeamView]:
    return [
        TeamView(
            name=team.name,
            parent=team.rules.parent,
            guarantee=team.guarantee,
            limit=team.rules.limit,
            protected_cap=team.rules.protected,
            used=team.held.get(ALL_MODELS, 0),
            protected=team.protected,
            borrowed=sum(team.surplus.present.values()),
            elastic=team.spare,
            over_limit=sum(max(0, team.held.get(m, 0) - n) for m, n in team.rules.limit.items()),
        )
        for team in state.teams.by_name.values()
        if team.subtree_jobs or team.name in state.policy.teams
    ]
