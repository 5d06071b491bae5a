"""Gathering the jobs that a bid may displace, without looking at those that it may not."""

from collections.abc import Reversible

from giveway._engine import fair_share
from giveway._engine.costs import Price
from giveway._engine.entry import Entry
from giveway._engine.moves import Moves
from giveway._engine.order import AMONG_EQUALS, Bid, ground
from giveway._engine.state import State
from giveway._engine.teams import Group, TeamBooks
from giveway._engine.trial import Market
from giveway._model.reasons import Ground

_FAIR_SHARE = Ground.FAIR_SHARE


class Markets:
    def __init__(self, state: State) -> None:
        self._state = state

    def open(self, bid: Bid, *, with_equals: bool = True) -> Market | None:
        """None if even all of them would not free enough GPUs."""
        state, claimant = self._state, bid.entry
        undo_overtaking = bid.overdue and claimant.overdue_epoch != state.epoch
        gain = fair_share.weighed(claimant.team, bid.offer.usage)

        own_use = self._use(claimant.team, claimant.tier)

        def spare(team: TeamBooks) -> float:
            return fair_share.spare(self._use(team, claimant.tier), own_use, gain)

        def price(victim: Entry) -> Price | None:
            why = ground(bid, victim, undo_overtaking)
            if why is None or (why in AMONG_EQUALS and not with_equals):
                return None
            if victim in state.just_evicted_for:
                return None
            found = state.judge.price_of(bid, victim, why, state.now, state.policy)
            if why is _FAIR_SHARE:
                return Price(
                    found.cost, why, found.safe_until, fair_share.weighed(victim.team, victim.usage)
                )
            return found

        with_equals &= claimant.job.displaces
        groups = self._outranked(bid) if claimant.job.displaces else {}
        supply = state.cluster.gpus_soon + sum(group.gpus for group in groups)
        for team in state.teams.active if with_equals and not bid.protected else ():
            equals = (team.guaranteed if bid.guarantor else team.borrowing)[claimant.tier]
            if equals.entries and equals not in groups:
                most = equals.gpus
                if not undo_overtaking:
                    rivals = not bid.guarantor and team is not claimant.team
                    use = spare(team) if rivals else 0
                    most = min(most, fair_share.in_gpus(team, use)) if use > 0 else 0
                if most > 0 or undo_overtaking:
                    groups[equals] = None
                    supply += most
        if supply < bid.offer.gpus:
            return None
        moves = Moves(state, bid)
        may_move = with_equals and moves.are_possible
        if not groups and not state.cluster.vacating_hosts and not may_move:
            return None
        suspects: list[Reversible[Entry]] = [group.entries for group in groups]
        return Market(suspects, price, spare, moves if may_move else None)

    def _outranked(self, bid: Bid) -> dict[Group, None]:
        """Groups that may hold jobs of lower rank, lowest first."""
        state, claimant = self._state, bid.entry
        teams, lowest = state.teams.active, len(state.policy.tiers) - 1
        highest = 0 if bid.protected or bid.guarantor else claimant.tier + 1
        tiers = range(lowest, highest - 1, -1)
        groups = [state.teams.spares, *(team.borrowing[tier] for tier in tiers for team in teams)]
        if bid.protected or bid.guarantor:
            root = claimant.team.root
            kin = [team for team in teams if team.root is root and team is not claimant.team]
            others = [team for team in teams if team is not claimant.team] if bid.protected else kin
            own = [t for t in tiers if bid.protected or t > claimant.tier or claimant.team.parent]
            groups += [claimant.team.guaranteed[tier] for tier in own]
            groups += [team.guaranteed[tier] for tier in tiers for team in others]
        return {group: None for group in groups if group.entries}

    def _use(self, team: TeamBooks, tier: int) -> tuple[float, float]:
        changes, use = team.present_uses.get(tier, (-1, (0.0, 0.0)))
        if changes != team.root.changes:
            use = fair_share.present_use(team, tier)
            team.present_uses[tier] = (team.root.changes, use)
        return use
