"""This module notices when a small job starts ahead of a larger one, which is called backfill.

From then on the larger job counts as overtaken. After `max_overtake` of that, it is starving.
"""

from collections.abc import Iterable
from itertools import takewhile

from giveway._engine.base.job_info import JobInfo
from giveway._engine.queue import JobClass
from giveway._engine.rules.order import is_smaller, yields_within_team
from giveway._engine.state import State


def mark_overtaken_jobs(state: State, started_jobs: Iterable[JobInfo]) -> None:
    queue = state.queue
    kinds_seen: dict[object, JobInfo] = {}
    for started in started_jobs:
        if started.is_replica or not queue.not_overtaken:
            continue
        first = kinds_seen.setdefault((started.rank, started.request, *started.usage), started)
        if first is started:
            groups = queue.not_overtaken.values()
            larger = (each for each in groups if is_smaller(started, next(iter(each)).head))
            classes = [job_class for group in larger for job_class in group]
        else:
            # A job just like it has overtaken all that it could, except in the two jobs' own teams.
            classes = [
                job_class
                for team in dict.fromkeys([first.team, started.team])
                for team_queue in queue.by_tree.get(team.root, {}).values()
                for job_class in team_queue.classes.values()
                if job_class.not_overtaken and is_smaller(started, job_class.head)
            ]
        for job_class in classes:
            if started.rank >= job_class.rank or started.team is job_class.team_queue.team:
                for job in _overtaken_by(started, job_class):
                    queue.mark_overtaken(job, state.now)


def _overtaken_by(started: JobInfo, waiting: JobClass) -> list[JobInfo]:
    """Return the jobs that could have used what a job took, and that it was not ahead of anyway."""
    if waiting.refusal.inadmissible or not waiting.not_overtaken:
        return []
    if waiting.models and started.gpus and waiting.models.isdisjoint(started.usage):
        return []
    in_same_queue = started.team is waiting.head.team and started.tier == waiting.head.tier
    if in_same_queue or started.rank < waiting.rank:
        return list(takewhile(lambda job: yields_within_team(started, job), waiting.not_overtaken))
    return list(waiting.not_overtaken)
