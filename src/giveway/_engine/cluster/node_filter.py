"""This module filters and scores one node for a task, by labels and taints alone."""

from giveway._model.constraints import NODE_NAME, WHOLE_CLUSTER, NodeRequirements, selects
from giveway._model.resources import Node, Task

_MOST_ANSWERS_CACHED = 64
_NO_REQUIREMENTS = NodeRequirements()
_PENALTY_OF_A_TAINT = 300


class NodeFilter:
    """A NodeFilter says whether a node suits a task, however full the node is."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.labels = {**dict(node.labels), NODE_NAME: node.name, WHOLE_CLUSTER: ""}
        self._takes_anything = not node.taints and not node.unschedulable
        self._answers: dict[NodeRequirements, str | None] = {}

    def filter(self, task: Task) -> str | None:
        """Return why the task may not run on the node, or None if it may."""
        constraints = task.constraints
        if constraints is None and self._takes_anything:
            return None
        if self._node.unschedulable:
            return self._node.unschedulable
        return self.filter_by(constraints.nodes if constraints else _NO_REQUIREMENTS)

    def filter_by(self, requirements: NodeRequirements) -> str | None:
        if requirements not in self._answers:
            if len(self._answers) >= _MOST_ANSWERS_CACHED:
                self._answers.clear()
            self._answers[requirements] = self._find_objection(requirements)
        return self._answers[requirements]

    def _find_objection(self, requirements: NodeRequirements) -> str | None:
        for objection, selector in requirements.selectors:
            if not selects(selector, self.labels):
                return objection
        for taint in self._node.taints:
            if not taint.only_discourages and not requirements.tolerates(taint):
                return f"taint {taint.key}"
        return None

    def penalty(self, task: Task) -> int:
        """Return a penalty for the task's preferences that the node misses. 0 is the best."""
        constraints = task.constraints
        if constraints is None or (self._takes_anything and not constraints.preferred_nodes):
            return 0
        penalty = 0
        for weight, selector in constraints.preferred_nodes:
            if not selects(selector, self.labels):
                penalty += weight
        for taint in self._node.taints:
            if not constraints.nodes.tolerates(taint):
                penalty += _PENALTY_OF_A_TAINT
        return penalty
