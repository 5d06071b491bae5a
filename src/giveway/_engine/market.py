"""Gathering the jobs that a bid may displace, without looking at those that it may not."""

from collections.abc import Reversible

from giveway._engine import fair_share
from giveway._engine.borrowers import borrowers_of
from giveway._engine.costs import Price, price_of
from giveway._engine.entry import JobInfo
from giveway._engine.floors import Floors
from giveway._engine.moves import Moves
from giveway._engine.order import AMONG_EQUALS, Bid, ground
from giveway._engine.state import State
from giveway._engine.teams import Group, TeamBooks
from giveway._engine.trial import Market
from giveway._model.reasons import PreemptionReason

_FAIR_SHARE = PreemptionReason.FAIR_SHARE


def open_market(state: State, bid: Bid, *, with_equals: bool = True) -> Market | None:
    """None if even all of them would not free enough GPUs."""
    claimant, cluster = bid.entry, state.cluster
    undo_overtaking = bid.overdue and claimant.overdue_epoch != state.epoch
    gain = fair_share.weighed(claimant.team, bid.offer.usage)
    with_equals &= claimant.job.may_preempt
    outranked, supply = _outranked(state, bid) if claimant.job.may_preempt else ({}, 0)
    equals: dict[Group, int] = {}
    if with_equals and not bid.protected:
        if undo_overtaking:
            equals = {group: group.gpus for group in _equals(state, bid) if group not in outranked}
        elif not bid.guarantor:
            equals = borrowers_of(state.teams, claimant.tier).to_spare_for(claimant.team, gain)
    if cluster.gpus_soon + supply + sum(equals.values()) < bid.offer.gpus:
        return None
    moves = Moves(state, bid) if with_equals and Moves.are_possible(state, bid) else None
    if not (outranked or equals or cluster.vacating_hosts or moves):
        return None
    own_use = fair_share.present_use(claimant.team, claimant.tier)

    def spare(team: TeamBooks) -> float:
        return fair_share.spare(fair_share.present_use(team, claimant.tier), own_use, gain)

    def price(victim: JobInfo) -> Price | None:
        why = ground(bid, victim, undo_overtaking)
        if why is None or (why in AMONG_EQUALS and not with_equals):
            return None
        if victim in state.just_evicted_for:
            return None
        found = state.judge.price_of(bid, victim, why, state.now, state.policy)
        if why is _FAIR_SHARE:
            load = fair_share.weighed(victim.team, victim.usage)
            return Price(found.cost, why, found.safe_until, load)
        return found

    floors = None
    if state.judge.price_of is price_of:
        movable = moves.most_gpus if moves else -1
        floors = Floors(bid, outranked, equals, movable, state.now, state.policy)
    suspects: list[Reversible[JobInfo]] = [group.entries for group in (*outranked, *equals)]
    return Market(suspects, price, spare, moves, floors)


def _outranked(state: State, bid: Bid) -> tuple[dict[Group, object], int]:
    """Groups that may hold jobs of lower rank, lowest first; and their GPUs."""
    teams, claimant = state.teams, bid.entry
    highest = 0 if bid.protected or bid.guarantor else claimant.tier + 1
    tiers = range(len(state.policy.tiers) - 1, highest - 1, -1)
    groups: dict[Group, object] = {teams.spares: None} if teams.spares.entries else {}
    gpus = teams.spares.gpus
    for tier in tiers:
        borrowers = borrowers_of(teams, tier)
        groups.update(borrowers.groups)
        gpus += borrowers.gpus
    if bid.protected or bid.guarantor:
        own, root = claimant.team, claimant.team.root
        alone = not (bid.protected or root.children)
        others = [] if alone else [t for t in teams.active if bid.protected or t.root is root]
        lower = [tier for tier in tiers if bid.protected or tier > claimant.tier or own.parent]
        guaranteed = [own.guaranteed[tier] for tier in lower]
        guaranteed += [t.guaranteed[tier] for tier in tiers for t in others if t is not own]
        groups.update({group: None for group in guaranteed if group.entries})
        gpus += sum([group.gpus for group in guaranteed])
    return groups, gpus


def _equals(state: State, bid: Bid) -> list[Group]:
    by_team = (team.guaranteed if bid.guarantor else team.borrowing for team in state.teams.active)
    return [group for groups in by_team if (group := groups[bid.entry.tier]).entries]
