"""Waiting jobs, grouped so that a cycle looks at each kind of job once and only when it must."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator

from giveway._engine.entry import JobInfo, Rank
from giveway._engine.teams import TeamBooks
from giveway._engine.timers import Timers
from giveway._model.reasons import AwaitingTurn, Reason
from giveway._model.resources import Request


def _age(entry: JobInfo) -> tuple[float, int]:
    return entry.age


class Bucket:
    """Jobs alike in all but age. If the head cannot start, none of them can."""

    def __init__(self, line: Line, demand: Request) -> None:
        self.line = line
        self.demand = demand
        self.entries: list[JobInfo] = []
        self.reason: Reason = AwaitingTurn()
        self.aside = False
        """It cannot run as things are, so it does not count as first in its line."""
        self.tried_at_version = -1
        self.rests_long = False

    @property
    def head(self) -> JobInfo:
        """The oldest, unless another is overdue."""
        overdue = self.line.overdue
        if overdue and overdue.job.request == self.demand and self.line.bucket_of(overdue) is self:
            return overdue
        return self.entries[0]

    def contenders(self) -> Iterator[JobInfo]:
        """Those that may be overdue first: none after one that never ran."""
        for entry in self.entries:
            yield entry
            if not entry.attempts:
                return


class Line:
    """One team's waiting jobs of one tier."""

    def __init__(self, team: TeamBooks, max_overtake: float) -> None:
        self.team, self._max_overtake = team, max_overtake
        self.best: tuple[object, Rank, tuple[float, int], bool] | None = None
        """Its basis, the rank and age of its best head, and whether one completes a gang."""
        self.buckets: dict[Hashable, Bucket] = {}
        self.users: dict[str, int] = {}
        self.keeper: JobInfo | None = None
        """The overdue job that room is kept for. It stays first, even if an older job returns."""
        self.overdue: JobInfo | None = None
        self._first: JobInfo | None = None

    def bucket_of(self, entry: JobInfo) -> Bucket:
        return self.buckets[_likeness(entry)]

    def first(self) -> JobInfo | None:
        """The job that is overdue first."""
        if self._first is None:
            buckets = (bucket for bucket in self.buckets.values() if not bucket.aside)
            contenders = (entry for bucket in buckets for entry in bucket.contenders())
            self._first = min(contenders, key=self._urgency, default=None)
        return self.keeper or self._first

    def _urgency(self, entry: JobInfo) -> tuple[float, tuple[float, int]]:
        moment = entry.overdue_at(self._max_overtake)
        return math.inf if moment is None else moment, entry.age

    def reorder(self) -> None:
        self._first = self.best = None


def _likeness(entry: JobInfo) -> Hashable:
    job = entry.job
    habits = (job.time_limit, job.serving, job.may_preempt, job.completes_gang, job.replica_of)
    return (job.user, job.request, habits)


class Queue:
    """A bucket is `due` for a full attempt, `watching` for any change, or resting."""

    def __init__(self, max_overtake: float) -> None:
        self._max_overtake = max_overtake
        self.lines: dict[tuple[TeamBooks, int], Line] = {}
        self.by_demand: dict[Request, dict[Bucket, None]] = {}
        self.bucket_count = 0
        self.unpassed: dict[Request, dict[Bucket, None]] = {}
        """Buckets that may hold a job which nothing has gone past yet."""
        self.due: dict[Bucket, None] = {}
        self.watching: dict[Bucket, None] = {}
        self.rests: Timers[Bucket] = Timers()
        self.wakes: Timers[Bucket] = Timers()

    def line_of(self, entry: JobInfo) -> Line:
        return self.lines[entry.team, entry.tier]

    def bucket_of(self, entry: JobInfo) -> Bucket:
        return self.line_of(entry).bucket_of(entry)

    def buckets(self) -> Iterator[Bucket]:
        for buckets in self.by_demand.values():
            yield from buckets

    def add(self, entry: JobInfo) -> None:
        if (line := self.lines.get((entry.team, entry.tier))) is None:
            line = self.lines[entry.team, entry.tier] = Line(entry.team, self._max_overtake)
        bucket = line.buckets.get(_likeness(entry))
        if bucket is None:
            bucket = line.buckets[_likeness(entry)] = Bucket(line, entry.job.request)
            self.by_demand.setdefault(bucket.demand, {})[bucket] = None
            self.bucket_count += 1
        insort(bucket.entries, entry, key=_age)
        if not entry.spare:
            self.unpassed.setdefault(bucket.demand, {})[bucket] = None
        line.users[entry.job.user] = line.users.get(entry.job.user, 0) + 1
        if bucket.entries[0] is entry:
            line.reorder()
            self.make_due(bucket)

    def remove(self, entry: JobInfo) -> None:
        line, user = self.line_of(entry), entry.job.user
        bucket = line.bucket_of(entry)
        del bucket.entries[bisect_left(bucket.entries, entry.age, key=_age)]
        line.reorder()
        if line.overdue is entry:
            line.overdue = None
        line.users[user] -= 1
        if not line.users[user]:
            del line.users[user]
        if bucket.entries:
            self.make_due(bucket)
            return
        self._forget(bucket)
        self.mark_passed(bucket)
        self.due.pop(bucket, None)
        self.bucket_count -= 1
        del line.buckets[_likeness(entry)]
        del self.by_demand[bucket.demand][bucket]
        if not self.by_demand[bucket.demand]:
            del self.by_demand[bucket.demand]
        if not line.buckets:
            del self.lines[entry.team, entry.tier]

    def mark_passed(self, bucket: Bucket) -> None:
        alike = self.unpassed.get(bucket.demand, {})
        alike.pop(bucket, None)
        if not alike:
            self.unpassed.pop(bucket.demand, None)

    def make_due(self, bucket: Bucket) -> None:
        self._forget(bucket)
        self.due[bucket] = None

    def put_off(
        self, bucket: Bucket, version: int, rest_until: float | None, wake_at: float | None
    ) -> None:
        """Try again at `wake_at`, or when anything has changed; but not while it rests."""
        self.due.pop(bucket, None)
        bucket.tried_at_version = version
        if rest_until is None:
            self.watching[bucket] = None
        else:
            self.rests.set(bucket, rest_until)
        self.wakes.set(bucket, wake_at)

    def rouse(self, now: float, version: int) -> None:
        for bucket in list(self.wakes.pop_due(now)):
            self.make_due(bucket)
        self.watching.update(dict.fromkeys(self.rests.pop_due(now)))
        for bucket in [b for b in self.watching if b.tried_at_version != version]:
            self.make_due(bucket)

    def _forget(self, bucket: Bucket) -> None:
        bucket.rests_long = False
        self.watching.pop(bucket, None)
        self.rests.set(bucket, None)
        self.wakes.set(bucket, None)
