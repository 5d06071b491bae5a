"""Bounding how long small jobs may go past a large one."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, product
from typing import TYPE_CHECKING

from giveway._engine.clearing import search
from giveway._engine.costs import Price, grace_at_limit, limit_reached_at
from giveway._engine.entry import JobInfo, Phase, Rank, job_ids
from giveway._engine.host import NodeInfo
from giveway._engine.order import Bid, ground, is_smaller, yields_within_team
from giveway._engine.placement import LessKeeps
from giveway._engine.room import Resources, adjusted
from giveway._engine.trial import Market
from giveway._model.reasons import PreemptionReason, Reason, Starving, StarvingBlocked
from giveway._model.resources import Placement, Request

if TYPE_CHECKING:
    from collections.abc import Callable

    from giveway._engine.queue import Bucket, Line
    from giveway._engine.state import State
    from giveway._engine.teams import TeamBooks

_COST_OF_AWAITING = 1000
_LONGEST_AWAITED = 365 * 86400
_BLOCKERS_NAMED = 16


@dataclass(frozen=True, eq=False)
class Keep:
    """Room kept for an overdue job. One that its team's limit stops only holds its team back."""

    entry: JobInfo
    rank: Rank
    models: frozenset[str]
    placement: Placement
    ready_by: float | None

    @property
    def terms(self) -> tuple[object, ...]:
        return (self.rank, self.models, frozenset(self.placement), self.ready_by)


def overdue_at(state: State, entry: JobInfo) -> float | None:
    return entry.overdue_at(state.policy.preemption.max_overtake)


def update_overdue(state: State, line: Line) -> None:
    first = line.first()
    moment = overdue_at(state, first) if first else None
    line.overdue = first if moment is not None and moment <= state.now else None


def is_overdue(state: State, entry: JobInfo) -> bool:
    return state.queue.line_of(entry).overdue is entry


class Passing:
    """Starts the clock of each waiting job that one of a round of starting jobs goes past."""

    def __init__(
        self, state: State, bids_of: Callable[[JobInfo], list[Bid]], best_of: Callable[[Line], Rank]
    ) -> None:
        self._state, self._bids_of, self._best_of = state, bids_of, best_of
        self._first_teams: dict[tuple[object, ...], TeamBooks] = {}

    def note(self, started: JobInfo) -> None:
        queue, rank = self._state.queue, started.rank
        larger = [a for a in queue.unpassed.values() if is_smaller(started, next(iter(a)).head)]
        if started.spare or not larger:
            return
        kind = (rank, started.demand, *started.usage)
        if first := self._first_teams.get(kind):
            # Its like has gone past all that it could, but for those of the two teams.
            keys = product(
                dict.fromkeys([first, started.team]), range(len(self._state.policy.tiers))
            )
            own = (
                b for key in keys if key in queue.lines for b in queue.lines[key].buckets.values()
            )
            buckets = [bucket for bucket in own if bucket in queue.unpassed.get(bucket.demand, ())]
        else:
            self._first_teams[kind] = started.team
            lines = {
                line
                for line in queue.lines.values()
                if line.team is started.team or self._best_of(line) <= rank
            }
            buckets = [bucket for alike in larger for bucket in alike if bucket.line in lines]
        for bucket in buckets:
            if not bucket.aside:
                self._note_in(bucket, started)

    def _note_in(self, bucket: Bucket, started: JobInfo) -> None:
        state, head = self._state, bucket.head
        if not (
            is_smaller(started, head) and any(_goes_past(started, b) for b in self._bids_of(head))
        ):
            return
        in_line = started.team is head.team and started.tier == head.tier
        for entry in bucket.entries:
            if entry.passed_since is None and not (in_line and started.age < entry.age):
                entry.passed_since = state.now
                bucket.line.reorder()
        if (first := bucket.line.first()) and first.passed_since == state.now:
            state.queue.make_due(bucket.line.bucket_of(first))
        if all(entry.passed_since is not None for entry in bucket.entries):
            state.queue.mark_passed(bucket)


def _goes_past(started: JobInfo, bid: Bid) -> bool:
    models = bid.offer.models
    competes = not (models and started.gpus) or any(model in models for model in started.usage)
    return competes and (started.rank >= bid.rank or yields_within_team(started, bid.entry))


def _gone_by(state: State, entry: JobInfo, started_at: float) -> float | None:
    reached = limit_reached_at(entry, started_at)
    return None if reached is None else reached + grace_at_limit(entry, state.policy.preemption)


