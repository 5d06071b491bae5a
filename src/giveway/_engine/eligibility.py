"""Whether a node suits a part, however full it is."""

from giveway._model.constraints import NODE_NAME, WHOLE_CLUSTER, NodeRequirements, selects
from giveway._model.resources import Node, Task

_LARGEST_MEMO = 64
_NO_RULE = NodeRequirements()
_TAINT_WEIGHT = 300


class NodeFilter:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.labels = {**dict(node.labels), NODE_NAME: node.name, WHOLE_CLUSTER: ""}
        self._plain = not node.taints and not node.unschedulable
        self._memo: dict[NodeRequirements, str | None] = {}

    def filter(self, part: Task) -> str | None:
        if part.constraints is None and self._plain:
            return None
        return self._node.unschedulable or self.objection_by(
            part.constraints.nodes if part.constraints else _NO_RULE
        )

    def objection_by(self, rule: NodeRequirements) -> str | None:
        if rule not in self._memo:
            if len(self._memo) >= _LARGEST_MEMO:
                self._memo.clear()
            self._memo[rule] = self._find_objection(rule)
        return self._memo[rule]

    def _find_objection(self, rule: NodeRequirements) -> str | None:
        for what, selector in rule.selectors:
            if not selects(selector, self.labels):
                return what
        for taint in self._node.taints:
            if not taint.only_discourages and not rule.tolerates(taint):
                return f"taint {taint.key}"
        return None

    def score(self, part: Task) -> int:
        terms = part.constraints
        if terms is None or (self._plain and not terms.preferred_nodes):
            return 0
        missed = (w for w, selector in terms.preferred_nodes if not selects(selector, self.labels))
        taints = sum(not terms.nodes.tolerates(taint) for taint in self._node.taints)
        return sum(missed) + _TAINT_WEIGHT * taints
