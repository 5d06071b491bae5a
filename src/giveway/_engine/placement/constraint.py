"""This module defines a constraint: one rule on where a job may run, or on who may leave for it.

To add a rule, write a class like `NodeSelectors`, and have `Scenario.require` it where it applies.
"""

from collections.abc import Hashable, Sequence
from typing import ClassVar, Literal

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._model.resources import Task


class Constraint:
    """A Constraint keeps its own counts for one scenario. By default, it objects to nothing."""

    watches: ClassVar[Literal["nodes", "tasks", "jobs"]]
    """What its answers depend on. No eviction can lift the objection of one that watches nodes."""
    reaches_other_nodes = False
    """Whether a task that comes to one node, or leaves it, can change which others suit."""

    def filter(self, node: NodeInfo, task: Task) -> str | None:
        """Return why the task may not run on the node, or None if it may."""
        return None

    def score(self, node: NodeInfo, task: Task) -> int:
        """Return a penalty for the task's preferences that the node misses. 0 is the best."""
        return 0

    def add_task(self, node: NodeInfo, task: Task, times: int = 1) -> None:
        """Suppose that a task, of this job or another, has arrived. With -1, it has left."""

    def remove_job(self, job: JobInfo, times: int = 1, *, moves: bool = False) -> None:
        """Suppose that a job is evicted, perhaps to start elsewhere. With -1, it is back."""

    def spares(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        """Say whether a job has to stay, if these others are evicted too."""
        return False

    def view_of(self, node: NodeInfo) -> Hashable:
        """Return what it sees of a node, if it watches tasks. Nodes that look alike are equal."""
        return node


class NodeSelectors(Constraint):
    """NodeSelectors applies a task's selectors and a node's taints, whose answers nodes cache."""

    watches = "nodes"

    def filter(self, node: NodeInfo, task: Task) -> str | None:
        return node.node_filter.filter(task)

    def score(self, node: NodeInfo, task: Task) -> int:
        return node.node_filter.penalty(task)
