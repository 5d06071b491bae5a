"""This module notices when a small job starts ahead of a larger one, which is called backfill.

From then on the larger job counts as overtaken. After `max_overtake` of that, it is starving.
"""

from collections.abc import Hashable

from giveway._engine.admission.attempts import attempts_if_any
from giveway._engine.admission.queue_order import best_head
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.queue import JobClass
from giveway._engine.rules.order import Attempt, is_smaller, yields_within_team
from giveway._engine.state import State


class BackfillTracker:
    """A BackfillTracker marks the waiting jobs that one round of starts has overtaken."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._first_team: dict[Hashable, Team] = {}
        """For each kind of job that has started in this round, the team of the first."""

    def note_start(self, started: JobInfo) -> None:
        if started.is_replica:
            return
        for job_class in self._classes_to_check(started):
            if not job_class.inadmissible:
                self._mark_overtaken(job_class, started)

    def _classes_to_check(self, started: JobInfo) -> list[JobClass]:
        state = self._state
        queue = state.queue
        larger = [
            classes
            for classes in queue.not_overtaken.values()
            if is_smaller(started, next(iter(classes)).head)
        ]
        if not larger:
            return []

        rank = started.rank
        kind = (rank, started.request, *started.usage)
        if first_team := self._first_team.get(kind):
            # A job just like it has overtaken all that it could, except in the two jobs' own teams.
            return [
                job_class
                for team in dict.fromkeys([first_team, started.team])
                for tier in range(len(state.policy.tiers))
                for job_class in queue.classes_in(team, tier)
                if job_class in queue.not_overtaken.get(job_class.request, ())
            ]

        self._first_team[kind] = started.team
        not_behind_it = {
            team_queue
            for team_queue in queue.team_queues.values()
            if team_queue.team is started.team or best_head(state, team_queue).rank <= rank
        }
        return [
            job_class
            for classes in larger
            for job_class in classes
            if job_class.team_queue in not_behind_it
        ]

    def _mark_overtaken(self, job_class: JobClass, started: JobInfo) -> None:
        state = self._state
        team_queue = job_class.team_queue
        head = job_class.head
        if not is_smaller(started, head):
            return
        if not any(_overtakes(started, attempt) for attempt in attempts_if_any(state, head)):
            return

        in_same_queue = started.team is head.team and started.tier == head.tier
        for job in job_class.jobs:
            was_ahead_anyway = in_same_queue and started.age < job.age
            if job.overtaken_since is None and not was_ahead_anyway:
                job.overtaken_since = state.now
                team_queue.forget_order()

        # Its next try sets the wake-up for the moment at which it will starve.
        first = team_queue.first_to_starve()
        if first and first.overtaken_since == state.now:
            state.queue.activate(team_queue.class_of(first))
        if all(job.overtaken_since is not None for job in job_class.jobs):
            state.queue.mark_overtaken(job_class)


def _overtakes(started: JobInfo, waiting: Attempt) -> bool:
    """Say whether a job took what a waiting one could have used, without outranking it."""
    models = waiting.flavor.models
    both_need_gpus = models and started.gpus
    if both_need_gpus and models.isdisjoint(started.usage):
        return False
    return started.rank >= waiting.rank or yields_within_team(started, waiting.job)
