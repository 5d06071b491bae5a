"""This module notices when a small job starts ahead of a larger one, which is called backfill.

From then on the larger job counts as overtaken. After `max_overtake` of that, it is starving.
A sweep is known to have more tasks to come, so a job that it overtakes is starving at once.
"""

from collections.abc import Iterable
from itertools import chain, islice, takewhile

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.queue import JobClass
from giveway._engine.rules.order import is_smaller, yields_within_team
from giveway._engine.state import State


def mark_overtaken_jobs(state: State, started_jobs: Iterable[JobInfo]) -> None:
    queue = state.queue
    teams_of_kind: dict[object, Team] = {}
    for started in started_jobs:
        if started.spec.sweep_id and (sweep := state.gated.sweep_of(started)) and sweep.has_more:
            _mark_starving(state, started)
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
            for job in _overtaken_by(started, job_class, job_class.not_overtaken):
                queue.mark_overtaken(job, state.now)


def _mark_starving(state: State, task: JobInfo) -> None:
    """Only one job of a class can be starving, so only the oldest of each is marked."""
    since = state.now - state.policy.preemption.max_overtake
    for job_class in state.queue.classes():
        if job_class.rank <= task.rank or job_class.head.team is task.team:
            for job in _overtaken_by(task, job_class, list(islice(job_class, 1))):
                if job.overtaken_since is None or job.overtaken_since > since:
                    state.queue.mark_overtaken(job, since)


def _overtaken_by(started: JobInfo, waiting: JobClass, jobs: list[JobInfo]) -> list[JobInfo]:
    """Return those jobs that could have used what a job took, and were not behind it anyway."""
    if not (jobs and waiting.refusal.may_starve):
        return []
    if not is_smaller(started, waiting.head):
        return []
    if waiting.models and started.gpus and waiting.models.isdisjoint(started.usage):
        return []
    in_same_queue = started.team is waiting.head.team and started.tier == waiting.head.tier
    if in_same_queue or started.rank < waiting.rank:
        return list(takewhile(lambda job: yields_within_team(started, job), jobs))
    return list(jobs)
