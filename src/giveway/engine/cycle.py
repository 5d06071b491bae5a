"""One round of scheduling, run after every batch of events."""

import heapq
import itertools
import math

from giveway.engine import claims, elastic, fair_share, overtaking, stopping
from giveway.engine.entry import Entry, Phase, Rank
from giveway.engine.order import Bid
from giveway.engine.planner import Plan, Planner, Refusal
from giveway.engine.queue import Bucket
from giveway.engine.reprieve import reprieve_unneeded
from giveway.engine.state import State
from giveway.engine.timers import earliest
from giveway.engine.views import reason_for
from giveway.model.decisions import Protect, Wait
from giveway.model.reasons import JustShrunk, Reason

# A failed search of more steps than this, or any in a queue of more buckets, is not repeated at
# every event. It rests for a share of the job's wait. Free GPUs are offered to it regardless.
_CHEAP_EFFORT = 48
_REST_SHARE = 0.1
_SHORTEST_REST, _LONGEST_REST = 1.0, 120.0
_STEPS_FOR_EACH_CYCLE = 20_000

_LAST: Rank = (4, 0, 0)

Turn = tuple[Rank, int, float, float, tuple[float, int]]


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self.planner = Planner(state)
        self._may_have_unneeded_victims = False

    def run(self) -> None:
        self.planner.steps = 0
        state = self._state
        state.just_evicted_for.clear()
        if state.freed:
            reprieve_unneeded(state, claimants_have_tried=False)
        while True:
            self._ring_alarms()
            self._protect_within_caps()
            if self._offer_to_waiting_jobs():
                continue
            if self._may_have_unneeded_victims:
                self._may_have_unneeded_victims = False
                if reprieve_unneeded(state, claimants_have_tried=True):
                    continue
            # Starts come last, so that no job starts and is displaced in the same breath.
            if not self._start_claimants() and not elastic.grow_into_idle_gpus(state):
                break
        self._announce_waits()

    def _ring_alarms(self) -> None:
        state = self._state
        for entry in state.alarms.pop_due(state.now):
            stopping.ring(state, entry)
            if entry.phase is Phase.STUCK:
                claims.drop_broken(state)

    def _protect_within_caps(self) -> None:
        state = self._state
        waiting = itertools.chain(*(team.unprotected for team in state.teams.with_unprotected))
        for entry in sorted(waiting, key=lambda entry: (entry.tier, entry.age)):
            if entry.team.cap_in_the_way(entry.gpus) is None:
                state.amend(entry, entry.job, protected=True)
                if entry.phase is Phase.RUNNING:
                    state.decisions.append(Protect(entry.job.id, state.admitted(entry)))

    def _offer_to_waiting_jobs(self) -> bool:
        """Go once through the jobs that are worth a try, in order. False if there were none."""
        state, queue = self._state, self._state.queue
        state.teams.refresh_standings(state.now)
        queue.rouse(state.now, state.version)
        buckets = dict(queue.due)
        if freed := state.freed:
            state.freed = False
            for claimant in _claimants(state):
                claims.move_to_free_gpus(state, self.planner, claimant)
            reprieve_unneeded(state, claimants_have_tried=False)
            self._may_have_unneeded_victims = True
            state.teams.refresh_standings(state.now)
            for demand, alike in queue.by_demand.items():
                if state.cluster.might_fit(demand, demand.gpus):
                    buckets.update(alike)

        serials = itertools.count()
        heap = []
        for bucket in buckets:
            turn, bids = self._turn(bucket)
            heap.append((turn, next(serials), state.version, bids, bucket))
        heapq.heapify(heap)
        while heap:
            turn, _, version, bids, bucket = heapq.heappop(heap)
            if not bucket.entries or not self._is_worth_a_try(bucket):
                continue
            if version != state.version:
                state.teams.refresh_standings(state.now)
                turn, bids = self._turn(bucket)
                if heap and turn > heap[0][0]:
                    heapq.heappush(heap, (turn, next(serials), state.version, bids, bucket))
                    continue
            if self._attempt(bucket, bids):
                heapq.heappush(heap, (turn, next(serials), -1, bids, bucket))
        return freed or bool(buckets)

    def line(self) -> list[Entry]:
        """The waiting jobs, in the order of their turns as things are."""
        state = self._state
        turns = {
            bucket: self._turn(bucket)[0] for bucket in state.queue.buckets() if _in_line(bucket)
        }
        waiting = [
            ((*turn[:-1], entry.age), entry)
            for bucket, turn in turns.items()
            for entry in bucket.entries
        ]
        return [
            *(entry for entry in _claimants(state) if not entry.standby),
            *(entry for _, entry in sorted(waiting, key=lambda pair: pair[0])),
        ]

    def _is_worth_a_try(self, bucket: Bucket) -> bool:
        state = self._state
        return bucket in state.queue.due or state.cluster.might_fit(bucket.demand, bucket.head.gpus)

    def _turn(self, bucket: Bucket) -> tuple[Turn, list[Bid] | Reason]:
        """By rank; a gang's missing part; the overdue; by fair share; users in turn; by age."""
        overtaking.update_overdue(self._state, bucket.line)
        now, head = self._state.now, bucket.head
        bids = self.planner.bids(head)
        if isinstance(bids, Reason):
            return (_LAST, 0, 0.0, 0.0, head.age), bids
        best, team = bids[0], head.team
        borrows = not best.protected and best.guarantor is None
        team_use = fair_share.place_in_queue(team, now) if borrows else 0.0
        user_lead = 0.0
        if len(bucket.line.users) > 1:
            use = team.use_by_user.with_past
            user_lead = use(head.job.user, now) - min(use(user, now) for user in bucket.line.users)
        urgency = 2 if head.job.completes_gang else int(best.overdue)
        return (best.rank, -urgency, team_use, user_lead, head.age), bids

    def _attempt(self, bucket: Bucket, bids: list[Bid] | Reason) -> bool:
        """True if the bucket's head made a claim."""
        state, planner = self._state, self.planner
        steps_before = planner.steps
        found: Plan | Refusal | None
        if isinstance(bids, Reason):
            found = Refusal(bids, bids.until if isinstance(bids, JustShrunk) else None, aside=True)
        elif not (found := planner.on_free_gpus(bids)):
            if bucket not in state.queue.due:
                return False
            if steps_before > _STEPS_FOR_EACH_CYCLE and not bids[0].protected:
                state.queue.put_off(bucket, -1, state.now + _SHORTEST_REST, None)
                return False
            planner.steps += 1
            found = planner.by_displacing(bids)
        if isinstance(found, Plan):
            claims.commit(state, found)
            return True
        effort = max(planner.steps - steps_before, state.queue.bucket_count)
        urgent = not isinstance(bids, Reason) and bids[0].protected
        self._refuse(bucket, found, may_rest=effort > _CHEAP_EFFORT and not urgent)
        return False

    def _refuse(self, bucket: Bucket, refusal: Refusal, *, may_rest: bool) -> None:
        state, head = self._state, bucket.head
        bucket.reason = refusal.reason
        state.unannounced[head] = None
        if bucket.aside != refusal.aside:
            bucket.aside = refusal.aside
            bucket.line.reorder()
            state.touch()
        state.set_keep(head, refusal.keep)
        first = bucket.line.first()
        in_bucket = first and bucket.line.bucket_of(first) is bucket
        overdue_at = overtaking.overdue_at(state, first) if first and in_bucket else None
        if overdue_at is not None and overdue_at <= state.now:
            overdue_at = None
        rest = min(
            max((state.now - head.waiting_since) * _REST_SHARE, _SHORTEST_REST), _LONGEST_REST
        )
        state.queue.put_off(
            bucket,
            state.version if bucket.head is head else -1,
            math.ceil(state.now + rest) if may_rest else None,
            earliest(refusal.look_again, overdue_at),
        )

    def _start_claimants(self) -> bool:
        state = self._state
        started = False
        for claimant in _claimants(state):
            if claims.can_start(state, claimant):
                claims.start(state, claimant)
                overtaking.note_overtaking(state, claimant, self._bids_if_any)
                started = True
        return started

    def _bids_if_any(self, entry: Entry) -> list[Bid]:
        bids = self.planner.bids(entry)
        return [] if isinstance(bids, Reason) else bids

    def _announce_waits(self) -> None:
        state = self._state
        for entry in state.unannounced:
            if entry.phase in (Phase.WAITING, Phase.CLAIMING):
                reason = reason_for(state, entry)
                if reason.kind != entry.announced:
                    entry.announced = reason.kind
                    state.decisions.append(Wait(entry.job.id, reason))
        state.unannounced.clear()


def _claimants(state: State) -> list[Entry]:
    return sorted(state.claims, key=lambda entry: (entry.rank, entry.age))


def _in_line(bucket: Bucket) -> bool:
    """A job that cannot run as things are is ahead of nobody."""
    return not bucket.aside or bucket.head.spare
