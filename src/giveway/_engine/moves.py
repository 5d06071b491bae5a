"""Consolidation: moving jobs out of a claimant's way, each to a place that is kept for it."""

from collections.abc import Iterator, Mapping
from itertools import islice

from giveway._engine import overtaking
from giveway._engine.costs import Price, grace_cap_of, saves_in_time
from giveway._engine.entry import JobInfo, Phase
from giveway._engine.host import Grip, NodeInfo, grip_of
from giveway._engine.order import Bid, may_move
from giveway._engine.placement import PlacementRequest, place_on_free
from giveway._engine.room import Resources
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import ALL_MODELS, Binding

_HOSTS_CONSIDERED = 256


class Moves:
    """The moves that are open to one bid."""

    def __init__(self, state: State, bid: Bid) -> None:
        self._state, self._bid = state, bid
        demand = bid.offer.demand
        self._largest = max(part.gpus for part in demand.tasks)
        terms = demand.tasks[0].constraints
        # Where a job as large as its own parts could go, only a choosy claimant could not.
        self.choosy = bool(
            demand.models
            or (demand.topology and demand.topology.required)
            or (terms and terms.nodes.selectors)
        )

    @property
    def most_gpus(self) -> int:
        """Of one job that could be moved."""
        free = self._state.cluster.gpus_free
        return free if self.choosy else min(free, self._largest - 1)

    @staticmethod
    def are_possible(state: State, bid: Bid) -> bool:
        allowed = state.policy.preemption.consolidate and bid.entry.job.may_preempt
        return (
            allowed and min(state.cluster.gpus_free, state.cluster.loose_spots, bid.offer.gpus) > 0
        )

    def hosts(self) -> Iterator[NodeInfo]:
        """Those that moves alone might clear, emptiest first."""
        cluster = self._state.cluster
        hosts = (
            host
            for profile, alike in cluster.profiles_emptiest_first()
            if profile.cards or self.choosy
            for host in alike
            if host.grips[Grip.LOOSE]
        )
        return islice(hosts, _HOSTS_CONSIDERED)

    def price(self, entry: JobInfo) -> Price | None:
        state, job, policy = self._state, entry.job, self._state.policy
        if (
            not (job.checkpointing.on_notice and job.movable and job.comes_back)
            or not (0 < entry.gpus < self._largest or (entry.gpus and self.choosy))
            or len(entry.placement) > 1
            or entry.phase is not Phase.RUNNING
            or entry.immovable
            or entry.spare
            or job.max_devices
            or not may_move(self._bid, entry)
            or not saves_in_time(entry, grace_cap_of(self._bid.entry, policy), policy.preemption)
            or not state.cluster.might_fit(entry.demand, entry.gpus)
        ):
            return None
        terms = entry.placement[0].task.constraints
        if terms and (terms.affinity or terms.anti_affinity or terms.spread):
            return None
        return state.judge.price_of(
            self._bid, entry, PreemptionReason.CONSOLIDATION, state.now, state.policy
        )

    def destination(self, entry: JobInfo, rooms: Mapping[NodeInfo, Resources]) -> Binding | None:
        """On the same model, so that no quota or standing changes."""
        state = self._state
        quota = state.quota_trial(entry, entry.usage)
        quota.release(entry)
        if quota.obstacle():
            return None  # Its team's limit has been lowered, so it could not start again.
        others = [keep for keep in state.keeps.values() if keep.entry is not self._bid.entry]
        less_keeps = overtaking.less(others)
        request = PlacementRequest(
            entry.demand,
            frozenset(entry.usage) - {ALL_MODELS},
            grip_of(entry.job, entry.protected),
            less_keeps,
            {host: less_keeps(host, room) for host, room in rooms.items()},
        )
        fit = place_on_free(state.cluster, state.packing, request)
        if fit and state.cluster.usage_of(fit.placement) == entry.usage:
            return fit.placement[0]
        return None
