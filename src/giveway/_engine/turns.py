"""Whose turn it is among waiting jobs. A whole line is passed over where none of it could be."""

import math

from giveway._engine import fair_share, overtaking
from giveway._engine.entry import Rank
from giveway._engine.order import Bid
from giveway._engine.planner import Planner
from giveway._engine.queue import Bucket, Line
from giveway._engine.state import State
from giveway._model.reasons import Reason

_BORROWING = 2
_LAST: Rank = (4, 0, 0)
_OVERDUE, _COMPLETES_GANG = -1, -2

Turn = tuple[Rank, int, float, float, tuple[float, int]]


class Turns:
    def __init__(self, state: State, planner: Planner) -> None:
        self._state, self._planner = state, planner

    def of(self, bucket: Bucket) -> tuple[Turn, list[Bid] | Reason]:
        """By rank; a gang's missing part; the overdue; by fair share; users in turn; by age."""
        overtaking.update_overdue(self._state, bucket.line)
        now, head = self._state.now, bucket.head
        bids = self._planner.bids(head)
        if isinstance(bids, Reason):
            return (_LAST, 0, 0.0, 0.0, head.age), bids
        best, team = bids[0], head.team
        borrows = not best.protected and best.guarantor is None
        team_use = fair_share.place_in_queue(team, now) if borrows else 0.0
        user_lead = 0.0
        if len(bucket.line.users) > 1:
            use = team.use_by_user.with_past
            user_lead = use(head.job.user, now) - min(use(user, now) for user in bucket.line.users)
        urgency = _COMPLETES_GANG if head.job.completes_gang else _OVERDUE * best.overdue
        return (best.rank, urgency, team_use, user_lead, head.age), bids

    def before_all_of(self, line: Line) -> Turn:
        state = self._state
        overtaking.update_overdue(state, line)
        rank, age, completes_gang = self._best(line)
        urgency = _COMPLETES_GANG if completes_gang else _OVERDUE * bool(line.overdue)
        team_use = fair_share.place_in_queue(line.team, state.now) if rank[0] == _BORROWING else 0.0
        return rank, urgency, team_use, 0.0, (-math.inf, 0) if urgency else age

    def best_rank(self, line: Line) -> Rank:
        return self._best(line)[0]

    def _best(self, line: Line) -> tuple[Rank, tuple[float, int], bool]:
        state = self._state
        basis = (
            line.team.root.changes,
            state.offers.changes,
            state.spending.exhausted,
            line.overdue,
        )
        if line.best is None or line.best[0] != basis:
            heads = [bucket.head for bucket in line.buckets.values()]
            # Time alone lets a spare bid, so it counts as if it could.
            every = ((self._planner.bids(head), head) for head in heads if not head.spare)
            ranked = [(bids[0].rank, h.age) for bids, h in every if not isinstance(bids, Reason)]
            ranked += [(head.rank, head.age) for head in heads if head.spare]
            completes_gang = any(head.job.completes_gang for head in heads)
            line.best = (basis, *min(ranked, default=(_LAST, (-math.inf, 0))), completes_gang)
        return line.best[1:]
