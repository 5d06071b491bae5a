"""This module says which starving jobs' reservations a waiting job has to honour."""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import Reservation
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt, yields_within_team
from giveway._engine.state import State


def reservations_against(state: State, attempt: Attempt) -> list[Reservation]:
    """Return the reservations whose GPUs the attempt may not use."""
    return [
        reservation
        for reservation in state.reservations.values()
        if _holds_against(state, reservation, attempt)
    ]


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
    for starving, reservation in state.reservations.items():
        if (
            yields_within_team(attempt.job, starving)
            and _competes(attempt, reservation)
            and not _backfills(state, attempt.job, reservation)
        ):
            return starving
    return None


def _competes(attempt: Attempt, reservation: Reservation) -> bool:
    models = attempt.flavor.models
    if reservation.models == models or reservation.models & models:
        return True
    # With no placement, the starving job waits for its team's limit, which any GPU counts against.
    return not reservation.placement and attempt.job.gpus > 0


def _backfills(state: State, job: JobInfo, reservation: Reservation) -> bool:
    """Say whether a job that starts now will have gone before the reservation is needed."""
    if reservation.ready_by is None:
        return False
    gone = gone_by(job, state.now, state.policy.preemption)
    return gone is not None and gone <= reservation.ready_by
