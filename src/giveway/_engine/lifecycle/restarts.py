"""This module reserves a place for a job that is stopped only to start again: moved, or resized."""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import NOMINATION, RESTART, Reservation
from giveway._engine.state import State
from giveway._model.resources import Placement

_SLACK_FOR_A_RETURN = 120.0


def reserve_for_restart(state: State, job: JobInfo, placement: Placement) -> None:
    """Reserve a place for the next run of a job that has just been given notice."""
    state.release(state.reservations[RESTART].get(job.id))
    stand_in = state.register_internal(job.spec, job)
    stand_in.age = job.age
    expires_at = None
    if job.spec.owner_key:
        # It comes back only if its owner makes another, which may never happen.
        time_to_return = state.policy.preemption.grace + job.spec.return_delay + _SLACK_FOR_A_RETURN
        expires_at = job.grace_ends + time_to_return
    state.assign(stand_in, placement, protected=job.protected, starving=job.started_starving)
    state.reserve(Reservation(RESTART, stand_in, placement, expires_at=expires_at))
    state.pinned.add(stand_in)


def take_restart_reservation(state: State, job: JobInfo) -> None:
    """Nominate a job that has just joined the queue, if a place has been reserved for it."""
    restarts = state.reservations[RESTART]
    for reservation in restarts.values():
        stand_in = reservation.job
        if job.progress.attempts and _is_for(stand_in, job):
            state.release(reservation)
            starving = stand_in.started_starving
            state.assign(job, stand_in.placement, protected=stand_in.protected, starving=starving)
            state.reserve(Reservation(NOMINATION, job, job.placement))
            return
    state.release(restarts.get(job.id))


def _is_for(stand_in: JobInfo, job: JobInfo) -> bool:
    old = stand_in.spec
    new = job.spec
    is_same_job = old.id == new.id or (new.owner_key and old.owner_key == new.owner_key)
    if not is_same_job:
        return False
    return old.request == new.request and old.team == new.team and stand_in.tier == job.tier
