"""This module goes once through the waiting jobs that are worth a try, in the queue's order.

Each gets free GPUs, or else victims, or else a reason to wait.
"""

import heapq
import itertools
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from giveway._engine.admission.attempts import attempts_for, with_its_limits
from giveway._engine.admission.explanations import is_newly_kept_from_free_gpus
from giveway._engine.admission.planner import Planner
from giveway._engine.admission.queue_order import QueueOrder, bound_on_order, head_of, order_of
from giveway._engine.admission.wake_ups import Offer, limits_differ
from giveway._engine.base.changes import Refusal
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.rank import INADMISSIBLE_RANK
from giveway._engine.base.timers import earliest
from giveway._engine.lifecycle.gates import fill_queue
from giveway._engine.lifecycle.nominations import nominate
from giveway._engine.loop_guard import LoopGuard
from giveway._engine.preemption.candidates import gpus_within_reach
from giveway._engine.preemption.search import Plan
from giveway._engine.queue import Group, JobClass
from giveway._engine.rules.calendar import next_closing
from giveway._engine.rules.order import Attempt, cannot_undo_overtaking
from giveway._engine.state import State
from giveway._model.reasons import JustShrunk, Reason

_Turn = tuple[JobInfo, list[Attempt] | Reason]
"""A class's head, with its attempts or the reason that it has none."""

_FIRST: QueueOrder = ()


class _Line(Struct):
    """A _Line is the classes that an offer is for. They are put in order only if it is reached."""

    offer: Offer
    heap: list[tuple[float, int, JobClass]] | None = None
    """The classes, by their teams' use."""


