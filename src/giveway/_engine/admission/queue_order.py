"""This module puts the waiting jobs in the order in which they are tried."""

import math
from typing import Any

from giveway._engine.admission.attempts import attempts_for
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.rank import INADMISSIBLE_RANK
from giveway._engine.queue import Group, JobClass
from giveway._engine.rules.equals import has_head_start, has_room_for_a_head_start
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.urgency import lag_behind_deadlines
from giveway._engine.state import State
from giveway._model.reasons import Reason

QueueOrder = tuple[Any, ...]
"""A waiting job's place in the queue. The least is tried first. A prefix is a lower bound on it."""

_LEAST_USE = -1.0
_LAST = INADMISSIBLE_RANK, True, True, math.inf


def head_of(state: State, job_class: JobClass) -> JobInfo:
    """Return the job to try: a starving one, or else the oldest of the least served user."""
    starving = job_class.team_queue.starving
    if starving and state.queue.class_of[starving] is job_class:
        return starving
    firsts = [jobs[0] for jobs in job_class.by_user.values()]
    if len(firsts) == 1:
        return firsts[0]
    use_of = state.quotas.usage[job_class.team_queue.team].by_user.present_and_past
    return min(firsts, key=lambda job: (use_of(job.spec.user, state.now), job.age))


def order_of(
    state: State, job: JobInfo, attempts: list[Attempt] | Reason, lead: float | None = None
) -> QueueOrder:
    """`lead` is the job's `lead_of_user`, if the caller has that already."""
    if isinstance(attempts, Reason):
        return *_LAST, job.age
    best = attempts[0]
    team_use = 0.0
    if best.starving and state.policy.preemption.overdue_goes_first:
        team_use = _LEAST_USE
    elif best.rank.is_borrowing:
        team_use = state.quotas.fair_share.uses_with_past(state.now)[job.team]

    own_class = state.queue.class_of[job]
    lag = lag_behind_deadlines(own_class) if own_class.team_queue.urgent else 0
    return (
        best.rank,
        not job.spec.completes_gang,
        not (best.rank.is_borrowing and not lag and has_head_start(state, job)),
        team_use,
        lag,
        lead_of_user(state, job) if lead is None else lead,
        not job.head_start_left(state.policy.preemption),
        not best.starving,
        job.age,
    )


def lead_of_user(state: State, job: JobInfo) -> float:
    """Return how much more a job's user has had than the least served that waits beside it."""
    users = state.queue.class_of[job].team_queue.jobs_by_user
    if len(users) == 1:
        return 0.0
    use_of = state.quotas.usage[job.team].by_user.present_and_past
    uses = {user: use_of(user, state.now) for user in users}
    return uses[job.spec.user] - min(uses.values())


def bound_on_order(
    state: State, group: Group, team_use: float, job: JobInfo | None = None
) -> QueueOrder:
    """Return a lower bound on the place of a group's job, or of any whose team has used so much."""
    if not group.rank.is_borrowing or state.policy.preemption.overdue_goes_first:
        return group.rank, not group.completes_gang
    may_go_first = len(group.request.tasks) > 1 and (
        has_head_start(state, job) if job else has_room_for_a_head_start(state)
    )
    return group.rank, not group.completes_gang, not may_go_first, team_use


def nominated_in_order(state: State) -> list[JobInfo]:
    return sorted(state.nominated, key=lambda job: (job.rank.number, job.age))


def pending_in_order(state: State, most: int | None = None) -> list[JobInfo]:
    """Return the nominated jobs, and then the admissible waiting ones, in order.

    With `most`, only so many are returned, and the length of the queue costs nothing.
    """
    places = {}
    leads: dict[object, float] = {}
    room = None if most is None else most + 1  # One of a user's may starve, and come elsewhere.
    for job_class in state.queue.classes():
        if job_class.refusal.inadmissible and not job_class.head.is_replica:
            continue
        starving = job_class.team_queue.starving
        for jobs in job_class.by_user.values():
            if first := next((job for job in jobs if job is not starving), None):
                user = job_class.team_queue, first.spec.user
                if user not in leads:
                    leads[user] = lead_of_user(state, first)
                order = order_of(state, first, attempts_for(state, first), leads[user])[:-1]
                places.update({job: (*order, job.age) for job in jobs[:room]})
        if starving and state.queue.class_of[starving] is job_class:
            places[starving] = order_of(state, starving, attempts_for(state, starving))
    return [*nominated_in_order(state), *sorted(places, key=places.__getitem__)][:most]
