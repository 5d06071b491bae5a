"""This module says who may start on the devices that the calendar has set aside.

    a job of another team may start on them    if it
    before the period                          will have ended by then, or saves on notice
    during it, once they are lent              saves on notice within the usual grace

During the period, a job of the team that fits within them preempts other teams' jobs at once, and
no other team may preempt it. That cannot loop, since neither right depends on rank.
"""

import math
from collections.abc import Sequence

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import JobInfo
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.rules.clearing import (
    always_leaves_on_notice,
    is_evictable,
    may_borrow,
    notice_due_at,
    stop_due_at,
)
from giveway._engine.rules.grace import gone_by, grace_cap_of
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.resources import Placement


def last_start_to_end(state: State, job: JobInfo, booking: Booking) -> float:
    """Return the latest that a job may start, and be gone in time by its own time limit."""
    return stop_due_at(job, booking) - gone_by(job, 0, state.policy.preemption)


def last_start_to_leave(state: State, job: JobInfo, booking: Booking) -> float:
    """Return the latest that it is worth starting a job that will get notice for a booking."""
    return notice_due_at(state, job, booking) - max(1, state.policy.preemption.min_runtime)


def _last_start(state: State, job: JobInfo, booking: Booking, protected: bool) -> float:
    saves = always_leaves_on_notice(state, job, booking, protected)
    to_leave = last_start_to_leave(state, job, booking) if saves else -math.inf
    return max(to_leave, last_start_to_end(state, job, booking))


def own_bookings(state: State, job: JobInfo) -> list[Booking]:
    """Return the bookings of a job's team that have begun."""
    begun = (each for each in state.calendar.bookings if each.period.has_begun(state.now))
    return [booking for booking in begun if booking.is_for(job.team)]


def others_bookings(state: State, job: JobInfo) -> list[Booking]:
    in_force = (each for each in state.calendar.bookings if each.in_force_from <= state.now)
    return [booking for booking in in_force if not booking.is_for(job.team)]


def bookings_closed_to(
    state: State, job: JobInfo, protected: bool, *, preempts: bool = False
) -> list[Booking]:
    """Return the bookings on whose devices a job may not start, the earliest first."""
    start = state.now + (grace_cap_of(job, state.policy) if preempts else 0)

    def is_closed(booking: Booking) -> bool:
        if booking.period.has_begun(state.now):
            return preempts or not may_borrow(state, job, booking, protected)
        return start > _last_start(state, job, booking, protected)

    return list(filter(is_closed, others_bookings(state, job)))


def next_closing(state: State, attempt: Attempt) -> float | None:
    """Return when it will next be too late for an attempt to use some booking's devices."""
    job = attempt.job
    ahead = others_bookings(state, job)
    moments = (_last_start(state, job, booking, attempt.protected) for booking in ahead)
    return min((math.floor(at) + 1 for at in moments if at >= state.now), default=None)


def filter_for(
    state: State,
    job: JobInfo,
    protected: bool,
    closed: Sequence[Booking],
    within: Sequence[Booking] = (),
) -> DeviceFilter | None:
    """Return what keeps a job off the `closed` bookings' devices, or None if nothing has to."""
    if not (closed or within):
        return None
    own = tuple(own_bookings(state, job))
    later = tuple(each for each in closed if _yields_to(own, state, job, each, protected))
    firm = tuple(each for each in closed if each not in later)
    return state.calendar.cached(
        (firm, later, own, *within),
        lambda: DeviceFilter(state.cluster, firm, closed_elsewhere=later, own=own, within=within),
    )


def _yields_to(
    own: Sequence[Booking], state: State, job: JobInfo, later: Booking, protected: bool
) -> bool:
    """Say whether a job may use its team's GPUs now, though a later booking has them too.

    Otherwise next week's class would keep out today's. Maintenance cannot move to other GPUs, so
    it yields only if it comes after the team's period, and can stop the job.
    """
    if not own or state.now > last_start_to_leave(state, job, later):
        return False
    comes_after = any(booking.ends_at <= later.period.starts_at for booking in own)
    return bool(later.period.team) or (comes_after and is_evictable(state, job, later, protected))


def devices_open_to(
    state: State,
    job: JobInfo,
    protected: bool,
    *,
    preempts: bool = False,
    within: Sequence[Booking] = (),
) -> DeviceFilter | None:
    """Return what keeps a job to the devices that it may use. None stands for all of them."""
    if not state.calendar.bookings:
        return None
    closed = bookings_closed_to(state, job, protected, preempts=preempts)
    return filter_for(state, job, protected, closed, within)


def may_start_there(state: State, job: JobInfo) -> bool:
    """Say whether the calendar still lets a nominated job have its place."""
    devices = devices_open_to(state, job, job.protected)
    return devices is None or devices.allows(job.placement)


def is_shielded_from(state: State, job: JobInfo, preemptor: JobInfo) -> bool:
    """Say whether a job lies within GPUs that its team has booked, and the preemptor's has not."""
    shields = [each for each in own_bookings(state, job) if not each.is_for(preemptor.team)]
    return bool(shields and job.gpus) and _is_within(shields, job.placement)


def _is_within(bookings: Sequence[Booking], placement: Placement) -> bool:
    return all(
        any(device in booking.devices.get(binding.node, ()) for booking in bookings)
        for binding in placement
        for device in binding.devices
    )
