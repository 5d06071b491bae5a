"""This module goes once through the waiting jobs that are worth a try, in the queue's order.

Each gets free GPUs, or else victims, or else a reason to wait.
"""

import heapq
import itertools

from msgspec import Struct

from giveway._engine.admission.backoff import CycleBudget, start_backoff
from giveway._engine.admission.planner import Plan, Planner, Refusal
from giveway._engine.admission.queue_order import QueueOrder, lower_bound_on_order, order_of
from giveway._engine.base.timers import earliest
from giveway._engine.lifecycle.nominations import nominate
from giveway._engine.loop_guard import LoopGuard
from giveway._engine.queue import NEVER_TRIED, JobClass, TeamQueue
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import JustShrunk, Reason
from giveway._model.resources import Request


class _Entry(Struct, frozen=True, order=True):
    """An _Entry is a class of jobs in the heap of a pass, or a team queue not yet opened."""

    order: QueueOrder
    serial: int
    """This breaks ties, so that the fields below are never compared."""
    item: JobClass | TeamQueue
    attempts: list[Attempt] | Reason
    version: int
    """State's version when `order` and `attempts` were worked out."""


class SchedulingPass:
    """A SchedulingPass tries the active classes, and offers free GPUs to those that are not.

    Those others go into the heap as whole team queues. A team queue is opened only if some GPUs are
    still free when its turn comes, so a long queue costs little when few GPUs come free.
    """

    def __init__(
        self, state: State, planner: Planner, budget: CycleBudget, guard: LoopGuard
    ) -> None:
        self._state = state
        self._planner = planner
        self._budget = budget
        self._guard = guard
        self._heap: list[_Entry] = []
        self._serials = itertools.count()
        self._might_fit: set[Request] = set()
        """The waiting requests that might fit on free GPUs."""
        self._might_fit_version = NEVER_TRIED

    def run(self, active: list[JobClass], *, gpus_came_free: bool) -> None:
        state = self._state
        if gpus_came_free and self._requests_that_might_fit():
            for team_queue in state.queue.team_queues.values():
                order = lower_bound_on_order(state, team_queue)
                self._push(order, team_queue, [], NEVER_TRIED)
        for job_class in active:
            self._push_class(job_class)

        already_in_heap = set(active)
        while self._heap:
            entry = heapq.heappop(self._heap)
            if isinstance(entry.item, TeamQueue):
                self._open(entry.item, already_in_heap)
            elif self._is_worth_a_try(entry.item):
                self._take_turn(entry.item, entry)

    # The order.

    def _push(
        self,
        order: QueueOrder,
        item: JobClass | TeamQueue,
        attempts: list[Attempt] | Reason,
        version: int,
    ) -> None:
        heapq.heappush(self._heap, _Entry(order, next(self._serials), item, attempts, version))

    def _push_class(self, job_class: JobClass) -> None:
        order, attempts = order_of(self._state, job_class)
        self._push(order, job_class, attempts, self._state.version)

    def _open(self, team_queue: TeamQueue, already_in_heap: set[JobClass]) -> None:
        might_fit = self._requests_that_might_fit()
        if not might_fit:
            return
        for job_class in team_queue.classes.values():
            if job_class.request in might_fit and job_class not in already_in_heap:
                self._push_class(job_class)

    def _requests_that_might_fit(self) -> set[Request]:
        state = self._state
        if self._might_fit_version != state.version:
            state.quotas.refresh_quota_classes(state.now)
            free = state.cluster.free
            self._might_fit_version = state.version
            self._might_fit = {
                request
                for request in state.queue.by_request
                if free.might_fit(request, request.gpus)
            }
        return self._might_fit

    def _is_worth_a_try(self, job_class: JobClass) -> bool:
        state = self._state
        if not job_class.jobs:
            return False
        if job_class in state.queue.active:
            return True
        return state.cluster.free.might_fit(job_class.request, job_class.head.gpus)

    def _take_turn(self, job_class: JobClass, entry: _Entry) -> None:
        state = self._state
        order = entry.order
        attempts = entry.attempts
        if entry.version != state.version:
            # What has been decided since may have sent it further back.
            state.quotas.refresh_quota_classes(state.now)
            order, attempts = order_of(state, job_class)
            if self._heap and order > self._heap[0].order:
                self._push(order, job_class, attempts, state.version)
                return
        if self._try_head(job_class, attempts):
            # The class has a new head, whose order is worked out when it comes up.
            self._push(order, job_class, attempts, NEVER_TRIED)

    # One try.

    def _try_head(self, job_class: JobClass, attempts: list[Attempt] | Reason) -> bool:
        """Try to nominate the first job of a class, and say whether it was."""
        # 1. A job that cannot run as things are is set aside.
        if isinstance(attempts, Reason):
            try_again_at = attempts.until if isinstance(attempts, JustShrunk) else None
            backoff_until = start_backoff(self._state, job_class, steps=0, borrows=True)
            self._refuse(
                job_class, Refusal(attempts, try_again_at, inadmissible=True), backoff_until
            )
            return False

        # 2. Free GPUs are the first choice, and preemption the second.
        plan = self._planner.plan_on_free_gpus(attempts)
        if plan is None and job_class in self._state.queue.active:
            plan = self._plan_preemption(job_class, attempts)
        if plan is None:
            return False

        # 3. Give notice to any victims, and reserve the job's place.
        self._guard.count()
        nominate(self._state, plan)
        return True

    def _plan_preemption(self, job_class: JobClass, attempts: list[Attempt]) -> Plan | None:
        """Search for victims. If that gives no plan, put the class back in the queue."""
        best = attempts[0]
        if self._budget.is_spent and not best.protected:
            self._budget.postpone(job_class)
            return None
        steps_before = self._budget.steps
        found = self._planner.plan_preemption(attempts)
        if isinstance(found, Plan):
            return found
        backoff_until = None
        if not best.protected:
            steps = self._budget.steps - steps_before
            borrows = best.guarantor is None
            backoff_until = start_backoff(self._state, job_class, steps, borrows=borrows)
        self._refuse(job_class, found, backoff_until)
        return None

    def _refuse(self, job_class: JobClass, refusal: Refusal, backoff_until: float | None) -> None:
        state = self._state
        head = job_class.head
        job_class.reason = refusal.reason
        state.unannounced[head] = None
        if job_class.inadmissible != refusal.inadmissible:
            job_class.inadmissible = refusal.inadmissible
            job_class.team_queue.forget_order()
            state.note_change()
        if refusal.reservation:
            state.reserve(refusal.reservation)
        else:
            state.release(state.reservation_of(head))

        wake_at = earliest(refusal.try_again_at, self._will_starve_at(job_class))
        tried_at_version = state.version if job_class.head is head else NEVER_TRIED
        state.queue.requeue(job_class, tried_at_version, backoff_until, wake_at)

    def _will_starve_at(self, job_class: JobClass) -> float | None:
        """Return when one of the class's jobs will become the starving job of its team queue."""
        team_queue = job_class.team_queue
        first = team_queue.first_to_starve()
        if first is None or team_queue.class_of(first) is not job_class:
            return None
        moment = self._state.starving_at(first)
        return moment if moment is not None and moment > self._state.now else None
