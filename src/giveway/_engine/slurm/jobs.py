"""This module describes a job as Slurm knows it."""

import math
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from giveway._engine.cluster.resources import largest_first
from giveway._engine.partition import Partition
from giveway._model.job import Job
from giveway._model.resources import Placement, Request, Task

NodeSet = int
"""Some nodes, as a bitmap in which each has the bit of its position in the fleet."""
ALL_NODES: NodeSet = -1

_YEAR = 365 * 86400


class Need(NamedTuple):
    """A Need is what a job must find on one node, and whom it may preempt to get that."""

    tasks: tuple[Task, ...]
    models: tuple[str, ...]
    preempts: frozenset[str]
    """The QOS of the jobs that it may preempt."""


@dataclass(frozen=True, eq=False, slots=True)
class Shape:
    """A Shape is all that decides where a job could run. Jobs that are alike share one."""

    needs: tuple[Need, ...]
    counts: tuple[int, ...]
    """On how many nodes it has each need."""
    topology: str | None
    """The label of which all of its nodes must have one value."""


def shape_of(request: Request, preempts: frozenset[str], empty_fleet: Partition) -> Shape:
    """Pods that may share a node become a job of as few nodes as hold them."""
    parts: list[tuple[Task, ...]]
    if request.one_per_node:
        parts = [(task,) for task in largest_first(request)]
    else:
        by_node: dict[str, tuple[Task, ...]] = {}
        for binding in empty_fleet.place(request) or ():
            by_node[binding.node] = (*by_node.get(binding.node, ()), binding.task)
        parts = list(by_node.values())
    counts = Counter(Need(tasks, request.models, preempts) for tasks in parts)
    topology = request.topology.required if request.topology else None
    return Shape(tuple(counts), tuple(counts.values()), topology)


class Notice(Enum):
    """This says why a running job has been told to stop."""

    PREEMPTED = auto()
    TIME_LIMIT = auto()


@dataclass(eq=False, slots=True)
class SlurmJob:
    """A SlurmJob is a job that waits or runs, with what Slurm keeps about it."""

    spec: Job
    number: int
    """Its place in the order of arrival, like Slurm's job id."""
    qos: str
    """The name of the tier that it runs in."""
    qos_priority: int
    shape: Shape
    submitted_at: float
    """A requeue sets this anew, and `eligible_at` too, so the job loses its age."""
    eligible_at: float
    priority: int = 0
    last_preempted_others: float = -math.inf
    awaited_nodes: NodeSet = 0
    """The nodes that it last preempted others for."""

    attempt: int = 0
    started_at: float = -math.inf
    placement: Placement = ()
    nodes: NodeSet = 0
    ends_by: float = math.inf
    """When its time limit or its grace runs out. Slurm does not know when it will really end."""
    is_exempt: bool = False
    """Whether its run is too new to be preempted."""
    notice: Notice | None = None

    @property
    def planned_time(self) -> float:
        """How long backfill takes it to run: its limit in whole minutes, or with none a year."""
        limit = self.spec.time_limit
        return math.ceil(limit / 60) * 60 if limit else _YEAR

    def gives_way_to(self, need: Need) -> bool:
        """A site would put a job that cannot start again in a QOS that nothing preempts."""
        return self.qos in need.preempts and self.spec.preemptible and not self.is_exempt
