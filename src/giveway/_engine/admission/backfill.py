"""This module notices when a small job starts ahead of a larger one, which is called backfill.

From then on the larger job counts as overtaken. After `max_overtake` of that, it is starving.
"""

from collections.abc import Iterable
from itertools import chain, takewhile

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.queue import JobClass
from giveway._engine.rules.order import is_smaller, yields_within_team
from giveway._engine.state import State


def mark_overtaken_jobs(state: State, started_jobs: Iterable[JobInfo]) -> None:
    queue = state.queue
    teams_of_kind: dict[object, Team] = {}
    for started in started_jobs:
        if started.is_replica or not queue.not_overtaken:
            continue
        kind = (started.rank, started.request, *started.usage)
        # A job just like it has overtaken all that it could, except in the two jobs' own teams.
        groups: list[Iterable[JobClass]] = [
            queue.classes_of(team, tier)
            for team in dict.fromkeys([started.team, teams_of_kind.get(kind, started.team)])
            for tier in range(started.tier, len(state.policy.tiers))
        ]
        if kind not in teams_of_kind:
            teams_of_kind[kind] = started.team
            for (_, rank, _), group in queue.not_overtaken.items():
                if rank <= started.rank and is_smaller(started, next(iter(group)).head):
                    groups.append(list(group))
        for job_class in chain(*groups):
            for job in _overtaken_by(started, job_class):
                queue.mark_overtaken(job, state.now)


def _overtaken_by(started: JobInfo, waiting: JobClass) -> list[JobInfo]:
    """Return the jobs that could have used what a job took, and that it was not ahead of anyway."""
    if not (waiting.not_overtaken and waiting.refusal.may_starve):
        return []
    if not is_smaller(started, waiting.head):
        return []
    if waiting.models and started.gpus and waiting.models.isdisjoint(started.usage):
        return []
    in_same_queue = started.team is waiting.head.team and started.tier == waiting.head.tier
    if in_same_queue or started.rank < waiting.rank:
        return list(takewhile(lambda job: yields_within_team(started, job), waiting.not_overtaken))
    return list(waiting.not_overtaken)
