"""This module hands a driver what the engine has learned over time, and takes it back.

Jobs and nodes are not part of that. After a restart, the driver describes those again.
"""

from giveway._engine.base.job_info import ALLOCATED
from giveway._engine.state import State
from giveway._model.events import PersistentState


def persistent_state(state: State, now: float) -> PersistentState:
    now = max(now, state.now)
    past_borrowing = {}
    past_use_by_user = {}
    borrowing_since = {}
    for team, usage in state.quotas.usage.items():
        if usage.borrowed.total:
            borrowing_since[team.name] = usage.borrowed.since
        if means := usage.borrowed.means(now):
            past_borrowing[team.name] = means
        if means := usage.by_user.means(now):
            past_use_by_user[team.name] = means
    overtaken_since = {
        job_id: job.overtaken_since
        for job_id, job in state.jobs.items()
        if job.overtaken_since is not None
    }
    sweeps_waiting_since = {
        sweep_id: info.waiting_since
        for sweep_id, info in state.gated.sweeps.items()
        if info.waiting_since is not None
    }
    return PersistentState(
        at=now,
        past_surplus=past_borrowing,
        past_use=past_use_by_user,
        overtaken_since=overtaken_since,
        shrinks=dict(state.shrinks),
        reclaims=list(state.reclaims),
        spent=state.spend_limits.hours,
        borrowing_since=borrowing_since,
        sweeps_waiting_since=sweeps_waiting_since,
        deadlines_flagged=dict(state.deadlines.flagged),
    )


def restore(state: State, stored: PersistentState) -> None:
    quotas = state.quotas
    state.shrinks.update(stored.shrinks)
    state.reclaims = list(stored.reclaims)
    state.set_spending(stored.spent, stored.at)
    for name, means in stored.past_surplus.items():
        team = quotas.team(name)
        quotas.usage[team].borrowed.restore(means, stored.at, state.now)
        quotas.fair_share.forget_uses(team)
    for name, since in stored.borrowing_since.items():
        quotas.usage[quotas.team(name)].borrowed.restore_since(since, state.now)
    for name, means in stored.past_use.items():
        team = quotas.team(name)
        quotas.usage[team].by_user.restore(means, stored.at, state.now)
    for job_id, flagged in stored.deadlines_flagged.items():
        if job_id in state.jobs:
            state.deadlines.flagged[job_id] = flagged
    for sweep_id, since in stored.sweeps_waiting_since.items():
        if (info := state.gated.sweeps.get(sweep_id)) and info.in_line:
            info.waiting_since = since
    for job_id, since in stored.overtaken_since.items():
        job = state.jobs.get(job_id)
        if job in state.queue.class_of:
            state.queue.mark_overtaken(job, since)
        elif job and job.phase not in ALLOCATED:
            job.overtaken_since = since