class SchedulingPass:
    """A SchedulingPass tries the active classes, and those to which an offer still stands.

    Each enters the heap under a lower bound on its place, which is worked out in full only when it
    comes to the top. So a long queue costs little when the first in line takes all there is.
    """

    def __init__(self, state: State, planner: Planner, guard: LoopGuard) -> None:
        self._state = state
        self._planner = planner
        self._guard = guard
        self._heap: list[tuple[QueueOrder, int, JobClass | _Line]] = []
        self._serials = itertools.count()
        self._turns: dict[JobClass, tuple[QueueOrder, _Turn]] = {}
        """What has been worked out since the last nomination."""

    def run(self, offers: Iterable[Offer | JobClass]) -> None:
        for job_class in self._state.queue.active:
            self._push(_FIRST, job_class)
        for offer in offers:
            if isinstance(offer, JobClass):
                self._push(_FIRST, offer)
            else:
                self._push((offer.group.rank,), _Line(offer))
        while self._heap:
            order, _, item = heapq.heappop(self._heap)
            if isinstance(item, _Line):
                self._advance(item)
            elif item.by_user and (turn := self._turn_of(item, order)) and self._try(item, *turn):
                self._push(order, item)
        self._turns.clear()
        self._planner.without_room.clear()

    def _push(self, order: QueueOrder, item: JobClass | _Line) -> None:
        heapq.heappush(self._heap, (order, next(self._serials), item))

    def _advance(self, line: _Line) -> None:
        """Give the next class in a line its turn, unless those ahead have taken the GPUs."""
        state = self._state
        group, classes = line.offer.group, line.offer.classes
        if line.offer.of_free_gpus:
            if not state.cluster.free.might_fit(group.request, group.request.gpus):
                return
        elif not self._may_find_room(group):
            return
        if line.heap is None:
            # At a line's first turn, it only learns where its first class stands.
            uses = state.quotas.fair_share.uses_with_past(state.now)
            uses_of_teams = map(uses.__getitem__, classes.values())
            line.heap = list(zip(uses_of_teams, self._serials, classes, strict=False))
            heapq.heapify(line.heap)
        else:
            use, _, job_class = heapq.heappop(line.heap)
            if job_class not in state.queue.active:
                self._push(bound_on_order(state, group, use, job_class.head), job_class)
        if line.heap:
            self._push(bound_on_order(state, group, line.heap[0][0]), line)

    def _may_find_room(self, group: Group) -> bool:
        """Say whether the free GPUs, with those of lower ranks, could be enough for a group."""
        tier = group.rank.tier
        is_within_reach = group.request.gpus <= gpus_within_reach(self._state, tier)
        return is_within_reach and (tier, group.request) not in self._planner.without_room

    def _turn_of(self, job_class: JobClass, place: QueueOrder) -> _Turn | None:
        """Return None, and put the class back, if another may be ahead of it."""
        if job_class in self._turns:
            # Two offers may each have entered the class, and only one entry has its true place.
            is_its_turn = self._turns[job_class][0] == place
            return self._turns.pop(job_class)[1] if is_its_turn else None
        head = head_of(self._state, job_class)
        attempts = attempts_for(self._state, head)
        if self._heap:
            order = order_of(self._state, head, attempts)
            if order > self._heap[0][0]:
                self._turns[job_class] = order, (head, attempts)
                heapq.heappush(self._heap, (order, next(self._serials), job_class))
                return None
        return head, attempts

    def _try(self, job_class: JobClass, head: JobInfo, attempts: list[Attempt] | Reason) -> bool:
        """Try to nominate the head of a class, and say whether it was."""
        state = self._state
        if job_class.refusal.short_of_gpus and self._may_find_room(job_class.group):
            state.queue.activate(job_class)
        if job_class.refusal.limits_reached and job_class not in state.queue.active:
            if limits_differ(state, job_class):
                state.queue.activate(job_class)
            elif job_class.refusal.at_user_limit:
                return False
        is_active = job_class in state.queue.active

        # 1. Free GPUs are the first choice, and victims the second.
        found: Plan | Refusal | None
        if isinstance(attempts, Reason):
            try_again_at = attempts.until if isinstance(attempts, JustShrunk) else None
            found = Refusal(attempts, try_again_at, inadmissible=True)
            attempts = []
        else:
            found = self._planner.plan_on_free_gpus(attempts)
            if (
                found is None
                and not is_active
                and (state.calendar.bookings or state.queue.urgent_teams)
            ):
                is_active = is_newly_kept_from_free_gpus(
                    state, job_class.refusal.reason, attempts[0]
                )
                if is_active:
                    state.queue.activate(job_class)
            if found is None and is_active:
                found = self._planner.plan_preemption(attempts)

        # 2. Without either, it sleeps until something changes.
        if not isinstance(found, Plan):
            if found and is_active:
                self._refuse(job_class, head, attempts, found)
            return False

        # 3. Give notice to any victims, and reserve the job's place.
        self._guard.count()
        if found.victims:
            job_class.failures = 0
        nominate(state, found)
        if head.spec.sweep_id and (sweep := state.gated.sweep_of(head)):
            fill_queue(state, sweep)
        state.quotas.refresh_quota_classes(state.now)
        self._turns.clear()
        return True

    def _refuse(
        self, job_class: JobClass, head: JobInfo, attempts: list[Attempt], refusal: Refusal
    ) -> None:
        state = self._state
        if head.limits and attempts:
            refusal = with_its_limits(state, attempts, refusal)
        if state.calendar.bookings and attempts:
            closes_at = next_closing(state, attempts[0])
            refusal = replace(refusal, try_again_at=earliest(refusal.try_again_at, closes_at))
        if refusal.reservation:
            state.reserve(refusal.reservation)
        else:
            state.release(state.reservation_of(head))
        is_unmarked = attempts and head.overtaken_since is None and not refusal.at_user_limit
        if is_unmarked and cannot_undo_overtaking(head, state.policy):
            state.queue.mark_overtaken(head, state.now)
        state.unannounced[head] = None
        job_class.head = head
        if job_class.rank.is_borrowing:
            job_class.borrowed_until = state.now
        job_class.rank = attempts[0].rank if attempts else INADMISSIBLE_RANK
        job_class.models = frozenset().union(*(attempt.flavor.models for attempt in attempts))
        never_pauses = head.is_replica or any(attempt.protected for attempt in attempts)
        state.queue.refuse(job_class, refusal, state.now, backs_off=not never_pauses)
