"""This module enters a driver's events in the engine's state. It schedules nothing."""

from collections.abc import Callable, Iterable
from typing import assert_never

from msgspec.structs import replace

from giveway._engine.base.calendar import Booking
from giveway._engine.base.gated_jobs import End
from giveway._engine.base.job_info import ALLOCATED, PENDING, PLANNED, JobInfo, Phase
from giveway._engine.lifecycle import (
    bookings,
    deadlines,
    elastic,
    gates,
    idle,
    nominations,
    persistence,
    stopping,
)
from giveway._engine.lifecycle.cancel_eviction import cancel_eviction
from giveway._engine.lifecycle.restarts import reserve_for_restart, take_restart_reservation
from giveway._engine.rules.calendar import bookings_closed_to, own_bookings
from giveway._engine.state import State
from giveway._model import events
from giveway._model.reasons import Cancelled, Cleared, Resized
from giveway._model.resources import ALL_MODELS, Placement
from giveway._policy.fitting import with_full_model_names
from giveway._policy.schema import CalendarEntry, Policy


class EventHandler:
    """The EventHandler applies a batch of events, and then repairs what they have made untrue."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._stated_policy = state.policy
        """The policy as it was given, whose short names of GPU models depend on the fleet."""
        self._models: list[str] = []
        """The fleet's GPU models, as of the last time that those names were spelled out."""

        # What the batch in hand has done. The checks that this calls for are made once, at its end.
        self._fleet_changed = False
        self._reservations_in_doubt = False
        self._nodes_taken_by_others: set[str] = set()
        self._measured: dict[JobInfo, None] = {}

    def apply(self, batch: Iterable[events.Event]) -> list[JobInfo]:
        """Apply the events, and return the jobs whose use of their GPUs they have measured."""
        state = self._state
        for event in batch:
            state.recent_events.append(event)
            self._apply(event)
        if self._fleet_changed:
            self._adapt_to_fleet()
        bookings.update_bookings(state)
        if self._fleet_changed or self._reservations_in_doubt:
            nominations.release_broken_reservations(state, self._nodes_taken_by_others)

        measured = list(self._measured)
        self._fleet_changed = False
        self._reservations_in_doubt = False
        self._nodes_taken_by_others.clear()
        self._measured.clear()
        return measured

    def set_policy(self, stated_policy: Policy) -> None:
        state = self._state
        self._stated_policy = stated_policy
        policy = with_full_model_names(stated_policy, self._models)
        if policy != state.policy:
            if not policy.mig.automatic:
                state.mig.reasons = {}  # No review may follow that would put them right.
            self._replace_policy(policy)

    def set_drains(self, drains: dict[str, CalendarEntry]) -> None:
        state = self._state
        state.calendar.drains = drains
        state.calendar.invalidate()
        if drains and not state.queue.has_calendar:
            self._replace_policy(state.policy)

    def _replace_policy(self, policy: Policy) -> None:
        state = self._state
        learned = persistence.persistent_state(state, state.now)
        state.replace_policy(policy)
        persistence.restore(state, learned)
        self._reservations_in_doubt = True
        if state.calendar.bookings:
            # Even the same bookings clear other jobs, under other graces or another tree of teams.
            state.calendar.fingerprint = None
        state.calendar.invalidate()
        deadlines.review_all(state)

    def _adapt_to_fleet(self) -> None:
        state = self._state
        capacity = state.cluster.capacity
        models = [model for model, gpus in capacity.items() if gpus and model != ALL_MODELS]
        if models != self._models:
            self._models = models
            self.set_policy(self._stated_policy)
        for job in list(state.planned):
            if job.with_replicas and job.phase is Phase.RUNNING:
                elastic.divide_into_replicas(state, job, job.with_replicas)
        state.queue.activate_all()
        state.calendar.invalidate()

    def _apply(self, event: events.Event) -> None:
        state = self._state
        match event:
            case events.Submitted():
                self._submit(event)
            case events.Adopted():
                self._adopt(event)
            case events.NodeChanged(node):
                state.set_node(node)
                self._fleet_changed = True
            case events.NodeRemoved(name):
                state.remove_node(name)
                self._fleet_changed = True
            case events.DisruptionBudgetChanged(name, allowed):
                self._set_disruption_budget(name, allowed)
            case events.ClockSet(ahead):
                state.calendar.date_ahead = ahead
                state.calendar.invalidate()
                deadlines.review_all(state)
            case events.DependencyEnded(job_id, succeeded):
                state.gated.ended.append(End(job_id, succeeded))
            case events.DemandChanged(demands):
                state.demands = demands
            case events.Spent(hours):
                state.set_spending(hours, state.now)
            case events.PersistentState():
                persistence.restore(state, event)
            case _:
                # A driver may learn late that a job has gone, so news of unknown jobs is harmless.
                if job := state.jobs.get(event.job_id):
                    self._apply_to_job(job, event)

    def _apply_to_job(self, job: JobInfo, event: events.JobEvent) -> None:
        state = self._state
        match event:
            case events.RunEnded(interrupted=interrupted, exit_code=exit_code):
                if job.phase in ALLOCATED:
                    stopping.end_run(state, job, interrupted, exit_code)
            case events.JobRemoved():
                gates.remove(state, job, succeeded=False)
                self._note_departure()
            case events.StopRequested(reason=reason):
                stopping.request_stop(state, job, reason)
            case events.Saved(at=at, since_notice=since_notice):
                stopping.note_save(state, job, at, since_notice)
            case events.NoticeUnwatched():
                stopping.skip_unused_grace(state, job)
            case events.CheckpointStatsChanged(stats=stats):
                job.progress = job.progress.with_checkpoints(stats)
                state.note_cost_changed(job)
                if state.calendar.bookings:
                    stopping.watch_run(state, job)
            case events.Measured():
                idle.note_measurement(state, job, event)
                self._measured[job] = None
            case events.DeadlineForecast():
                deadlines.note_forecast(state, job, event)
            case _:
                self._apply_command(job, event)

    def _apply_command(self, job: JobInfo, event: events.JobCommand) -> None:
        state = self._state
        match event:
            case events.Snoozed(until=until):
                idle.snooze(state, job, until)
            case events.CancelRequested(by=user):
                if not job.external:
                    stopping.cancel(state, job, Cancelled(user))
            case events.GateChanged(gate=gate):
                # A job that is in the queue already must not lose its place by being released.
                if not (job.phase in PENDING and gate.is_open(state.now)):
                    gates.set_gate(state, job, gate)
                    self._note_departure()
            case events.SweepChanged(sweep=sweep):
                if job.id in state.gated.sweeps:
                    gates.set_sweep(state, job, sweep)
            case events.JobUpdated():
                self._update(job, event)
            case events.DeadlineChanged(deadline=deadline, escalate_to=tier):
                if deadline is None:
                    state.deadlines.forget(job)
                spec = replace(job.spec, deadline=deadline, escalate_to=tier)
                state.update(job, spec, protected=job.protected)
            case _:
                assert_never(event)

    def _set_disruption_budget(self, name: str, allowed: int | None) -> None:
        self._state.set_disruption_budget(name, allowed)
        if self._state.calendar.bookings:
            bookings.note_budget_changed(self._state, name)

    def _note_departure(self) -> None:
        """A job's leaving can break only a reservation that needs other pods beside it."""
        for reservation in self._state.all_reservations():
            constraints = (binding.task.constraints for binding in reservation.placement)
            if any(each and each.affinity for each in constraints):
                self._reservations_in_doubt = True

    def _submit(self, event: events.Submitted) -> None:
        state = self._state
        job = state.register(event.job, event.progress)
        if event.sweep:
            gates.set_sweep(state, job, event.sweep)
            state.move(job, Phase.GATED)
        if event.gate:
            gates.set_gate(state, job, event.gate)
        elif not event.sweep:
            state.join_queue(job)
            take_restart_reservation(state, job)

    def _adopt(self, event: events.Adopted) -> None:
        state = self._state
        old = state.jobs.get(event.job.id)
        had = old.placement if old and old.phase in PLANNED else ()
        job = state.register(event.job, event.progress)
        job.external = event.external
        job.gate = event.gate
        job.started_at = event.started_at
        notice = event.stopping
        closed = bookings_closed_to(state, job, event.protected or event.external)
        unlikely = (
            _device_guesser(had, own_bookings(state, job), closed)
            if state.calendar.bookings
            else None
        )
        placement = state.cluster.with_device_numbers(
            event.placement, unlikely, stopping=notice is not None
        )
        state.assign(job, placement, protected=event.protected, starving=event.starving)
        state.move(job, Phase.RUNNING)
        if job.external and job.gpus and notice is None:
            self._nodes_taken_by_others |= job.nodes
        # A job that is on its way out is not in the plan, so it takes nothing from any other.
        if notice is None or isinstance(notice.reason, Resized):
            self._reservations_in_doubt = True
        else:
            self._note_departure()

        if job.spec.max_devices:
            elastic.divide_into_replicas(state, job, placement[0])
        stopping.watch_run(state, job)
        if any(booking.entry.gpus and booking.touches(placement) for booking in closed):
            state.calendar.invalidate()  # Other devices may serve that booking better.
        if notice:
            stopping.begin_stopping(state, job, notice.reason, notice.deadline)
            if old is None and isinstance(notice.reason, Cleared):
                # Its period may have left the calendar while no server ran.
                state.calendar.fingerprint = None
                state.calendar.invalidate()
            if isinstance(notice.reason, Resized):
                reserve_for_restart(state, job, job.placement)

    def _update(self, job: JobInfo, event: events.JobUpdated) -> None:
        state = self._state
        spec = replace(job.spec, tier=event.tier, time_limit=event.time_limit)
        state.update(job, spec, protected=job.protected)
        if stopping.has_more_time(job):
            cancel_eviction(state, job)
        stopping.watch_run(state, job)
        gates.note_update(state, job)
        self._reservations_in_doubt = True


def _device_guesser(
    had: Placement, own: list[Booking], closed: list[Booking]
) -> Callable[[str, int], int]:
    """Guess that a job is where it was, or else where the calendar would have put it."""
    before = {(binding.node, device) for binding in had for device in binding.devices}

    def unlikeliness(node: str, device: int) -> int:
        if (node, device) in before:
            return -2
        if any(device in booking.devices.get(node, ()) for booking in own):
            return -1
        return any(device in booking.devices.get(node, ()) for booking in closed)

    return unlikeliness
