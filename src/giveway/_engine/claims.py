"""A claim: a place that is kept for a job from the moment it is planned until it starts."""

from collections.abc import Container

from giveway._engine import elastic, overtaking, stopping
from giveway._engine.company import Company, placing_order
from giveway._engine.costs import grace_cap_of, grace_for
from giveway._engine.entry import JobInfo, Phase
from giveway._engine.offers import Offer
from giveway._engine.order import Bid
from giveway._engine.planner import Plan, Planner
from giveway._engine.room import adjusted, holds
from giveway._engine.standby import keep_place
from giveway._engine.state import State
from giveway._model.decisions import Start
from giveway._model.reasons import Preempted, PreemptionReason, Resized
from giveway._model.resources import ALL_MODELS


def commit(state: State, plan: Plan) -> None:
    bid, policy = plan.bid, state.policy
    claimant = bid.entry
    longest_grace = grace_cap_of(claimant, policy)
    shrinking: dict[JobInfo, None] = {}
    for victim, price in plan.victims.items():
        assert price.ground is not None
        if victim.job.replica_of and victim.phase is not Phase.NOMINATED:
            state.calm.note_shrink(victim.job.replica_of, state.now, policy.preemption)
        if victim.core:
            shrinking[victim.core] = None
            continue
        if victim.phase is Phase.NOMINATED:
            state.move(victim, Phase.WAITING)
            continue
        grace = grace_for(victim, longest_grace, policy.preemption)
        reason = Preempted(claimant.job.id, price.ground, price.despite_budget)
        stopping.give_notice(state, victim, reason, grace)
        if price.destination:
            keep_place(state, victim, (price.destination,))
        if price.ground is PreemptionReason.STARVATION:
            claimant.overdue_epoch = state.epoch
    for core in shrinking:
        if core.phase is Phase.RUNNING:
            grace = grace_for(core, longest_grace, policy.preemption)
            elastic.resize(state, core, Resized(claimant.job.id), grace)
    if any(victim.phase is Phase.STOPPING for victim in plan.victims):
        claimant.evicted_others = True
        state.just_evicted_for.add(claimant)
    state.assign(claimant, plan.placement, bid.protected, bid.overdue)
    state.move(claimant, Phase.NOMINATED)
    for core in shrinking:
        standby = state.standbys.get(core.job.id)
        if standby and not _is_intact(state, standby):
            state.withdraw(standby)
    for leaving in awaited_by(state, claimant):
        stopping.shorten_grace(state, leaving.core or leaving, longest_grace)


def awaited_by(state: State, claimant: JobInfo) -> list[JobInfo]:
    """The stopping jobs that keep a claimant from starting."""
    awaited: dict[JobInfo, None] = {}
    for spot in claimant.placement:
        host = state.cluster.hosts[spot.node]
        if holds(host.now, spot):
            continue
        leaving = [entry for entry in host.holders if entry.phase is Phase.STOPPING]
        on_its_cards = [
            entry
            for entry in leaving
            if any(card in spot.devices for held in host.holders[entry] for card in held.devices)
        ]
        room = host.now
        for entry in on_its_cards:
            for held in host.holders[entry]:
                room = adjusted(room, held, +1)
        awaited.update(dict.fromkeys(on_its_cards if holds(room, spot) else leaving))
    if not awaited and not can_start(state, claimant):
        leaving = list(state.stopping)
        limits = claimant.team.limited_by
        nodes = {spot.node for spot in claimant.placement}
        return (
            [e for e in leaving if any(team in e.team.lineage for team in limits)]
            or [e for e in leaving if any(spot.node in nodes for spot in e.placement)]
            or leaving
        )
    return list(awaited)


def _has_room(state: State, entry: JobInfo, *, held: bool) -> bool:
    cluster, placement = state.cluster, entry.placement
    if not (cluster.has_room_for(placement, held=held) and cluster.is_open(placement)):
        return False
    if held and not state.stopping:
        return True  # The rest was checked on paper, and nothing more is held than is on paper.
    within_quota = state.quota_trial(entry, entry.usage, held).obstacle() is None
    return within_quota and _is_welcome(state, entry, held=held)


def _is_welcome(state: State, entry: JobInfo, *, held: bool) -> bool:
    """Among the held, only a clash counts: the rest is judged by how things will be."""
    cluster = state.cluster
    company = Company(cluster, entry.demand, (cluster.held if held else cluster.on_paper,))
    order = {part: place for place, part in enumerate(placing_order(entry.demand))}
    for spot in sorted(entry.placement, key=lambda spot: order[spot.task]):
        host = cluster.hosts[spot.node]
        if company.clash(host, spot.task):
            return False
        if not held and (host.suits.filter(spot.task) or company.loneliness(host, spot.task)):
            return False
        company.shift(host, spot.task, +1)
    return True


def needs_company(entry: JobInfo) -> bool:
    return any(spot.task.constraints and spot.task.constraints.affinity for spot in entry.placement)


def can_start(state: State, claimant: JobInfo) -> bool:
    return not claimant.standby and _has_room(state, claimant, held=True)


def start(state: State, entry: JobInfo) -> None:
    entry.attempts += 1
    entry.started_at = state.now
    entry.passed_since = entry.announced = None
    state.move(entry, Phase.RUNNING)
    stopping.watch_time_limit(state, entry)
    if entry.job.max_devices and (larger := elastic.largest_spot(state, entry)):
        elastic.seat(state, entry, larger)
    placement = elastic.whole_placement(entry)
    state.decisions.append(Start(entry.job.id, state.admitted(entry), entry.attempts, placement))


def move_to_free_gpus(state: State, planner: Planner, claimant: JobInfo) -> None:
    """A claimant need not wait for its victims if GPUs of the same kind come free elsewhere."""
    if claimant.standby or not state.cluster.might_fit(claimant.demand, claimant.gpus):
        return
    if can_start(state, claimant):
        return
    if claimant.demand.has_pod_affinity:
        return  # Its own claim would count as company.
    offer = Offer(claimant.demand, frozenset(claimant.usage) - {ALL_MODELS}, claimant.usage)
    bid = Bid(claimant, offer, claimant.protected, claimant.guarantor, claimant.rank, overdue=False)
    fit = planner.fit(bid, overtaking.keeps_against(state, bid))
    waits_for_quota = state.quota_trial(claimant, claimant.usage, held=True).obstacle()
    if fit and not waits_for_quota and state.cluster.usage_of(fit.placement) == claimant.usage:
        state.book(claimant, -1)
        claimant.placement = fit.placement
        state.book(claimant, +1)
        state.touch(freed=True)


def _is_intact(state: State, claimant: JobInfo) -> bool:
    state.book(claimant, -1)
    over_cap = claimant.protected and claimant.team.cap_in_the_way(claimant.gpus)
    intact = _has_room(state, claimant, held=False) and not over_cap
    state.book(claimant, +1)
    return intact


def drop_broken(state: State, taken_by_others: Container[str] = ()) -> None:
    """Send back to the queue each claimant whose place an outside change has taken away."""
    for claimant in sorted(state.claims, key=lambda entry: entry.rank, reverse=True):
        if not _is_intact(state, claimant):
            if claimant.evicted_others and any(
                s.node in taken_by_others for s in claimant.placement
            ):
                claimant.losses, claimant.lost_at = claimant.losses + 1, state.now
            claimant.evicted_others = False
            state.move(claimant, Phase.WAITING)
