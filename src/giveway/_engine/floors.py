"""The least that a host could cost a bid, so that a search prices only the hosts that could win.

A floor may count on a job that cannot go, or put its cost too low, but never the reverse.
"""

from collections.abc import Container, Mapping

from giveway._engine.costs import LAST_RESORT_PENALTY, YOUNG_PENALTY, exposure_of
from giveway._engine.entry import JobInfo
from giveway._engine.host import NodeInfo
from giveway._engine.order import Bid
from giveway._engine.teams import Group
from giveway._policy.schema import Policy


class Floors:
    """`equals` has the most GPUs that each group could spare. No job above `movable` moves."""

    def __init__(
        self,
        bid: Bid,
        outranked: Container[Group | None],
        equals: Mapping[Group, int],
        movable: int,
        now: float,
        policy: Policy,
    ) -> None:
        self._outranked, self._equals, self._movable = outranked, equals, movable
        self._now, self._policy = now, policy
        self._protected, self._claimant = bid.protected, bid.entry

    def on(self, host: NodeInfo, parts_left: int) -> dict[JobInfo, int]:
        """The least cost of each job that might go. This is the engine's hottest loop."""
        costs, now = {}, self._now
        for entry in host.tenants:
            if (group := entry.group) is None:
                continue
            outranked = group in self._outranked
            may_move = entry.gpus <= self._movable and entry.job.checkpointing.on_notice
            if not (outranked or may_move or entry.gpus <= self._equals.get(group, -1)):
                continue
            its = entry.exposure or exposure_of(entry, self._policy)
            cost = its.fixed
            if its.rate and (progress := now - its.since - its.lag) > 0:
                cost += int(its.rate * (progress % its.interval)) * its.weight
            if self._protected:
                if entry.guarantor and not may_move and entry.team is not self._claimant.team:
                    cost += LAST_RESORT_PENALTY * entry.gpus
            elif now < its.safe_until and (
                not outranked or self._claimant.waiting_since > entry.started_at
            ):
                cost += YOUNG_PENALTY
            if parts_left > 1:
                cost = cost // min(len(entry.placement), parts_left) or 1
            costs[entry] = cost
        return costs
