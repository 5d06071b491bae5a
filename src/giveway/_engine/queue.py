"""This module holds the waiting jobs, grouped so that a cycle tries only those that it must.

Jobs that are alike form a JobClass, and only the first of a class is tried. As in kube-scheduler,
a class is in one of three states:

    active          It will be tried in the next pass.
    unschedulable   Its last try failed. Any change to the cluster makes it active.
    backing off     Its last try failed, and was costly or the queue is long. When the back-off
                    ends, it is unschedulable.

A class that is not active may also have a wake-up: a moment at which time alone could help it.
Whatever its state, it is offered GPUs that come free.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import NamedTuple

from giveway._engine.base.job_info import Age, JobInfo
from giveway._engine.base.rank import Rank
from giveway._engine.base.team import Team
from giveway._engine.base.timers import Timers
from giveway._model.reasons import AwaitingTurn, Reason
from giveway._model.resources import Request

NEVER_TRIED = -1
"""A version that State never has, so a class that was tried at it is due another try."""

_age = attrgetter("age")


def _signature(job: JobInfo) -> Hashable:
    """Return all that decides whether a job can start, besides its team, tier and age."""
    spec = job.spec
    return (
        spec.user,
        spec.request,
        spec.time_limit,
        spec.serving,
        spec.may_preempt,
        spec.completes_gang,
        spec.replica_of,
    )


class JobClass:
    """A JobClass holds waiting jobs that ask for the same thing. Only its head is tried."""

    def __init__(self, team_queue: TeamQueue, request: Request) -> None:
        self.team_queue = team_queue
        self.request = request
        self.jobs: list[JobInfo] = []
        """The oldest comes first."""
        self.reason: Reason = AwaitingTurn()
        """Why its last try failed."""
        self.inadmissible = False
        """It cannot run as things are, so it is ahead of nobody and cannot starve."""
        self.tried_at_version = NEVER_TRIED
        """State's version when its last try failed."""
        self.in_long_backoff = False
        """It backs off as a borrower in a long queue. Coming under a guarantee ends that."""

    @property
    def head(self) -> JobInfo:
        """The job that is tried for the class: the oldest, unless another is starving."""
        starving = self.team_queue.starving
        if (
            starving
            and starving.spec.request == self.request
            and self.team_queue.class_of(starving) is self
        ):
            return starving
        return self.jobs[0]

    def may_starve_first(self) -> Iterator[JobInfo]:
        """Yield its jobs up to the first that never ran. No later one can starve before that."""
        for job in self.jobs:
            yield job
            if not job.progress.attempts:
                return


class BestHead(NamedTuple):
    """A BestHead sums up the heads of a TeamQueue's classes. `best_head` works it out."""

    valid_for: object
    """What it was worked out from."""
    rank: Rank
    age: Age
    completes_gang: bool


class TeamQueue:
    """A TeamQueue holds one team's waiting jobs of one tier. At most one of them is starving."""

    def __init__(self, team: Team, max_overtake: float) -> None:
        self.team = team
        self._max_overtake = max_overtake
        self.classes: dict[Hashable, JobClass] = {}
        """By signature."""
        self.users: Counter[str] = Counter()
        """How many jobs each user has here."""
        self.starving: JobInfo | None = None
        """As of the last call of `update_starving`."""
        self.reserving: JobInfo | None = None
        """The job that has a reservation. It stays the first to starve if an older job returns."""
        self.cached_best: BestHead | None = None
        self._cached_first: JobInfo | None = None

    def class_of(self, job: JobInfo) -> JobClass:
        return self.classes[_signature(job)]

    def first_to_starve(self) -> JobInfo | None:
        if self._cached_first is None:
            jobs = (
                job
                for job_class in self.classes.values()
                if not job_class.inadmissible
                for job in job_class.may_starve_first()
            )
            self._cached_first = min(jobs, key=self._starvation_order, default=None)
        return self.reserving or self._cached_first

    def _starvation_order(self, job: JobInfo) -> tuple[float, Age]:
        moment = job.starving_at(self._max_overtake)
        return math.inf if moment is None else moment, job.age

    def update_starving(self, now: float) -> None:
        first = self.first_to_starve()
        moment = first.starving_at(self._max_overtake) if first else None
        self.starving = first if moment is not None and moment <= now else None

    def forget_order(self) -> None:
        """Call this when a head, or the moment at which a job will starve, has changed."""
        self._cached_first = None
        self.cached_best = None


