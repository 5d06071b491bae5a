"""This module estimates starts from the GPU time of the jobs that will be served first.

The GPUs that a job can use are one pool. Whenever there is room, the next job comes from a team
that is under its guarantee, or else from the highest tier, and in it from the team that has
borrowed the least for its weight. Every job runs to its time limit. Nodes, backfill, gated jobs and
all limits but a team's on GPUs are left out. So is preemption, except that lower tiers make way at
the outset. rough_calendar.py corrects the result for reservations and maintenance.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from giveway._engine import JobOutline
from giveway._model.resources import ALL_MODELS, UNLIMITED, Amounts
from giveway._policy.schema import Policy

_NO_LIMIT_COUNTS_AS = 86400
"""When teams and users take turns, a job with no time limit counts as this many seconds."""

_Turn = tuple[bool, int, float, float, str]
"""Whether a team's next job would borrow, its tier, the team's past borrowing, age and name."""


@dataclass(slots=True)
class _Team:
    """A _Team is one team's part of the pool, and its jobs that have yet to start."""

    guarantee: float
    limit: float
    weight: float
    waiting: list[JobOutline] = field(default_factory=list)
    """The next to start comes last."""
    used: float = 0
    borrowed: float = 0
    """The GPU time that it has had above its guarantee, divided by its weight."""
    turn: _Turn | None = None
    """None while it has no job that may start."""


def rough_waits(
    jobs: Sequence[JobOutline], policy: Policy, capacity: Amounts, models: frozenset[str]
) -> dict[str, float]:
    """Return the seconds until each job that can use these models starts, in order of starting.

    The wait is infinite for a job that is behind too many jobs with no time limit.
    """
    return dict(_Pool(jobs, policy, capacity, models).starts())


