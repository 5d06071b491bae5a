"""This module says who may use reserved GPUs.

A firm reservation is lent to nobody. It can only be taken over, by a job that may preempt its
holder, and not in the cycle that gave notice for it. A tentative one may be used by a job of a
better rank, by one that will be gone before it starts, and by one that can be preempted again:
at once if it would lose no work, and otherwise once the GPUs have been held for a while.
"""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import STARVATION, Reservation
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt, may_stop_running, yields_within_team
from giveway._engine.rules.urgency import urgent_teammate
from giveway._engine.state import State


def reservations_against(state: State, attempt: Attempt) -> list[Reservation]:
    """Return the tentative reservations whose GPUs the attempt may not use."""
    return [
        reservation
        for reservation in state.reservations[STARVATION].values()
        if _holds_against(state, reservation, attempt)
    ]


def reservations_against_a_move(state: State, mover: JobInfo) -> list[Reservation]:
    """Return those whose GPUs a job may not be moved to, out of the way of `mover`."""
    return [each for each in state.reservations[STARVATION].values() if each.job is not mover]


def _holds_against(state: State, reservation: Reservation, attempt: Attempt) -> bool:
    job = attempt.job
    holder = reservation.job
    if holder is job or not reservation.placement:
        return False
    if attempt.within and not all(booking.is_for(holder.team) for booking in attempt.within):
        return False
    if not yields_within_team(job, holder) or attempt.protected:
        if attempt.rank < reservation.rank:
            return False
        if attempt.rank == reservation.rank:
            if reservation.against is not None and job.team not in reservation.against:
                return False
            if attempt.starving and _overtaken_first(job, holder):
                return False
    return not _is_lent_to(state, job, reservation)


def _overtaken_first(job: JobInfo, other: JobInfo) -> bool:
    return (job.overtaken_since or 0, job.age) < (other.overtaken_since or 0, other.age)


def held_back_for(state: State, attempt: Attempt) -> JobInfo | None:
    """Return a starving or urgent job of the attempt's own team that has to start before it."""
    if attempt.protected:
        return None
    for reservation in state.reservations[STARVATION].values():
        if (
            yields_within_team(attempt.job, reservation.job)
            and _competes(state, attempt, reservation)
            and not _is_lent_to(state, attempt.job, reservation)
        ):
            return reservation.job
    return urgent_teammate(state, attempt) if attempt.job.team in state.queue.urgent_teams else None


def _competes(state: State, attempt: Attempt, reservation: Reservation) -> bool:
    models = attempt.flavor.models
    same_models = reservation.models == models or bool(reservation.models & models)
    if reservation.placement:
        return same_models and state.policy.preemption.overdue_goes_first
    # With no placement, the starving job waits for its team's limit, which any GPU counts against.
    return same_models or attempt.job.gpus > 0


def _is_lent_to(state: State, job: JobInfo, reservation: Reservation) -> bool:
    rules = state.policy.preemption
    holder = reservation.job
    if job.spec.completes_gang:
        return True  # Without it, the rest of its gang would hold GPUs and do no work.
    needed_at = reservation.starts_at
    if needed_at is not None and gone_by(job, state.now, rules) <= needed_at:
        return True
    if rules.overdue_goes_first or not holder.spec.may_preempt:
        return False
    if reservation.held_until is not None and not job.loses_no_work:
        return False
    return job.spec.preemptible and may_stop_running(holder, job, state.policy)
