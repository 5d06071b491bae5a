"""This module says who may use the devices that the calendar has set aside, and who has to leave.

    a job of another team may start on them    if it
    before the period                          will have ended by then, or saves on notice
    during it, once they are lent              saves on notice within the usual grace

It may not preempt for them during the period, and gives way at once to a job of the team that fits
within them. That cannot loop, since the one right holds only where the other does not.
"""

import math
from collections.abc import Iterator, Sequence

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.rules.grace import (
    full_grace_for,
    gone_by,
    grace_cap_of,
    longest_time_to_clear,
    saves_in_time,
    time_to_clear,
)
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import Booked, Reason

_SOON = 3600
"""A job that would have to leave some GPUs within this time takes others if it can."""
_MOST_FILTERS_CACHED = 256


# Who has to leave.


def stop_due_at(job: JobInfo, booking: Booking) -> float:
    """Return the latest that a job may be stopped, to be gone at the start of a period."""
    return booking.period.starts_at - job.spec.time_to_exit


def last_choice_at(state: State, booking: Booking) -> float:
    """Return when a booking's devices are chosen once more, which is before any notice is due."""
    return booking.period.starts_at - longest_time_to_clear(state.policy.preemption)


def notice_due_at(state: State, job: JobInfo, booking: Booking) -> float:
    """Return when a job needs its notice, to be gone at the start of a period."""
    return stop_due_at(job, booking) - time_to_clear(full_grace_for(job, state.policy.preemption))


