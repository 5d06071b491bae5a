"""This module keeps the calendar's bookings up to date, and acts on what that changes for jobs."""

import math

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import RUNNING
from giveway._engine.lifecycle import deadlines, nominations, stopping
from giveway._engine.lifecycle.booked_devices import choose_devices
from giveway._engine.lifecycle.cancel_eviction import cancel_eviction
from giveway._engine.rules.clearing import last_choice_at
from giveway._engine.rules.grace import longest_time_to_clear
from giveway._engine.state import State
from giveway._model.calendar import Period
from giveway._model.reasons import Cleared
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry

_MOST_HELD_UNUSED = 0.1
"""For at most this part of a period, its GPUs stay free for a team that may be about to come."""


def update_bookings(state: State) -> None:
    """Make the bookings again if their time has come, or if GPUs that came free might suit one."""
    calendar = state.calendar
    if calendar.could_be_better and state.changes.freed:
        # Choosing takes some milliseconds for each booking, so a long calendar does it less often.
        calendar.next_change = min(
            calendar.next_change, calendar.made_at + len(calendar.bookings) - 1
        )
    if calendar.next_change <= state.now:
        _make_bookings(state)


def _make_bookings(state: State) -> None:
    """Book each entry's present or next period, and give it devices."""
    calendar = state.calendar
    entries = state.policy.reservations | calendar.drains
    before = {booking.period.name: booking.devices for booking in calendar.bookings}
    bookings = filter(None, (_book(state, name, entry) for name, entry in entries.items()))
    calendar.bookings = sorted(bookings, key=lambda booking: booking.period.starts_at)
    calendar.could_be_better = not choose_devices(state, calendar.bookings, before)
    calendar.cache.clear()
    calendar.made_at = state.now

    moments = [_moments_of(state, booking) for booking in calendar.bookings]
    future = [min(at for at in each if at > state.now) for each in moments]
    calendar.next_change = min(future, default=math.inf)
    fingerprint = tuple(
        (booking.period, until, booking.takes_whole_nodes, *booking.devices.items())
        for booking, until in zip(calendar.bookings, future, strict=True)
    )
    if fingerprint != calendar.fingerprint:
        calendar.fingerprint = fingerprint
        _apply_to_jobs(state)


def note_budget_changed(state: State, name: str) -> None:
    """A disruption budget decides whether its jobs can be stopped for a booking."""
    for job in state.planned:
        if name in dict(job.spec.disruption_budgets):
            stopping.watch_run(state, job)
            counts = (booking for booking in state.calendar.bookings if booking.entry.gpus)
            if any(booking.touches(job.placement) for booking in counts):
                state.calendar.invalidate()


def _book(state: State, name: str, entry: CalendarEntry) -> Booking | None:
    ahead = state.calendar.date_ahead
    times = ((start - ahead, end - ahead) for start, end in occurrences(entry, state.now + ahead))
    # Adding `ahead` and taking it away again may round, so the end is checked once more.
    starts_at, ends_at = next((each for each in times if each[1] > state.now), (None, 0.0))
    if starts_at is None:
        return None
    rules = state.policy.preemption
    in_force_from = -math.inf
    if entry.lead_time is not None:
        least = longest_time_to_clear(rules) + max(1, rules.min_runtime)
        in_force_from = starts_at - max(entry.lead_time, least)
    lent_from = math.inf
    if entry.team and entry.lend and rules.enabled:
        lent_from = starts_at + min(rules.min_runtime, _MOST_HELD_UNUSED * (ends_at - starts_at))
    end = ends_at if ends_at < math.inf else None
    period = Period(name, starts_at, end, entry.team, entry.reason)
    return Booking(entry, period, ends_at, in_force_from, lent_from)


def _moments_of(state: State, booking: Booking) -> tuple[float, ...]:
    """Return when a booking changes."""
    starts_at = booking.period.starts_at
    last_choice = last_choice_at(state, booking)
    return booking.in_force_from, last_choice, starts_at, booking.lent_from, booking.ends_at


def _apply_to_jobs(state: State) -> None:
    nominations.release_broken_reservations(state)
    for job in list(state.stopping):
        if isinstance(job.stop_reason, Cleared):
            cancel_eviction(state, job)
    for job in state.planned:
        if job.phase is RUNNING and not job.is_internal:
            stopping.watch_run(state, job)
    deadlines.review_all(state)
    state.queue.activate_all()
    state.changes.freed = True
    state.changes.trees.update(dict.fromkeys(state.quotas.over_cap))
