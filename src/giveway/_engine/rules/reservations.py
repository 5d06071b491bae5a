"""This module says who may use reserved GPUs.

A firm reservation is lent to nobody. It can only be taken over, by a job that may preempt its
holder, and not in the cycle that gave notice for it. A tentative one may be used by a job of a
better rank, or by one that will be gone before it starts.
"""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import STARVATION, Reservation
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt, yields_within_team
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
    if holder is job or not reservation.placement or attempt.rank < reservation.rank:
        return False
    if attempt.starving and attempt.rank == reservation.rank and _overtaken_first(job, holder):
        return False
    return not _backfills(state, job, reservation)


def _overtaken_first(job: JobInfo, other: JobInfo) -> bool:
    return (job.overtaken_since or 0, job.age) < (other.overtaken_since or 0, other.age)


def held_back_for(state: State, attempt: Attempt) -> JobInfo | None:
    """Return a starving job of the attempt's own team that has to start before it."""
    if attempt.protected:
        return None
    for reservation in state.reservations[STARVATION].values():
        if (
            yields_within_team(attempt.job, reservation.job)
            and _competes(attempt, reservation)
            and not _backfills(state, attempt.job, reservation)
        ):
            return reservation.job
    return None


def _competes(attempt: Attempt, reservation: Reservation) -> bool:
    models = attempt.flavor.models
    if reservation.models == models or reservation.models & models:
        return True
    # With no placement, the starving job waits for its team's limit, which any GPU counts against.
    return not reservation.placement and attempt.job.gpus > 0


def _backfills(state: State, job: JobInfo, reservation: Reservation) -> bool:
    """Say whether a job that starts now will have gone before the reservation is needed."""
    if reservation.starts_at is None:
        return False
    gone = gone_by(job, state.now, state.policy.preemption)
    return gone is not None and gone <= reservation.starts_at
