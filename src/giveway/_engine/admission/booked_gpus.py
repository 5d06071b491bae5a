"""This module fits a waiting job to the calendar: where it could run, where first, and why not."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import compress, islice, pairwise

from msgspec.structs import replace

from giveway._engine.base.calendar import Booking
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.rules.calendar import (
    bookings_closed_to,
    filter_for,
    last_start_to_end,
    last_start_to_leave,
    others_bookings,
    own_bookings,
)
from giveway._engine.rules.clearing import always_leaves_on_notice, is_evictable, stop_due_at
from giveway._engine.rules.grace import full_grace_for, gone_by
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import Booked, Reason
from giveway._policy.recurrence import occurrences

_SOON = 3600
"""A job that would have to leave some GPUs within this time takes others if it can."""
_PERIODS_OF_A_WEEK = 8


def within_calendar(state: State, attempts: list[Attempt]) -> list[Attempt] | Reason:
    """Keep the attempts that the calendar leaves enough devices for, or name what is in the way."""

    def could_run(attempt: Attempt, closed: list[Booking]) -> bool:
        devices = filter_for(state, attempt.job, attempt.protected, closed)
        return state.flavors.could_run(attempt.flavor, devices)

    closed_to = [bookings_closed_to(state, each.job, each.protected) for each in attempts]
    if possible := list(compress(attempts, map(could_run, attempts, closed_to))):
        return possible
    # What keeps the job out for good matters more to its owner than what does so first.
    for_good = [
        [booking for booking in closed if _never_fits_between(state, attempt, booking)]
        for attempt, closed in zip(attempts, closed_to, strict=True)
    ]
    is_for_good = all(for_good) and not any(map(could_run, attempts, for_good))
    # The job could run if it were gone before the first booking that leaves it too little.
    best, closed = attempts[0], (for_good if is_for_good else closed_to)[0]
    first = bisect_left(
        range(len(closed)), True, key=lambda n: not could_run(best, closed[: n + 1])
    )
    return (_why_never if is_for_good else why_closed)(state, best, closed[first])


def _longest_gap(state: State, booking: Booking) -> float:
    """Return the most time between two of an entry's periods, or infinity if no other follows."""

    def work_out() -> float:
        calendar = state.calendar
        periods = occurrences(booking.entry, calendar.made_at + calendar.date_ahead)
        pairs = pairwise(islice(periods, _PERIODS_OF_A_WEEK))
        return max((later[0] - earlier[1] for earlier, later in pairs), default=math.inf)

    return state.calendar.cached(("gap", booking), work_out)


def _never_fits_between(state: State, attempt: Attempt, booking: Booking) -> bool:
    job = attempt.job
    entry = booking.entry
    if not entry.repeat or always_leaves_on_notice(state, job, booking, attempt.protected):
        return False
    gap = _longest_gap(state, booking)
    # A job may start before a lead time, or in a period of its own team's.
    if entry.lead_time is not None and booking.period.starts_at - booking.in_force_from < gap:
        return False
    if any(each.is_for(job.team) for each in state.calendar.bookings):
        return False
    return gone_by(job, 0, state.policy.preemption) + job.spec.time_to_exit > gap


def _why_never(state: State, attempt: Attempt, booking: Booking) -> Booked:
    job = attempt.job
    until = booking.entry.until
    time_to_go = full_grace_for(job, state.policy.preemption) + job.spec.time_to_exit
    return replace(
        why_closed(state, attempt, booking),
        could_save=_could_learn_to_leave(state, attempt, booking),
        repeat=str(booking.entry.repeat),
        longest_run=_longest_gap(state, booking) - time_to_go,
        repeats_until=None if until is None else until - state.calendar.date_ahead,
    )


def preferred_devices(state: State, attempt: Attempt) -> Iterator[DeviceFilter | None]:
    """Yield the devices on which to look for free GPUs before any others, the best first.

    A team takes its own. Other jobs take those that few jobs may use, which leaves the rest to
    jobs that cannot save, unless they would have to give them back soon.
    """
    job = attempt.job
    protected = attempt.protected
    closed = bookings_closed_to(state, job, protected)
    usable = [booking for booking in others_bookings(state, job) if booking not in closed]
    short_lived = [
        booking
        for booking in usable
        if booking.period.starts_at < state.now + _SOON
        and state.now > last_start_to_end(state, job, booking)
    ]
    lasting = [booking for booking in usable if booking not in short_lived]
    has_own_wishes = any(
        each.constraints and each.constraints.preferred_nodes for each in job.request.tasks
    )
    if job.gpus and (own := own_bookings(state, job)):
        yield filter_for(state, job, protected, closed, own)
    if job.gpus and lasting and not has_own_wishes:
        yield filter_for(state, job, protected, closed + short_lived, lasting)
    if short_lived:
        yield filter_for(state, job, protected, closed + short_lived)


def why_closed(state: State, attempt: Attempt, booking: Booking) -> Booked:
    """Name a booking that is in an attempt's way, with what would let the job use its devices."""
    job = attempt.job
    rules = state.policy.preemption
    if booking.period.has_begun(state.now):
        end_by = None
        is_lent = booking.lent_from < math.inf
    else:
        end_by = stop_due_at(job, booking) - full_grace_for(job, rules)
        is_lent = state.now <= last_start_to_leave(state, job, booking)
    could_save = is_lent and _could_learn_to_leave(state, attempt, booking)
    return Booked(booking.period, end_by, could_save)


def _could_learn_to_leave(state: State, attempt: Attempt, booking: Booking) -> bool:
    """Say whether a job lacks only a save on notice, to count as one that leaves when asked."""
    job = attempt.job
    may_leave = job.spec.comes_back and not job.spec.disruption_budgets
    may_leave = may_leave and is_evictable(state, job, booking, attempt.protected)
    return may_leave and not job.loses_no_work
