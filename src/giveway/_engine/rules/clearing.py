"""This module says who has to leave the devices that the calendar has set aside, and when."""

import math
from collections import Counter
from collections.abc import Iterator

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.rules.grace import (
    full_grace_for,
    gone_by,
    longest_time_to_clear,
    saves_all_its_work,
    time_to_leave,
)
from giveway._engine.state import State


def stop_due_at(job: JobInfo, booking: Booking) -> float:
    """Return the latest that a job may be stopped, to be gone at the start of a period."""
    return booking.period.starts_at - job.spec.time_to_exit


def last_choice_at(state: State, booking: Booking) -> float:
    """Return when a booking's devices are chosen once more, shortly before most notices are due."""
    return booking.period.starts_at - longest_time_to_clear(state.policy.preemption)


def notice_due_at(state: State, job: JobInfo, booking: Booking) -> float:
    """Return when a job needs its notice, to be gone at the start of a period."""
    rules = state.policy.preemption
    needed = time_to_leave(job, rules)
    if job.spec.disruption_budgets and job.phase is Phase.RUNNING:
        # Jobs under one budget leave in turn, each once the last is back at work elsewhere.
        one_turn = needed + job.spec.return_delay + rules.restart_time
        needed += (_turns_to_leave(state, job, booking) - 1) * one_turn
    return booking.period.starts_at - needed


def _turns_to_leave(state: State, job: JobInfo, booking: Booking) -> int:
    def count() -> Counter[str]:
        disruptions = Counter[str]()
        for other in state.planned:
            if other.spec.disruption_budgets and booking.touches(other.placement):
                disruptions.update(dict(other.spec.disruption_budgets))
        return disruptions

    wanted = state.calendar.cached(("disruptions", booking, state.cluster.changes), count)
    budgets = (name for name, _ in job.spec.disruption_budgets if name in state.disruption_budgets)
    turns = (math.ceil(wanted[name] / max(1, state.disruption_budgets[name])) for name in budgets)
    return max(1, max(turns, default=1))


def is_evictable(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether the calendar may stop a job. Maintenance does even with preemption off."""
    if protected or job.external or job.phase is Phase.STUCK or not job.spec.preemptible:
        return False
    has_budgets = job.spec.disruption_budgets and job.phase is Phase.RUNNING
    if has_budgets and DisruptionBudgets(state.disruption_budgets, state.stopping).exceeded(job):
        return False
    return state.policy.preemption.enabled or booking.period.team is None


def saves_when_evicted(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    saves = saves_all_its_work(job, state.policy.preemption)
    return saves and is_evictable(state, job, booking, protected)


def always_leaves_on_notice(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether a job will leave whenever it is asked. A disruption budget might forbid that."""
    return not job.spec.disruption_budgets and saves_when_evicted(state, job, booking, protected)


def may_borrow(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    rules = state.policy.preemption
    is_lent = booking.lent_from <= state.now and full_grace_for(job, rules) <= rules.grace
    return is_lent and always_leaves_on_notice(state, job, booking, protected)


def has_to_leave(state: State, job: JobInfo, booking: Booking, protected: bool) -> bool:
    """Say whether a job that is on a booking's devices would be in its way."""
    if booking.is_for(job.team):
        return False
    if booking.period.has_begun(state.now):
        return not may_borrow(state, job, booking, protected)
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
    return next((each for each in ahead if is_evictable(state, job, each, job.protected)), None)


def may_become_protected(state: State, job: JobInfo) -> bool:
    """A job that got its GPUs on the promise to leave them must not come to be safe there."""
    ahead = bookings_to_leave(state, job, protected=True)
    return not any(booking.in_force_from <= state.now for booking in ahead)
