"""This module holds the Engine, through which a driver gives events and gets decisions."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from giveway._engine.base.timers import earliest
from giveway._engine.cycle import Cycle
from giveway._engine.event_handler import EventHandler
from giveway._engine.lifecycle import idle, persistence
from giveway._engine.mig_plan import MigNode
from giveway._engine.placement.packing import Packing
from giveway._engine.repartition.demand import Restrict, unrestricted
from giveway._engine.repartition.review import could_be_cut_for, review
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.snapshot import (
    JobOutline,
    Snapshot,
    gated_jobs_for_forecast,
    outline_jobs,
    take_snapshot,
)
from giveway._engine.state import State
from giveway._engine.views import Views
from giveway._model.decisions import Decision
from giveway._model.events import Event, PersistentState
from giveway._model.job import Job
from giveway._model.mig_changes import MigChange
from giveway._model.reasons import Reason
from giveway._policy.admission import unstated_request
from giveway._policy.schema import CalendarEntry, Policy


class Scheduler(Protocol):
    """A Scheduler is all that a replay needs. The Engine is one, and so is each baseline."""

    def handle(self, now: float, batch: Iterable[Event] = ()) -> list[Decision]: ...

    def next_wake(self) -> float | None: ...


class Engine(Views):
    """The Engine schedules one fleet by one policy.

    A driver calls `handle` with whatever has happened, carries out the decisions that come back,
    and calls it again at `next_wake` if nothing happens sooner. Its base class answers questions.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        preemption_policy: PreemptionPolicy | None = None,
        packing: Packing | None = None,
    ) -> None:
        preemption_policy = preemption_policy or PreemptionPolicy()
        super().__init__(State(policy, preemption_policy.cost_curve, packing or Packing()))
        self._event_handler = EventHandler(self._state)
        self._cycle = Cycle(self._state, preemption_policy)

    # Scheduling.

    def handle(self, now: float, batch: Iterable[Event] = ()) -> list[Decision]:
        """Apply events that happened together, and schedule. Time never runs backwards."""
        state = self._state
        state.now = max(state.now, now)
        measured = self._event_handler.apply(batch)
        self._cycle.run()
        # Whether an idle job's GPUs are wanted is known only once the waiting jobs have been tried.
        if measured:
            idle.evaluate(state, measured)
            if state.changes.freed:
                self._cycle.run()
        state.shown_reasons.clear()
        decisions = state.decisions
        state.decisions = []
        return decisions

    def set_policy(self, now: float, policy: Policy) -> list[Decision]:
        self._state.now = max(self._state.now, now)
        self._event_handler.set_policy(policy)
        return self.handle(now)

    def set_drains(self, drains: Mapping[str, CalendarEntry]) -> None:
        """Replace the maintenance that is not in the policy. The next `handle` acts on it."""
        self._event_handler.set_drains(dict(drains))

    def next_wake(self) -> float | None:
        """Return when `handle` must be called again, even if nothing has happened."""
        state = self._state
        changes_at = state.calendar.next_change
        return earliest(
            state.timers.earliest(),
            state.queue.wake_ups.earliest(),
            state.deadlines.timers.earliest(),
            max(changes_at, state.now) if changes_at < math.inf else None,
        )

    # MIG layouts.

    def review_mig(
        self,
        now: float,
        nodes: Sequence[MigNode],
        stored: Mapping[str, MigChange],
        restrict: Restrict = unrestricted,
    ) -> list[MigChange]:
        """Return the records that are to replace those stored, given the cards as they are.

        The driver enters each one's `mig_drain` before the next `handle`. It touches a card only
        once the record that says so is stored, and reports that by `MigChange.after_attempt`.
        """
        self._state.now = max(self._state.now, now)
        return review(self._state, nodes, stored, restrict)

    @property
    def has_news(self) -> bool:
        """Whether a `handle` would tell of new reasons, even with no event."""
        return bool(self._state.unannounced)

    def why_never(self, job: Job) -> Reason | None:
        reason = super().why_never(job)
        if reason and self.policy.mig.automatic and could_be_cut_for(self._state, job, reason):
            return unstated_request(self.policy, job.team, job.user, job.request.tasks)
        return reason

    # Copies of the state.

    def persistent_state(self, now: float) -> PersistentState:
        """Return what a driver should store, and hand back as an event after a restart."""
        return persistence.persistent_state(self._state, now)

    def urgent_state(self) -> object:
        """Return the part of the persistent state whose changes should be stored at once."""
        state = self._state
        flagged = dict(state.deadlines.flagged)
        return dict(state.shrinks), list(state.reclaims), state.spend_limits.exhausted, flagged

    def snapshot(self, now: float, job_ids: Iterable[str]) -> Snapshot:
        """Return all that a forecast needs, as if there were no jobs but these."""
        return take_snapshot(self._state, now, job_ids)

    def gated_jobs(self, job_ids: Iterable[str], most: int) -> list[str]:
        """Return the ids of the gated jobs that a forecast for these jobs should be told of."""
        return gated_jobs_for_forecast(self._state, job_ids, most)

    def outlines(self, now: float, new_job: Job | None = None) -> Iterator[JobOutline]:
        """Outline the jobs that run or could run. The engine may go on while they are read."""
        return outline_jobs(self._state, now, new_job)
