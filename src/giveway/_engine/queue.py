"""This module holds the waiting jobs, grouped so that a cycle tries only those that it must.

Jobs that are alike form a JobClass, and only one of a class is tried. A class is either *active*,
and so is tried in the next pass, or asleep under a Refusal, which names what will wake it.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from giveway._engine.base.backoff import AFTER_A_REFUSAL
from giveway._engine.base.changes import Obstacle, Refusal
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.limit import Limit
from giveway._engine.base.rank import BEST_RANK, Rank
from giveway._engine.base.team import Team
from giveway._engine.base.timers import Timers, earliest
from giveway._model.reasons import AwaitingTurn, BehindDeadline, Reason
from giveway._model.resources import Request
from giveway._policy.schema import Preemption

_SHORTEST_PAUSE = 10
_NOT_TRIED = Refusal(AwaitingTurn())
_age = attrgetter("age")
_starvation_order = attrgetter("overtaken_since", "age")


class Group(NamedTuple):
    """A Group stands for the sleeping classes, of all teams, to which the same offers are made."""

    request: Request
    rank: Rank
    completes_gang: bool


class JobClass:
    """A JobClass holds one team's waiting jobs with the same request, tier and limits."""

    # These are as of its last try.
    refusal = _NOT_TRIED
    rank = BEST_RANK
    group: Group
    models: frozenset[str] = frozenset()
    borrowed_until = -math.inf
    """When it last stopped being a borrower."""
    failures = 0
    backoff_until = -math.inf
    explained_again: tuple[Refusal, Reason] | None = None
    """A refusal whose reason had ceased to be true, and what has been shown in its place."""

    def __init__(self, team_queue: TeamQueue, signature: Hashable, first: JobInfo) -> None:
        self.team_queue = team_queue
        self.signature = signature
        self.request = first.spec.request
        self.limits = first.limits
        self.start_by = first.start_by
        self.head = first
        """The job that was last tried for the class."""
        self.by_user: dict[str, list[JobInfo]] = {}
        """Each user's jobs. The oldest comes first, as it does in the next list."""
        self.not_overtaken: list[JobInfo] = []
        self.overtaken: list[JobInfo] = []
        """The first to starve comes first."""

    def __len__(self) -> int:
        return len(self.not_overtaken) + len(self.overtaken)

    def __iter__(self) -> Iterator[JobInfo]:
        return heapq.merge(*self.by_user.values(), key=_age)


Groups = defaultdict[Group, dict[JobClass, Team]]
"""The sleeping classes of each group, with their teams."""


class TeamQueue:
    """A TeamQueue holds one team's waiting jobs of one tier. At most one of them is starving."""

    def __init__(self, team: Team, tier: int) -> None:
        self.team = team
        self.tier = tier
        self.classes: dict[Hashable, JobClass] = {}
        """By signature."""
        self.starving: JobInfo | None = None
        self.jobs_by_user: dict[str, int] = {}
        self.urgent: list[JobClass] = []
        """The classes whose deadlines are near, the one with the earliest latest start first."""

    def first_to_starve(self) -> JobInfo | None:
        admissible = (each for each in self.classes.values() if each.refusal.may_starve)
        firsts = (each.overtaken[0] for each in admissible if each.overtaken)
        return min(firsts, key=_starvation_order, default=None)