class _Pool:
    """A _Pool is the GPUs of some models, with the jobs that hold them and those that wait."""

    def __init__(
        self, jobs: Sequence[JobOutline], policy: Policy, capacity: Amounts, models: frozenset[str]
    ) -> None:
        self._policy = policy
        self._capacity = capacity
        self._models = models
        self._free: float = sum(capacity.get(model, 0) for model in models)
        self._ever_free: float = self._free
        """What is not held by jobs with no time limit."""
        self._parts = {each: self._part_here(each) for each in {job.models for job in jobs}}
        self._ends: list[tuple[float, float, str]] = []
        """A heap of when each run ends, with its GPUs and its team."""
        self._turns: list[_Turn] = []
        """A heap of the teams' turns. One that is not its team's `turn` is out of date."""

        jobs = [job for job in jobs if self._parts[job.models]]
        self._teams = self._divide_quotas({job.spec.team for job in jobs})
        top_tier = min((job.tier for job in jobs if not job.is_running), default=UNLIMITED)
        for job in jobs:
            makes_way = policy.preemption.enabled and job.borrows and job.tier > top_tier
            if job.is_running and not makes_way:
                self._hold(job, now=0)
            else:
                self._teams[job.spec.team].waiting.append(job)
        for name, team in self._teams.items():
            _put_in_turns(team.waiting)
            self._queue(name)

    def starts(self) -> Iterator[tuple[str, float]]:
        now = 0.0
        while self._turns or self._ends:
            if self._turns:
                name = self._turns[0][-1]
                team = self._teams[name]
                if team.turn is not self._turns[0]:
                    heapq.heappop(self._turns)
                    continue
                if self._has_room_for(team.waiting[-1]) or not self._ends:
                    job = team.waiting.pop()
                    self._hold(job, now)
                    self._queue(name)
                    if not job.is_running:
                        yield job.spec.id, now
                    continue
            now, gpus, name = heapq.heappop(self._ends)
            self._free += gpus
            if now == math.inf:
                self._ever_free = math.inf  # From here on, only the order is of use.
            self._teams[name].used -= gpus
            self._queue(name)

    def _has_room_for(self, job: JobOutline) -> bool:
        """Half of its GPUs will do, as smaller jobs would really fill the gaps meanwhile."""
        gpus = self._size_of(job)
        return gpus / 2 <= self._free and gpus <= self._ever_free

    def _hold(self, job: JobOutline, now: float) -> None:
        team = self._teams[job.spec.team]
        gpus = self._size_of(job)
        self._free -= gpus
        if job.time_left == math.inf:
            self._ever_free -= gpus
        team.used += gpus
        borrowed = min(gpus, max(0, team.used - team.guarantee))
        team.borrowed += borrowed * _counted_time(job) / team.weight
        heapq.heappush(self._ends, (now + job.time_left, gpus, job.spec.team))

    def _queue(self, name: str) -> None:
        """Give a team the turn of its next job, unless its limit is in the way."""
        team = self._teams[name]
        turn = None
        if team.waiting:
            job = team.waiting[-1]
            used = team.used + self._size_of(job)
            if used <= team.limit or not team.used:
                borrows = used > team.guarantee and not job.goes_first
                turn = (borrows, job.tier, team.borrowed, job.spec.ages_from, name)
        if turn != team.turn:
            team.turn = turn
            if turn:
                heapq.heappush(self._turns, turn)

    def _size_of(self, job: JobOutline) -> int:
        return round(job.gpus * self._parts[job.models])

    def _part_here(self, models: frozenset[str]) -> float:
        """A job that can use other models too is spread over them all, by their numbers."""
        if models <= self._models:
            return 1.0
        here = sum(self._capacity.get(model, 0) for model in models & self._models)
        return here / (sum(self._capacity.get(model, 0) for model in models) or 1)

    def _divide_quotas(self, names: set[str]) -> dict[str, _Team]:
        """Give each team an equal part of what its ancestors have, so that no tree is needed."""
        policy = self._policy
        sharers = Counter(each for name in names for each in policy.ancestors(name))
        guarantees = {name: self._guarantee_here(name) for name in sharers}
        unassigned = dict(guarantees)
        weight_below: dict[str | None, float] = defaultdict(float)
        for name in sharers:
            rules = policy.team(name)
            weight_below[rules.parent] += rules.weight_for(ALL_MODELS)
            if rules.parent:
                unassigned[rules.parent] -= guarantees[name]

        teams = {}
        for name in sorted(names):
            team = _Team(guarantee=0, limit=UNLIMITED, weight=1)
            teams[name] = team
            for each in policy.ancestors(name):
                rules = policy.team(each)
                team.guarantee += max(0, unassigned[each]) / sharers[each]
                team.limit = min(team.limit, self._limit_here(rules.limit) / sharers[each])
                team.weight *= rules.weight_for(ALL_MODELS)
                if rules.parent:
                    team.weight /= weight_below[rules.parent]
        return teams

    def _guarantee_here(self, name: str) -> float:
        guarantee = self._policy.guarantee(name) if name in self._policy.teams else {}
        if ALL_MODELS in guarantee:
            return guarantee[ALL_MODELS] * self._part_here(frozenset(self._capacity))
        return sum(guarantee.get(model, 0) for model in self._models)

    def _limit_here(self, limit: Amounts) -> int:
        if ALL_MODELS in limit:
            return limit[ALL_MODELS]
        return sum(limit.get(model, UNLIMITED) for model in self._models)


def _put_in_turns(jobs: list[JobOutline]) -> None:
    """Sort one team's jobs so that the next to start comes last: by tier, with users in turn.

    Within a tier, the jobs whose deadlines are near go before the others.
    """
    had: dict[tuple[int, str], float] = defaultdict(float)

    def order(job: JobOutline) -> tuple[bool, int, float, float]:
        user = (job.tier, job.spec.user)
        before = had[user]
        had[user] += job.gpus * _counted_time(job)
        return not job.goes_first, job.tier, job.urgency, before

    jobs.sort(key=lambda job: job.spec.ages_from)
    jobs.sort(key=order)
    jobs.reverse()


def _counted_time(job: JobOutline) -> float:
    return job.time_left if job.time_left < math.inf else _NO_LIMIT_COUNTS_AS
