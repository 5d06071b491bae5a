"""This module holds the Engine, through which a driver gives events and gets decisions."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from giveway._engine import views
from giveway._engine.admission.queue_order import pending_in_order
from giveway._engine.base.timers import earliest
from giveway._engine.cycle import Cycle
from giveway._engine.event_handler import EventHandler
from giveway._engine.lifecycle import idle, persistence
from giveway._engine.placement.packing import Packing
from giveway._engine.quota.spend_limits import spend_limits_used
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.snapshot import JobOutline, Snapshot, outline_jobs, take_snapshot
from giveway._engine.state import State
from giveway._model.decisions import Decision
from giveway._model.events import Event, Hours, PersistentState
from giveway._model.job import Job
from giveway._model.reasons import DevicesUnavailable, Reason
from giveway._model.resources import Amounts, Node, Request, Slice
from giveway._policy.schema import Policy


class Scheduler(Protocol):
    """A Scheduler is all that a replay needs. The Engine is one, and so is each baseline."""

    def handle(self, now: float, batch: Iterable[Event] = ()) -> list[Decision]: ...

    def next_wake(self) -> float | None: ...


class Engine:
    """The Engine schedules one fleet by one policy.

    A driver calls `handle` with whatever has happened, carries out the decisions that come back,
    and calls it again at `next_wake` if nothing happens sooner. The other methods answer questions.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        preemption_policy: PreemptionPolicy | None = None,
        packing: Packing | None = None,
    ) -> None:
        preemption_policy = preemption_policy or PreemptionPolicy()
        self._state = State(policy, preemption_policy.cost_curve, packing or Packing())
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
        decisions = state.decisions
        state.decisions = []
        return decisions

    def set_policy(self, now: float, policy: Policy) -> list[Decision]:
        self._state.now = max(self._state.now, now)
        self._event_handler.set_policy(policy)
        return self.handle(now)

    def next_wake(self) -> float | None:
        """Return when `handle` must be called again, even if nothing has happened."""
        state = self._state
        return earliest(state.timers.earliest(), state.queue.wake_ups.earliest())

    @property
    def policy(self) -> Policy:
        return self._state.policy

    # Questions about jobs.

    def job(self, job_id: str) -> views.JobView | None:
        job = self._state.jobs.get(job_id)
        return views.view_job(self._state, job) if job else None

    def jobs(self) -> list[views.JobView]:
        """Return the jobs that hold GPUs, or are nominated for some."""
        state = self._state
        placed = (*state.planned, *state.stopping)
        return [views.view_job(state, job) for job in placed if not job.is_internal]

    def borrowed_fraction(self, job_id: str) -> float | None:
        job = self._state.jobs.get(job_id)
        return views.borrowed_fraction(job) if job else None

    def is_marked_idle(self, job_id: str) -> bool:
        job = self._state.jobs.get(job_id)
        return bool(job and job.idle_span and job.idle_span.marked)

    def why_never(self, job: Job) -> Reason | None:
        """Return why a job could not run even on an empty fleet, with every device open."""
        state = self._state
        flavors = state.flavors.of(job.request, state.quotas.team(job.team))
        if isinstance(flavors, Reason) and not isinstance(flavors, DevicesUnavailable):
            return flavors
        return None

    # Questions about the queue.

    def queue_order(self, *, everyone: bool = False) -> list[str]:
        """Return the ids of the waiting jobs in order. With `everyone`, the inadmissible follow."""
        jobs = pending_in_order(self._state)
        if everyone:
            for job_class in self._state.queue.classes():
                if job_class.refusal.inadmissible:
                    jobs += job_class
        return list(dict.fromkeys(job.id for job in jobs if not job.is_internal))

    def waiting(self) -> list[tuple[views.JobView, int]]:
        """Return the job of each class that has waited longest, and how many the class holds."""
        return views.view_waiting(self._state)

    def unmet_requests(self) -> dict[Request, int]:
        """Count the waiting jobs by their request, leaving out those that only the policy holds."""
        return views.unmet_requests(self._state)

    def short_of_nodes(self) -> set[str]:
        """Return the ids of the waiting jobs that more nodes would let start."""
        return views.short_of_nodes(self._state)

    # Questions about the fleet.

    @property
    def capacity(self) -> Amounts:
        return self._state.cluster.capacity

    def nodes(self) -> list[Node]:
        return [node.spec for node in self._state.cluster.nodes.values()]

    def free_gpus(self, model: str, device_slice: Slice) -> int:
        return self._state.cluster.free.gpus_of([model], [device_slice])

    def reserved_nodes(self) -> dict[str, bool]:
        """Return the nodes with room set aside, and whether any of it is firmly reserved."""
        reserved: dict[str, bool] = {}
        for reservation in self._state.all_reservations():
            for binding in reservation.placement:
                reserved[binding.node] = reserved.get(binding.node) or reservation.is_firm
        return reserved

    # Questions about teams.

    def teams(self) -> list[views.TeamView]:
        return views.view_teams(self._state)

    def spend_limits_used(self) -> dict[str, float]:
        return spend_limits_used(self.policy, self._state.spend_limits.hours)

    def spent_since(self, moment: float) -> Hours:
        """Return what teams have spent, as last reported, unless that was before this moment."""
        spend_limits = self._state.spend_limits
        return spend_limits.hours if spend_limits.known_at >= moment else {}

    @property
    def over_budget(self) -> set[str]:
        return self._state.spend_limits.exhausted

    # Copies of the state.

    def persistent_state(self, now: float) -> PersistentState:
        """Return what a driver should store, and hand back as an event after a restart."""
        return persistence.persistent_state(self._state, now)

    def urgent_state(self) -> object:
        """Return the part of the persistent state whose changes should be stored at once."""
        state = self._state
        return dict(state.shrinks), list(state.reclaims), state.spend_limits.exhausted

    def snapshot(self, now: float, job_ids: Iterable[str]) -> Snapshot:
        """Return all that a forecast needs, as if there were no jobs but these."""
        return take_snapshot(self._state, now, job_ids)

    def outlines(self, now: float, new_job: Job | None = None) -> Iterator[JobOutline]:
        """Outline the jobs that run or could run. The engine may go on while they are read."""
        return outline_jobs(self._state, now, new_job)
