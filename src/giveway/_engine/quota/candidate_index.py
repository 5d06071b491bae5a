"""This module indexes the placed jobs, so that a search for victims need look at only a few.

It sums the GPUs that each kind of job could take, and holds a table from which NumPy bounds the
cost of every node at once. A row is filled in only when a search needs it, since most jobs come
and go between two searches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team


class Columns(NamedTuple):
    """Columns are the fields of one job on one node, or arrays of them for many."""

    rank: Any
    """As `Rank.number`. It is -1 in a row that is not in use, which outranks everything."""
    tier: Any
    team: Any
    root: Any
    node: Any
    gpus_here: Any
    gpus: Any
    nodes: Any
    serial: Any
    started_at: Any
    gone_by: Any
    saves: Any
    """Whether it saves on notice."""
    saves_within_a_turn: Any
    no_return_cost: Any
    last_resort_cost: Any
    # These are the fields of a Loss that is no more than its cost.
    fixed: Any
    rate: Any
    since: Any
    interval: Any


_TYPES = {
    **dict.fromkeys(["rank", "tier", "root"], np.int32),
    **dict.fromkeys(["team", "node"], np.intp),
    **dict.fromkeys(["saves", "saves_within_a_turn"], np.bool_),
}


class CandidateIndex:
    """The CandidateIndex holds every placed job. Its sums count those that could be preempted."""

    def __init__(self, tiers: int) -> None:
        self.replica_gpus = 0
        self.borrowing_gpus = [0] * tiers
        self.borrowing: list[dict[Team, int]] = [{} for _ in range(tiers)]
        """For each tier, the teams that borrow in it, and how much."""
        self.guaranteed: dict[Team, list[int]] = defaultdict(lambda: [0] * tiers)
        """For each tree of teams, the GPUs that its guarantees cover, by tier."""
        self.jobs: list[JobInfo | None] = []
        """The job of each row."""
        self._columns = Columns(*(np.empty(0, _TYPES.get(name, float)) for name in Columns._fields))
        self._rows_of: dict[JobInfo, list[int]] = {}
        self._unused_rows: list[int] = []
        self._without_rows: dict[JobInfo, None] = {}
        self._counted: set[JobInfo] = set()

    def add(self, job: JobInfo) -> None:
        self._without_rows[job] = None
        if not job.never_a_victim:
            self._counted.add(job)
            self._count(job, +1)

    def remove(self, job: JobInfo) -> None:
        self.forget_rows(job)
        del self._without_rows[job]
        if job in self._counted:
            self._counted.remove(job)
            self._count(job, -1)

    def _count(self, job: JobInfo, change: int) -> None:
        # A job with no GPUs counts a little, so that a sum says whether there are any jobs.
        gpus = change * (job.gpus or 1)
        if job.is_replica:
            self.replica_gpus += gpus
        elif job.guarantor:
            self.guaranteed[job.team.root][job.tier] += gpus
        else:
            self.borrowing_gpus[job.tier] += gpus
            by_team = self.borrowing[job.tier]
            by_team[job.team] = by_team.get(job.team, 0) + gpus
            if not by_team[job.team]:
                del by_team[job.team]

    def gpus_of_equals(self, job: JobInfo, *, borrows: bool) -> int:
        """Return no less than what a job's equals hold, with its team's guaranteed jobs."""
        own = sum(self.guaranteed[job.team.root][job.tier :])
        if borrows:
            return own + self.borrowing_gpus[job.tier]
        return own + sum(by_tier[job.tier] for by_tier in self.guaranteed.values())

    def forget_rows(self, job: JobInfo) -> None:
        """Call this when a job starts, or when preempting it would cost more or less."""
        if rows := self._rows_of.pop(job, None):
            for row in rows:
                self._columns.rank[row] = -1
                self.jobs[row] = None
            self._unused_rows += rows
            self._without_rows[job] = None

    def columns(self, rows_of: Callable[[JobInfo], Iterable[Columns]]) -> Columns:
        """Bring the table up to date, and return it."""
        for job in self._without_rows:
            rows = self._rows_of[job] = []
            for values in rows_of(job):
                if not self._unused_rows:
                    self._grow()
                rows.append(row := self._unused_rows.pop())
                self.jobs[row] = job
                for column, value in zip(self._columns, values, strict=True):
                    column[row] = value
        self._without_rows.clear()
        return self._columns

    def _grow(self) -> None:
        size = len(self.jobs)
        more = size // 8 + 16
        self._columns = Columns(*(np.pad(column, (0, more)) for column in self._columns))
        self._columns.rank[size:] = -1
        self.jobs += [None] * more
        self._unused_rows += range(size, size + more)