def _gone_in_time(state: State, entry: JobInfo, keep: Keep) -> bool:
    gone = _gone_by(state, entry, state.now)
    return gone is not None and keep.ready_by is not None and gone <= keep.ready_by


def held_back_for(state: State, bid: Bid) -> JobInfo | None:
    if bid.protected:
        return None
    for overdue, keep in state.keeps.items():
        competes = bool(keep.models & bid.offer.models) or keep.models == bid.offer.models
        if (
            yields_within_team(bid.entry, overdue)
            and (competes or (not keep.placement and bid.entry.gpus > 0))
            and not _gone_in_time(state, bid.entry, keep)
        ):
            return overdue
    return None


def keeps_against(state: State, bid: Bid) -> list[Keep]:
    return [keep for keep in state.keeps.values() if _binds(state, keep, bid)]


def _binds(state: State, keep: Keep, bid: Bid) -> bool:
    entry, keeper = bid.entry, keep.entry
    if keeper is entry or not keep.placement or bid.rank < keep.rank:
        return False
    passed_first = (entry.passed_since or 0, entry.age) < (keeper.passed_since or 0, keeper.age)
    if bid.overdue and bid.rank == keep.rank and passed_first:
        return False
    return not _gone_in_time(state, entry, keep)


def less(keeps: list[Keep]) -> LessKeeps:
    def less_keeps(host: NodeInfo, room: Resources) -> Resources:
        for keep, spots in host.keeps.items():
            if keep in keeps:
                for spot in spots:
                    room = adjusted(room, spot, -1)
        return room

    return less_keeps


def plan_keep(state: State, bid: Bid) -> tuple[Keep | None, Reason | None, int]:
    """The room to keep for an overdue job if it can come to fit, a reason, and the steps taken."""
    entry = bid.entry
    prices = {other: _price_of_outwaiting(state, bid, other) for other in state.placed}
    blockers = [other for other, price in prices.items() if price is None]
    within_quota = state.quota_trial(entry, bid.offer.usage).obstacle() is None
    clearance, steps = None, len(prices)
    if _enough_hosts_beside(state, blockers, bid.offer.demand):
        market = Market([state.placed], prices.get, lambda team: 0.0)
        less_keeps = less(keeps_against(state, bid))
        clearance, steps, *_ = search(state, bid, market, less_keeps, state.budgets)
    if clearance is None:
        models = bid.offer.models
        rivals = (each for each in blockers if not (models and models.isdisjoint(each.usage)))
        named = list(islice(rivals, _BLOCKERS_NAMED))
        return None, StarvingBlocked(job_ids(named)) if named else None, steps
    awaited = [other for other, its in clearance.victims.items() if its.ground is None]
    ends = [_gone_by(state, o, o.started_at) for o in awaited if o.phase is Phase.RUNNING]
    known = [end for end in ends if end is not None]
    ready_by = max(known) if known and len(known) == len(awaited) else None
    placement = clearance.placement if within_quota else ()
    keep = Keep(entry, bid.rank, bid.offer.models, placement, ready_by)
    reason = Starving(job_ids(awaited)) if awaited and within_quota else None
    return keep, reason, steps


def _enough_hosts_beside(state: State, staying: list[JobInfo], demand: Request) -> bool:
    """A quick test that every job which could fit beside them passes."""
    left = {name: host.size for name, host in state.cluster.hosts.items()}
    for spot in (spot for entry in staying for spot in entry.placement):
        left[spot.node] -= spot.task.gpus
    least = min(part.gpus for part in demand.tasks)
    roomy = sum(gpus >= least for gpus in left.values())
    return not least or roomy >= (len(demand.tasks) if demand.one_per_node else 1)


def _price_of_outwaiting(state: State, bid: Bid, other: JobInfo) -> Price | None:
    """None for a job that the overdue one can neither displace nor count on outlasting."""
    why = ground(bid, other, may_undo_overtaking=True)
    if why is not None and why is not PreemptionReason.FAIR_SHARE:
        return Price(1, why)
    if other.outside or other.phase is Phase.STUCK or other.job.serving:
        return None
    later_in_team = yields_within_team(other, bid.entry) and not other.protected
    if other.rank < bid.rank and not later_in_team:
        return None
    # Room that time limits will free, and soon, is the best to keep.
    gone = _gone_by(state, other, other.started_at) if other.phase is Phase.RUNNING else None
    left = _LONGEST_AWAITED if gone is None else min(max(gone - state.now, 0), _LONGEST_AWAITED)
    return Price(_COST_OF_AWAITING + int(left), None)