class Queue:
    """The Queue holds every waiting job, and the state of each JobClass."""

    def __init__(self, max_overtake: float) -> None:
        self._max_overtake = max_overtake
        self.team_queues: dict[tuple[Team, int], TeamQueue] = {}
        """By team and tier."""
        self.by_request: dict[Request, dict[JobClass, None]] = {}
        """Every class, by what its jobs ask for."""
        self.class_count = 0
        """How many classes there are, which is the measure of a long queue."""
        self.not_overtaken: dict[Request, dict[JobClass, None]] = {}
        """The classes that may hold a job which nothing has overtaken yet."""
        self.active: dict[JobClass, None] = {}
        """The classes that the next pass will try."""
        self.unschedulable: dict[JobClass, None] = {}
        """The classes that wait for any change."""
        self.backoffs: Timers[JobClass] = Timers()
        """When each class that is backing off will stop."""
        self.wake_ups: Timers[JobClass] = Timers()
        """When time alone could help each class, which then becomes active whatever its state."""

    def team_queue_of(self, job: JobInfo) -> TeamQueue:
        return self.team_queues[job.team, job.tier]

    def class_of(self, job: JobInfo) -> JobClass:
        return self.team_queue_of(job).class_of(job)

    def classes(self) -> Iterator[JobClass]:
        for classes in self.by_request.values():
            yield from classes

    def classes_in(self, team: Team, tier: int) -> list[JobClass]:
        team_queue = self.team_queues.get((team, tier))
        return list(team_queue.classes.values()) if team_queue else []

    # Jobs.

    def add(self, job: JobInfo) -> None:
        team_queue = self.team_queues.get((job.team, job.tier))
        if team_queue is None:
            team_queue = TeamQueue(job.team, self._max_overtake)
            self.team_queues[job.team, job.tier] = team_queue
        signature = _signature(job)
        job_class = team_queue.classes.get(signature)
        if job_class is None:
            job_class = team_queue.classes[signature] = JobClass(team_queue, job.spec.request)
            self.by_request.setdefault(job_class.request, {})[job_class] = None
            self.class_count += 1

        insort(job_class.jobs, job, key=_age)
        team_queue.users[job.spec.user] += 1
        if not job.is_replica:
            self.not_overtaken.setdefault(job_class.request, {})[job_class] = None
        if job_class.jobs[0] is job or job.overtaken_since is not None:
            team_queue.forget_order()
        if job_class.jobs[0] is job:
            self.activate(job_class)

    def remove(self, job: JobInfo) -> None:
        team_queue = self.team_queue_of(job)
        job_class = team_queue.class_of(job)
        del job_class.jobs[bisect_left(job_class.jobs, job.age, key=_age)]
        team_queue.forget_order()
        if team_queue.starving is job:
            team_queue.starving = None
        team_queue.users[job.spec.user] -= 1
        if not team_queue.users[job.spec.user]:
            del team_queue.users[job.spec.user]
        if job_class.jobs:
            self.activate(job_class)
            return

        # It was the last of its class.
        self._clear_state(job_class)
        self.active.pop(job_class, None)
        _discard(self.not_overtaken, job_class)
        _discard(self.by_request, job_class)
        self.class_count -= 1
        del team_queue.classes[_signature(job)]
        if not team_queue.classes:
            del self.team_queues[job.team, job.tier]

    def mark_overtaken(self, job_class: JobClass) -> None:
        _discard(self.not_overtaken, job_class)

    # The states of classes.

    def activate(self, job_class: JobClass) -> None:
        if job_class not in self.active:
            self._clear_state(job_class)
            self.active[job_class] = None

    def activate_all(self) -> None:
        for job_class in self.classes():
            self.activate(job_class)

    def activate_due(self, now: float, version: int) -> None:
        """Activate the classes whose wake-up has come, and those that a change may have helped."""
        for job_class in list(self.wake_ups.pop_due(now)):
            self.activate(job_class)
        for job_class in self.backoffs.pop_due(now):
            self.unschedulable[job_class] = None
        changed = [other for other in self.unschedulable if other.tried_at_version != version]
        for job_class in changed:
            self.activate(job_class)

    def requeue(
        self,
        job_class: JobClass,
        tried_at_version: int,
        backoff_until: float | None,
        wake_at: float | None,
    ) -> None:
        """Put back a class whose try has failed."""
        self.active.pop(job_class, None)
        job_class.tried_at_version = tried_at_version
        if backoff_until is None:
            self.unschedulable[job_class] = None
        else:
            self.backoffs.set(job_class, backoff_until)
        self.wake_ups.set(job_class, wake_at)

    def _clear_state(self, job_class: JobClass) -> None:
        job_class.in_long_backoff = False
        self.unschedulable.pop(job_class, None)
        self.backoffs.set(job_class, None)
        self.wake_ups.set(job_class, None)


def _discard(index: dict[Request, dict[JobClass, None]], job_class: JobClass) -> None:
    classes = index.get(job_class.request, {})
    classes.pop(job_class, None)
    if not classes:
        index.pop(job_class.request, None)
