"""This module keeps nodes for the jobs that cannot start yet, as sched/backfill does.

Each pass begins with an empty plan. A job may start out of turn only on nodes that are not kept
for another before its own time limit is over. Nodes are kept whole, however little a job needs.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict

from giveway._engine.slurm.defaults import BACKFILL_RESOLUTION, BACKFILL_WINDOW
from giveway._engine.slurm.jobs import ALL_NODES, NodeSet, Shape, SlurmJob
from giveway._engine.slurm.nodes import Nodes, union


class Plan:
    """A Plan says which nodes one pass has not kept for a job, at each time from now on."""

    def __init__(self, fleet: Nodes, now: float) -> None:
        self._fleet = fleet
        self._now = now
        self._begins = [now]
        self._open = [ALL_NODES]
        """The nodes that are open from each of `_begins` until the next."""
        # A pass only ever takes room away, so what has failed once need not be tried again.
        self._cannot_start: set[tuple[Shape, NodeSet]] = set()
        self._shortest_unplanned: dict[Shape, float] = {}

    def open_to(self, job: SlurmJob, start: float) -> NodeSet:
        """Return the nodes that a job could have from then until its time limit."""
        first = bisect_right(self._begins, start) - 1
        nodes = ALL_NODES
        for each in self._open[first : bisect_right(self._begins, start + job.planned_time)]:
            nodes &= each
        return nodes

    def could_start(self, job: SlurmJob) -> bool:
        """Say whether a job could start now, if need be by preempting."""
        shape, allowed = job.shape, self.open_to(job, self._now)
        if (shape, allowed) in self._cannot_start:
            return False
        usable = [outlook.now for outlook in self._fleet.outlooks(shape)]
        if self._fleet.select(shape, usable, allowed):
            return True
        self._cannot_start.add((shape, allowed))
        return False

    def keep_earliest(self, job: SlurmJob) -> None:
        """Keep the nodes on which a job could start soonest, if that is within the window."""
        shape = job.shape
        if job.planned_time >= self._shortest_unplanned.get(shape, math.inf):
            return
        outlooks = self._fleet.outlooks(shape)
        usable = [outlook.now for outlook in outlooks]
        freed_at: dict[float, list[tuple[int, int]]] = defaultdict(list)
        for need, outlook in enumerate(outlooks):
            for position, moment in outlook.later.items():
                freed_at[max(moment, self._now)].append((need, position))
        for start in sorted({*freed_at, *self._begins}):
            if start > self._now + BACKFILL_WINDOW:
                break
            for need, position in freed_at.get(start, ()):
                usable[need] |= 1 << position
            # This is a quick test, which most moments fail.
            open_then = self._open[bisect_right(self._begins, start) - 1]
            if (usable[0] & open_then).bit_count() < shape.counts[0]:
                continue
            if chosen := self._fleet.select(shape, usable, self.open_to(job, start)):
                self.keep(job, union(chosen), start)
                return
        self._shortest_unplanned[shape] = job.planned_time

    def keep(self, job: SlurmJob, nodes: NodeSet, start: float) -> None:
        first = self._divide_at(start)
        for index in range(first, self._divide_at(start + job.planned_time)):
            self._open[index] &= ~nodes

    def _divide_at(self, moment: float) -> int:
        """Return the index of the span that begins at a moment, once that is rounded down."""
        moment = max(self._now, moment - moment % BACKFILL_RESOLUTION)
        index = bisect_left(self._begins, moment)
        if self._begins[index : index + 1] != [moment]:
            self._begins.insert(index, moment)
            self._open.insert(index, self._open[index - 1])
        return index