def can_be_cleared(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether the calendar may stop a job. Maintenance does even with preemption off."""
    if protected or job.external or job.phase is Phase.STUCK or not job.spec.preemptible:
        return False
    has_budgets = job.spec.disruption_budgets and job.phase is Phase.RUNNING
    if has_budgets and DisruptionBudgets(state.disruption_budgets, state.stopping).exceeded(job):
        return False
    return state.policy.preemption.enabled or booking.period.team is None


def leaves_without_loss(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    rules = state.policy.preemption
    saves = job.loses_no_work and saves_in_time(job, rules.longest_grace, rules)
    return saves and can_be_cleared(state, job, booking, protected)


def can_be_relied_on(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether a job will leave whenever it is asked. A disruption budget might forbid that."""
    return not job.spec.disruption_budgets and leaves_without_loss(state, job, booking, protected)


def _may_borrow(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    rules = state.policy.preemption
    is_lent = booking.lent_from <= state.now and full_grace_for(job, rules) <= rules.grace
    return is_lent and can_be_relied_on(state, job, booking, protected)


def has_to_leave(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether a job that is on a booking's devices would be in its way."""
    if booking.is_for(job.team):
        return False
    if booking.period.has_begun(state.now):
        return not _may_borrow(state, job, booking, protected)
    started_at = state.now if job.phase is Phase.NOMINATED else job.started_at
    return gone_by(job, started_at, state.policy.preemption) > stop_due_at(job, booking)


def bookings_to_leave(state: State, job: JobInfo, protected: bool) -> Iterator[Booking]:
    """Yield the bookings that a placed job would be in the way of, the earliest first."""
    for booking in state.calendar.bookings:
        if booking.touches(job.whole_placement) and has_to_leave(state, job, booking, protected):
            yield booking


def next_to_clear(state: State, job: JobInfo) -> Booking | None:
    """Return the first booking for which a job is to be stopped."""
    if not state.calendar.bookings:
        return None
    ahead = bookings_to_leave(state, job, job.protected)
    return next((each for each in ahead if can_be_cleared(state, job, each, job.protected)), None)


def may_become_protected(state: State, job: JobInfo) -> bool:
    """A job that got its GPUs on the promise to leave them must not come to be safe there."""
    ahead = bookings_to_leave(state, job, protected=True)
    return not any(booking.in_force_from <= state.now for booking in ahead)


# Who may start.


def _last_start_to_end(state: State, job: JobInfo, booking: Booking) -> float:
    """Return the latest that a job may start, and be gone in time by its own time limit."""
    return stop_due_at(job, booking) - gone_by(job, 0, state.policy.preemption)


def _last_start_to_leave(state: State, job: JobInfo, booking: Booking) -> float:
    """Return the latest that it is worth starting a job that will get notice for a booking."""
    return notice_due_at(state, job, booking) - max(1, state.policy.preemption.min_runtime)


def _last_start(state: State, job: JobInfo, booking: Booking, protected: bool) -> float:
    saves = can_be_relied_on(state, job, booking, protected)
    to_leave = _last_start_to_leave(state, job, booking) if saves else -math.inf
    return max(to_leave, _last_start_to_end(state, job, booking))


def own_bookings(state: State, job: JobInfo) -> list[Booking]:
    """Return the bookings of a job's team that have begun."""
    begun = (each for each in state.calendar.bookings if each.period.has_begun(state.now))
    return [booking for booking in begun if booking.is_for(job.team)]


def _others_bookings(state: State, job: JobInfo) -> list[Booking]:
    in_force = (each for each in state.calendar.bookings if each.in_force_from <= state.now)
    return [booking for booking in in_force if not booking.is_for(job.team)]


def bookings_closed_to(
    state: State, job: JobInfo, protected: bool, *, preempts: bool = False
) -> list[Booking]:
    """Return the bookings on whose devices a job may not start, the earliest first."""
    start = state.now + (grace_cap_of(job, state.policy) if preempts else 0)

    def is_closed(booking: Booking) -> bool:
        if booking.period.has_begun(state.now):
            return preempts or not _may_borrow(state, job, booking, protected)
        return start > _last_start(state, job, booking, protected)

    return list(filter(is_closed, _others_bookings(state, job)))


def next_closing(state: State, attempt: Attempt) -> float | None:
    """Return when it will next be too late for an attempt to use some booking's devices."""
    job = attempt.job
    ahead = _others_bookings(state, job)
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
    # During its own period, a team gets its GPUs even for a job that a later period may cut short.
    own = own_bookings(state, job)
    own_ends = max((booking.ends_at for booking in own), default=math.inf)
    later = tuple(
        booking
        for booking in closed
        if own_ends <= booking.period.starts_at
        and can_be_cleared(state, job, booking, protected)
        and state.now <= _last_start_to_leave(state, job, booking)
    )
    key = tuple(each for each in closed if each not in later), later, tuple(own), tuple(within)
    filters = state.calendar.filters
    if key not in filters:
        if len(filters) == _MOST_FILTERS_CACHED:
            filters.clear()
        filters[key] = DeviceFilter(state.cluster, *key)
    found: DeviceFilter = filters[key]
    return found


def devices_open_to(
    state: State,
    job: JobInfo,
    protected: bool,
    *,
    preempts: bool = False,
    within: Booking | None = None,
) -> DeviceFilter | None:
    """Return what keeps a job to the devices that it may use. None stands for all of them."""
    if not state.calendar.bookings:
        return None
    closed = bookings_closed_to(state, job, protected, preempts=preempts)
    return filter_for(state, job, protected, closed, (within,) if within else ())


def leaves_no_room(state: State, job: JobInfo, booking: Booking) -> bool:
    """Say whether the devices outside a booking are too few for a job of another team."""
    flavors = state.flavors.of(job)
    if booking.is_for(job.team) or isinstance(flavors, Reason):
        return False
    if job.phase is Phase.RUNNING and not can_be_cleared(state, job, booking, job.protected):
        return False
    devices = filter_for(state, job, job.protected, [booking])
    return not any(state.flavors.could_run(flavor, devices) for flavor in flavors)


def may_start_there(state: State, job: JobInfo) -> bool:
    """Say whether the calendar still lets a nominated job have its place."""
    devices = devices_open_to(state, job, job.protected)
    return devices is None or devices.allows(job.placement)


def preferred_devices(state: State, attempt: Attempt) -> Iterator[DeviceFilter | None]:
    """Yield the devices on which to look for free GPUs before any others, the best first.

    A team takes its own. Other jobs take those that few jobs may use, which leaves the rest to
    jobs that cannot save, unless they would have to give them back soon.
    """
    job = attempt.job
    protected = attempt.protected
    closed = bookings_closed_to(state, job, protected)
    usable = [booking for booking in _others_bookings(state, job) if booking not in closed]
    short_lived = [
        booking
        for booking in usable
        if booking.period.starts_at < state.now + _SOON
        and state.now > _last_start_to_end(state, job, booking)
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
        is_lent = state.now <= _last_start_to_leave(state, job, booking)
    may_leave = job.spec.comes_back and not job.spec.disruption_budgets
    may_leave = may_leave and can_be_cleared(state, job, booking, attempt.protected)
    return Booked(booking.period, end_by, is_lent and may_leave and not job.loses_no_work)
