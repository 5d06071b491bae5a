"""This module finds the spans of time in which the calendar leaves a job too few devices."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.rules.clearing import is_evictable
from giveway._engine.state import State
from giveway._model.reasons import Reason
from giveway._policy.recurrence import occurrences

_PERIODS_LOOKED_AT = 100

Span = tuple[float, float]


def leaves_room(state: State, job: JobInfo, closed: Sequence[Booking]) -> bool:
    """Say whether a job would fit without these bookings' devices, if all others were free."""
    flavors = state.flavors.of(job)
    if isinstance(flavors, Reason) or not closed:
        return True
    devices = state.calendar.cached(
        ("without", *closed), lambda: DeviceFilter(state.cluster, closed)
    )
    return any(state.flavors.could_run(flavor, devices) for flavor in flavors)


def closed_spans(state: State, job: JobInfo) -> list[Span]:
    """Return the spans in order. Each period is taken to have the devices that the next has.

    Maintenance with no end is left out. It may be undone at any moment, and no start would beat it.
    """
    others = _bookings_against(state, job)
    if not others:
        return []
    key = "spans", job.spec.request, job.limits, *others
    return state.calendar.cached(key, lambda: list(_find_spans(state, job, others)))


def last_closed_by(state: State, job: JobInfo, before: float) -> Booking | None:
    """Return the booking that brings about the last of the spans to begin before a moment."""
    begins = max((at for at, _ in closed_spans(state, job) if at < before), default=None)
    if begins is None:
        return None
    periods = (
        period
        for booking in _bookings_against(state, job)
        for period in itertools.takewhile(lambda each: each[0] <= begins, _periods(state, booking))
        if begins < period[1]
    )
    latest = max(periods, key=lambda each: each[0], default=None)
    return latest[2] if latest else None


def _bookings_against(state: State, job: JobInfo) -> list[Booking]:
    return [
        booking
        for booking in state.calendar.bookings
        if booking.ends_at < math.inf and not booking.is_for(job.team)
        if job.phase is not Phase.RUNNING or is_evictable(state, job, booking, job.protected)
    ]


def _find_spans(state: State, job: JobInfo, bookings: list[Booking]) -> Iterator[Span]:
    if leaves_room(state, job, bookings):
        return
    every = heapq.merge(*(_periods(state, each) for each in bookings), key=lambda each: each[0])
    periods = list(itertools.islice(every, _PERIODS_LOOKED_AT))
    moments = sorted({moment for start, end, _ in periods for moment in (start, end)})
    for begins, ends in itertools.pairwise(moments):
        if not leaves_room(
            state, job, [each for start, end, each in periods if start <= begins < end]
        ):
            yield begins, ends


def _periods(state: State, booking: Booking) -> Iterator[tuple[float, float, Booking]]:
    ahead = state.calendar.date_ahead
    for start, end in occurrences(booking.entry, state.calendar.made_at + ahead):
        yield start - ahead, end - ahead, booking
