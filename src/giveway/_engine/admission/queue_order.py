"""This module puts the waiting jobs in the order in which they are tried."""

import math

from msgspec import Struct
from msgspec.structs import replace

from giveway._engine.admission.attempts import attempts_for, attempts_if_any
from giveway._engine.base.job_info import Age, JobInfo
from giveway._engine.base.rank import INADMISSIBLE_RANK, Rank
from giveway._engine.queue import BestHead, JobClass, TeamQueue
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import Reason

_COMPLETES_A_GANG, _STARVING, _NOT_URGENT = range(3)
_OLDER_THAN_ALL = Age(-math.inf, 0)


class QueueOrder(Struct, frozen=True, order=True, gc=False):
    """A QueueOrder is a waiting job's place in the queue. The least is tried first."""

    rank: Rank
    urgency: int
    """The missing part of a running gang comes first, and then a starving job."""
    team_use: float
    """For a borrower, its team's weighted use. This is fair share."""
    user_lead: float
    """How much more its user has had than the least served user in its team queue."""
    age: Age


def order_of(state: State, job_class: JobClass) -> tuple[QueueOrder, list[Attempt] | Reason]:
    """Return the place of a class's head, and the attempts that the place was worked out from."""
    team_queue = job_class.team_queue
    team_queue.update_starving(state.now)
    head = job_class.head
    attempts = attempts_for(state, head)
    if isinstance(attempts, Reason):
        return QueueOrder(INADMISSIBLE_RANK, _NOT_URGENT, 0.0, 0.0, head.age), attempts

    best = attempts[0]
    urgency = _urgency(head.spec.completes_gang, best.starving)
    team_use = 0.0
    if not best.protected and best.guarantor is None:
        team_use = state.quotas.fair_share.use_with_past(head.team, state.now)
    user_lead = 0.0
    if len(team_queue.users) > 1:
        use_of = state.quotas.usage[head.team].by_user.present_and_past
        least = min(use_of(user, state.now) for user in team_queue.users)
        user_lead = use_of(head.spec.user, state.now) - least
    return QueueOrder(best.rank, urgency, team_use, user_lead, head.age), attempts


def lower_bound_on_order(state: State, team_queue: TeamQueue) -> QueueOrder:
    """Return a place that none of a team queue's jobs is ahead of, without ranking each again."""
    team_queue.update_starving(state.now)
    best = best_head(state, team_queue)
    urgency = _urgency(best.completes_gang, team_queue.starving is not None)
    team_use = 0.0
    if best.rank.is_borrowing:
        team_use = state.quotas.fair_share.use_with_past(team_queue.team, state.now)
    age = best.age if urgency == _NOT_URGENT else _OLDER_THAN_ALL
    return QueueOrder(best.rank, urgency, team_use, 0.0, age)


def _urgency(completes_gang: bool, starving: bool) -> int:
    if completes_gang:
        return _COMPLETES_A_GANG
    return _STARVING if starving else _NOT_URGENT


def best_head(state: State, team_queue: TeamQueue) -> BestHead:
    valid_for = (
        state.quotas.tree_version(team_queue.team),
        state.flavors.version,
        state.spend_limits.exhausted,
        team_queue.starving,
    )
    if team_queue.cached_best and team_queue.cached_best.valid_for == valid_for:
        return team_queue.cached_best

    heads = [job_class.head for job_class in team_queue.classes.values()]
    ranked = []
    for head in heads:
        if head.is_replica:
            # Time alone can make a replica admissible, so it counts as if it were.
            ranked.append((head.rank, head.age))
        elif attempts := attempts_if_any(state, head):
            ranked.append((attempts[0].rank, head.age))
    rank, age = min(ranked, default=(INADMISSIBLE_RANK, _OLDER_THAN_ALL))
    completes_gang = any(head.spec.completes_gang for head in heads)
    team_queue.cached_best = BestHead(valid_for, rank, age, completes_gang)
    return team_queue.cached_best


def nominated_in_order(state: State) -> list[JobInfo]:
    return sorted(state.nominated, key=lambda job: (job.rank, job.age))


def pending_in_order(state: State) -> list[JobInfo]:
    """Return the nominated jobs, and then the admissible waiting ones, in order."""
    places = {}
    for job_class in state.queue.classes():
        if not job_class.inadmissible or job_class.head.is_replica:
            order, _ = order_of(state, job_class)
            places.update({job: replace(order, age=job.age) for job in job_class.jobs})
    return [*nominated_in_order(state), *sorted(places, key=places.__getitem__)]
