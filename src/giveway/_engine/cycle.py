"""One round of scheduling, run after every batch of events."""

import heapq
import itertools

from giveway._engine import claims, elastic, overtaking, stopping
from giveway._engine.entry import JobInfo, Phase
from giveway._engine.order import Bid
from giveway._engine.pacing import Pacing
from giveway._engine.planner import Plan, Planner, Refusal
from giveway._engine.queue import Bucket, Line
from giveway._engine.reprieve import reprieve_unneeded
from giveway._engine.state import State
from giveway._engine.timers import earliest
from giveway._engine.turns import Turn, Turns
from giveway._engine.views import reason_for
from giveway._model.decisions import Protect, Wait
from giveway._model.reasons import JustShrunk, Reason
from giveway._model.resources import Request

_Heap = list[tuple[Turn, int, int, list[Bid] | Reason, Bucket | Line]]

_ATTEMPTS_FOR_ANY_CYCLE = 1000
_ATTEMPTS_FOR_EACH_JOB = 100


class EngineLoop(RuntimeError):
    """A cycle did not come to an end, which means that two rules undo each other."""

    def __init__(self, state: State) -> None:
        events = [f"  {event!r:.300}" for event in state.recent_events]
        moves = [f"  job {job}: {old} -> {new}" for job, old, new in state.recent_moves]
        opening = f"scheduling at {state.now} did not come to an end. This is a bug in Giveway."
        super().__init__(
            "\n".join([opening, "The last events:", *events, "The last changes of phase:", *moves])
        )


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self.planner = Planner(state)
        self._pacing = Pacing(state)
        self._turns = Turns(state, self.planner)
        self._may_have_unneeded_victims = False
        self._attempts = 0

    def run(self) -> None:
        self.planner.steps = 0
        state = self._state
        state.just_evicted_for.clear()
        self._pacing.begin_cycle()
        if state.freed:
            reprieve_unneeded(state, claimants_have_tried=False)
        self._attempts = 0
        for _ in range(self._most_attempts()):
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
        else:
            raise EngineLoop(state)
        self._announce_waits()

    def _most_attempts(self) -> int:
        """Far more rounds, or nominations, than any cycle that comes to an end has needed."""
        return _ATTEMPTS_FOR_ANY_CYCLE + _ATTEMPTS_FOR_EACH_JOB * len(self._state.entries)

    def _ring_alarms(self) -> None:
        state = self._state
        for entry in state.alarms.pop_due(state.now):
            stopping.ring(state, entry)
            if entry.phase is Phase.STUCK:
                claims.drop_broken(state)

    def _protect_within_caps(self) -> None:
        state = self._state
        waiting: list[JobInfo] = []
        for team in state.teams.with_unprotected:
            if team.caps_checked_at != team.root.changes:
                team.caps_checked_at = team.root.changes
                waiting += (e for e in team.unprotected if team.cap_in_the_way(e.gpus) is None)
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
        self._rouse_the_newly_guaranteed()
        due = list(queue.due)
        if freed := state.freed:
            state.freed = False
            for claimant in _claimants(state):
                claims.move_to_free_gpus(state, self.planner, claimant)
            reprieve_unneeded(state, claimants_have_tried=False)
            self._may_have_unneeded_victims = True
            state.teams.refresh_standings(state.now)
        if due or freed:
            self._take_turns(due, self._fitting() if freed and queue.lines else set())
        return freed or bool(due)

    def _rouse_the_newly_guaranteed(self) -> None:
        state = self._state
        for team, tier in itertools.product(state.teams.relieved, range(len(state.policy.tiers))):
            line = state.queue.lines.get((team, tier))
            for bucket in line.buckets.values() if line else ():
                if bucket.rests_long and any(b.guarantor for b in self._bids_if_any(bucket.head)):
                    state.queue.make_due(bucket)
        state.teams.relieved.clear()

    def _take_turns(self, due: list[Bucket], fitting: set[Request]) -> None:
        """A line's other buckets enter only if its turn comes while they might still fit."""
        state, serials, entered = self._state, itertools.count(), set(due)
        lines = state.queue.lines.values() if fitting else ()
        heap: _Heap = [(self._turns.before_all_of(e), next(serials), -1, [], e) for e in lines]
        heapq.heapify(heap)

        def enter(bucket: Bucket) -> None:
            turn, bids = self._turns.of(bucket)
            heapq.heappush(heap, (turn, next(serials), state.version, bids, bucket))

        for bucket in due:
            enter(bucket)
        fitting_at = state.version
        while heap:
            turn, _, version, bids, each = heapq.heappop(heap)
            if isinstance(each, Line):
                if fitting_at != state.version:
                    state.teams.refresh_standings(state.now)
                    fitting, fitting_at = self._fitting(), state.version
                for bucket in each.buckets.values() if fitting else ():
                    if bucket.demand in fitting and bucket not in entered:
                        enter(bucket)
            elif each.entries and self._is_worth_a_try(each):
                if version != state.version:
                    state.teams.refresh_standings(state.now)
                    turn, bids = self._turns.of(each)
                    if heap and turn > heap[0][0]:
                        heapq.heappush(heap, (turn, next(serials), state.version, bids, each))
                        continue
                if self._attempt(each, bids):
                    heapq.heappush(heap, (turn, next(serials), -1, bids, each))

    def _fitting(self) -> set[Request]:
        state = self._state
        return {each for each in state.queue.by_demand if state.cluster.might_fit(each, each.gpus)}

    def line(self) -> list[JobInfo]:
        """The waiting jobs, in the order of their turns as things are."""
        state = self._state
        turns = {
            bucket: self._turns.of(bucket)[0]
            for bucket in state.queue.buckets()
            if _in_line(bucket)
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
            if self._pacing.is_spent(steps_before) and not bids[0].protected:
                self._pacing.postpone(bucket)
                return False
            planner.steps += 1
            found = planner.by_displacing(bids)
        if isinstance(found, Plan):
            self._attempts += 1
            if self._attempts > self._most_attempts():
                raise EngineLoop(state)
            claims.commit(state, found)
            return True
        best, rest_ends = None if isinstance(bids, Reason) else bids[0], None
        if not (best and best.protected):
            borrows = not (best and best.guarantor)
            rest_ends = self._pacing.rest_ends(
                bucket, planner.steps - steps_before, borrows=borrows
            )
        self._refuse(bucket, found, rest_ends)
        return False

    def _refuse(self, bucket: Bucket, refusal: Refusal, rest_ends: float | None) -> None:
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
        state.queue.put_off(
            bucket,
            state.version if bucket.head is head else -1,
            rest_ends,
            earliest(refusal.look_again, overdue_at),
        )

    def _start_claimants(self) -> bool:
        state = self._state
        passing = overtaking.Passing(state, self._bids_if_any, self._turns.best_rank)
        started = False
        for claimant in _claimants(state):
            if claims.can_start(state, claimant):
                claims.start(state, claimant)
                passing.note(claimant)
                started = True
        return started

    def _bids_if_any(self, entry: JobInfo) -> list[Bid]:
        bids = self.planner.bids(entry)
        return [] if isinstance(bids, Reason) else bids

    def _announce_waits(self) -> None:
        state = self._state
        for entry in state.unannounced:
            if entry.phase in (Phase.WAITING, Phase.NOMINATED):
                reason = reason_for(state, entry)
                if reason.kind != entry.announced:
                    entry.announced = reason.kind
                    state.decisions.append(Wait(entry.job.id, reason))
        state.unannounced.clear()


def _claimants(state: State) -> list[JobInfo]:
    return sorted(state.claims, key=lambda entry: (entry.rank, entry.age))


def _in_line(bucket: Bucket) -> bool:
    """A job that cannot run as things are is ahead of nobody."""
    return not bucket.aside or bucket.head.spare
