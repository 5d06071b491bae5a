"""This module reserves a place for a job that is stopped only to start again: moved, or resized.

Such a restart reservation is a placeholder job, which is nominated for the place and never starts.
"""

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.state import State
from giveway._model.resources import Placement

_SLACK_FOR_A_RETURN = 120.0


def reserve_for_restart(state: State, job: JobInfo, placement: Placement) -> None:
    """Make a restart reservation for a job that has just been given notice."""
    state.drop_restart_reservation(job.id)
    placeholder = state.register_internal(job.spec, job)
    placeholder.is_restart_reservation = True
    placeholder.age = job.age
    state.restart_reservations[job.id] = placeholder
    state.assign(placeholder, placement, protected=job.protected, starving=job.started_starving)
    state.move(placeholder, Phase.NOMINATED)
    state.pinned.add(placeholder)
    if job.spec.owner_key:
        # It comes back only if its owner makes another, which may never happen.
        time_to_return = state.policy.preemption.grace + job.spec.return_delay + _SLACK_FOR_A_RETURN
        state.timers.set(placeholder, job.deadline + time_to_return)


def take_restart_reservation(state: State, job: JobInfo) -> None:
    """Nominate a job that has just joined the queue, if a place has been reserved for it."""
    if job.progress.attempts:
        for placeholder in state.restart_reservations.values():
            if _is_for(placeholder, job):
                state.remove(placeholder)
                state.assign(
                    job,
                    placeholder.placement,
                    protected=placeholder.protected,
                    starving=placeholder.started_starving,
                )
                state.move(job, Phase.NOMINATED)
                return
    state.drop_restart_reservation(job.id)


def _is_for(placeholder: JobInfo, job: JobInfo) -> bool:
    old = placeholder.spec
    new = job.spec
    is_same_job = old.id == new.id or (new.owner_key and old.owner_key == new.owner_key)
    if not is_same_job:
        return False
    return old.request == new.request and old.team == new.team and placeholder.tier == job.tier
