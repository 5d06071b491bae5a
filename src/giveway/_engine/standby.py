"""Keeping a place for a job that is stopped only to start again: moved, or resized."""

from giveway._engine.entry import JobInfo, Phase
from giveway._engine.state import State
from giveway._model.resources import Placement

_SLACK_FOR_A_RETURN = 120.0


def keep_place(state: State, entry: JobInfo, placement: Placement) -> None:
    """For a job that has just been given notice."""
    state.drop_standby(entry.job.id)
    standby = state.standbys[entry.job.id] = state.make_own(entry.job, entry)
    standby.standby, standby.age = True, entry.age
    state.assign(standby, placement, entry.protected, entry.started_overdue)
    state.move(standby, Phase.NOMINATED)
    state.just_evicted_for.add(standby)
    if entry.job.owner_key:
        # Its owner may never make another.
        exit_time = state.policy.preemption.grace + entry.job.return_delay + _SLACK_FOR_A_RETURN
        state.alarms.set(standby, entry.deadline + exit_time)


def take_kept_place(state: State, entry: JobInfo) -> None:
    """For a job that has just joined the queue."""
    job = entry.job
    for standby in state.standbys.values() if entry.attempts else ():
        its = standby.job
        kin = its.id == job.id or (job.owner_key and its.owner_key == job.owner_key)
        if kin and (its.request, its.team, standby.tier) == (job.request, job.team, entry.tier):
            state.withdraw(standby)
            state.assign(entry, standby.placement, standby.protected, standby.started_overdue)
            state.move(entry, Phase.NOMINATED)
            return
    state.drop_standby(job.id)