class Queue:
    """The Queue holds every waiting job, and indexes the classes by what would wake them."""

    def __init__(self, rules: Preemption, *, has_calendar: bool) -> None:
        self._rules = rules
        self.has_calendar = has_calendar
        """Whether jobs are told apart by all that decides if they could leave GPUs in time."""
        self.class_of: dict[JobInfo, JobClass] = {}
        self.by_tree: dict[Team, dict[tuple[Team, int], TeamQueue]] = defaultdict(dict)
        """Every team queue, by its team's root, and then by its team and tier."""
        self.active: dict[JobClass, None] = {}
        self.asleep: Groups = defaultdict(dict)
        self.with_affinity: Groups = defaultdict(dict)
        """Those of them for which another job's arrival could make a node suitable."""
        self.short_of_gpus: Groups = defaultdict(dict)
        self.not_overtaken: Groups = defaultdict(dict)
        """Those that hold a job which nothing has overtaken yet."""
        self.by_limit: dict[Limit, dict[JobClass, None]] = defaultdict(dict)
        """Those whose refusals say which limits they have reached, under each of their limits."""
        self.urgent_teams: dict[Team, dict[JobClass, None]] = defaultdict(dict)
        """Each team's classes whose deadlines are near, in any tier."""
        self.behind_deadlines: dict[JobClass, None] = {}
        """The classes that are held back for those."""
        self.wake_ups: Timers[JobClass | TeamQueue] = Timers()
        """When each class is to be tried again, and when a job of each team queue will starve."""
        self._by_obstacle: dict[Obstacle, dict[JobClass, None]] = defaultdict(dict)
        self._unchanged: dict[JobClass, None] = {}
        """The classes since whose refusal nothing at all has changed."""

    def classes(self) -> Iterator[JobClass]:
        for team_queues in self.by_tree.values():
            for team_queue in team_queues.values():
                yield from team_queue.classes.values()

    def classes_of(self, team: Team, tier: int) -> Iterable[JobClass]:
        team_queue = self.by_tree.get(team.root, {}).get((team, tier))
        return team_queue.classes.values() if team_queue else ()

    # Jobs.

    def add(self, job: JobInfo) -> None:
        team_queues = self.by_tree[job.team.root]
        team_queue = team_queues.get((job.team, job.tier))
        if team_queue is None:
            team_queue = team_queues[job.team, job.tier] = TeamQueue(job.team, job.tier)
        signature = self._signature(job)
        job_class = team_queue.classes.get(signature)
        if job_class is None:
            job_class = team_queue.classes[signature] = JobClass(team_queue, signature, job)
            if job.start_by < math.inf:
                insort(team_queue.urgent, job_class, key=attrgetter("start_by"))
                self.urgent_teams[job.team][job_class] = None
        self.class_of[job] = job_class
        team_queue.jobs_by_user[job.spec.user] = team_queue.jobs_by_user.get(job.spec.user, 0) + 1

        own = job_class.by_user.setdefault(job.spec.user, [])
        insort(own, job, key=_age)
        self._list(job_class, job)
        if own[0] is job:
            self.activate(job_class)
        elif job_class not in self.active:
            self.not_overtaken[job_class.group][job_class] = job.team

    def _signature(self, job: JobInfo) -> Hashable:
        """Return all that decides whether a job can start, besides its team, tier and age."""
        spec = job.spec
        return (
            spec.request,
            spec.time_limit,
            spec.serving,
            spec.may_preempt,
            spec.completes_gang,
            spec.replica_of,
            job.loses_no_work,
            job.head_start_left(self._rules) > 0,
            job.limits,
            job.start_by,
            self._ways_to_leave(job) if self.has_calendar else None,
        )

    def _ways_to_leave(self, job: JobInfo) -> Hashable:
        spec = job.spec
        stats = job.progress.checkpoints
        may_be_stopped = spec.preemptible, spec.comes_back, bool(spec.disruption_budgets)
        times = spec.grace, spec.time_to_exit, job.progress.time_used, stats.took
        return may_be_stopped, times, stats.failed_at_notice

    def remove(self, job: JobInfo) -> None:
        job_class = self.class_of.pop(job)
        team_queue = job_class.team_queue
        if others := team_queue.jobs_by_user.pop(job.spec.user) - 1:
            team_queue.jobs_by_user[job.spec.user] = others
        own = job_class.by_user[job.spec.user]
        del own[bisect_left(own, job.age, key=_age)]
        if not own:
            del job_class.by_user[job.spec.user]
        self._unlist(job_class, job)
        self.activate(job_class)
        if not job_class.by_user:
            del self.active[job_class]
            del team_queue.classes[job_class.signature]
            if job_class.start_by < math.inf:
                team_queue.urgent.remove(job_class)
                _unfile(self.urgent_teams, job.team, job_class)
                self.activate_behind_deadlines()
        if job.overtaken_since is not None:
            self._watch_for_starvation(team_queue)
        if not team_queue.classes:
            _unfile(self.by_tree, job.team.root, (job.team, job.tier))

    def _list(self, job_class: JobClass, job: JobInfo) -> None:
        if job.overtaken_since is None:
            insort(job_class.not_overtaken, job, key=_age)
            return
        insort(job_class.overtaken, job, key=_starvation_order)
        if job_class.overtaken[0] is job:
            self._watch_for_starvation(job_class.team_queue)

    def _unlist(self, job_class: JobClass, job: JobInfo) -> None:
        if job.overtaken_since is None:
            jobs, key = job_class.not_overtaken, _age
        else:
            jobs, key = job_class.overtaken, _starvation_order
        del jobs[bisect_left(jobs, key(job), key=key)]

    # Starvation.

    def mark_overtaken(self, job: JobInfo, since: float) -> None:
        job_class = self.class_of[job]
        self._unlist(job_class, job)
        job.overtaken_since = since
        self._list(job_class, job)
        if not (job_class.not_overtaken or job_class in self.active):
            _unfile(self.not_overtaken, job_class.group, job_class)

    def _watch_for_starvation(self, team_queue: TeamQueue) -> None:
        job_class = self.class_of.get(team_queue.starving) if team_queue.starving else None
        if job_class is None or not job_class.refusal.may_starve:
            team_queue.starving = None
            first = team_queue.first_to_starve()
            self.wake_ups.set(team_queue, first.starving_at(self._rules) if first else None)

    # Sleeping and waking.

    def refuse(self, job_class: JobClass, refusal: Refusal, now: float, *, backs_off: bool) -> None:
        """Put an active class to sleep."""
        del self.active[job_class]
        could_starve = job_class.refusal.may_starve
        job_class.refusal = refusal
        if could_starve != refusal.may_starve:
            self._watch_for_starvation(job_class.team_queue)
            self.activate_behind_deadlines()
        if isinstance(refusal.reason, BehindDeadline):
            self.behind_deadlines[job_class] = None
        job_class.backoff_until = refusal.postponed_until or now
        if backs_off and refusal.postponed_until is None:
            job_class.failures += 1
            pause = AFTER_A_REFUSAL.after(job_class.failures)
            if (patience := self._rules.patience) is not None:
                # No pause carries a job past its patience, or lasts longer than that afterwards.
                left = job_class.head.waiting_since + patience - now
                pause = min(pause, left if left > 0 else max(patience, _SHORTEST_PAUSE))
            job_class.backoff_until = math.ceil(now + pause)

        wake_at = earliest(refusal.try_again_at, refusal.postponed_until)
        if refusal.victim_ready_at is not None:
            wake_at = earliest(wake_at, max(refusal.victim_ready_at, job_class.backoff_until))
        self.wake_ups.set(job_class, wake_at)
        if not refusal.inadmissible or job_class.head.is_replica:
            self._unchanged[job_class] = None
        for obstacle in refusal.obstacles:
            self._by_obstacle[obstacle][job_class] = None
        for limit in job_class.limits if refusal.limits_reached else ():
            self.by_limit[limit][job_class] = None
        head = job_class.head
        group = job_class.group = Group(job_class.request, job_class.rank, head.spec.completes_gang)
        if refusal.short_of_gpus:
            self.short_of_gpus[group][job_class] = head.team
        if refusal.at_user_limit:
            return  # It has no use for free GPUs.
        self.asleep[group][job_class] = head.team
        if job_class.request.has_pod_affinity:
            self.with_affinity[group][job_class] = head.team
        if job_class.not_overtaken and refusal.may_starve:
            self.not_overtaken[group][job_class] = head.team

    def activate(self, job_class: JobClass) -> None:
        if job_class in self.active:
            return
        self.active[job_class] = None
        if job_class.refusal is _NOT_TRIED:
            return
        self.wake_ups.set(job_class, None)
        self._unchanged.pop(job_class, None)
        self.behind_deadlines.pop(job_class, None)
        for obstacle in job_class.refusal.obstacles:
            _unfile(self._by_obstacle, obstacle, job_class)
        for limit in job_class.limits:
            _unfile(self.by_limit, limit, job_class)
        for index in (self.asleep, self.with_affinity, self.short_of_gpus, self.not_overtaken):
            if index:
                _unfile(index, job_class.group, job_class)

    def activate_all(self) -> None:
        for job_class in self.classes():
            self.activate(job_class)

    def activate_behind_deadlines(self) -> None:
        for job_class in list(self.behind_deadlines):
            self.activate(job_class)

    def activate_due(self, now: float) -> None:
        for due in self.wake_ups.pop_due(now):
            if isinstance(due, JobClass):
                self.activate(due)
            elif first := due.first_to_starve():
                due.starving = first
                self.activate(self.class_of[first])

    def note_change(self, now: float, obstacles: Iterable[Obstacle]) -> None:
        """Wake the classes that named these obstacles, and the rest as their back-offs end."""
        for obstacle in obstacles:
            for job_class in list(self._by_obstacle.get(obstacle, ())):
                self.activate(job_class)
        for job_class in self._unchanged:
            moment = max(now, job_class.backoff_until)
            self.wake_ups.set(job_class, earliest(moment, job_class.refusal.try_again_at))
        self._unchanged.clear()


def _unfile(index: dict[Any, dict[Any, Any]], key: Hashable, member: Hashable) -> None:
    if members := index.get(key):
        members.pop(member, None)
        if not members:
            del index[key]
