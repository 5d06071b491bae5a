"""Whether a node suits a part, however full it is."""

from giveway._model.constraints import NODE_NAME, WHOLE_CLUSTER, NodeRule, selects
from giveway._model.resources import Node, Part

_LARGEST_MEMO = 64
_NO_RULE = NodeRule()
_TAINT_WEIGHT = 300


class Eligibility:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.labels = {**dict(node.labels), NODE_NAME: node.name, WHOLE_CLUSTER: ""}
        self._plain = not node.taints and not node.closed
        self._memo: dict[NodeRule, str | None] = {}

    def objection(self, part: Part) -> str | None:
        if part.terms is None and self._plain:
            return None
        return self._node.closed or self.objection_by(part.terms.nodes if part.terms else _NO_RULE)

    def objection_by(self, rule: NodeRule) -> str | None:
        if rule not in self._memo:
            if len(self._memo) >= _LARGEST_MEMO:
                self._memo.clear()
            self._memo[rule] = self._find_objection(rule)
        return self._memo[rule]

    def _find_objection(self, rule: NodeRule) -> str | None:
        for what, selector in rule.selectors:
            if not selects(selector, self.labels):
                return what
        for taint in self._node.taints:
            if not taint.only_discourages and not rule.tolerates(taint):
                return f"taint {taint.key}"
        return None

    def dislike(self, part: Part) -> int:
        terms = part.terms
        if terms is None or (self._plain and not terms.liked_nodes):
            return 0
        missed = (w for w, selector in terms.liked_nodes if not selects(selector, self.labels))
        taints = sum(not terms.nodes.tolerates(taint) for taint in self._node.taints)
        return sum(missed) + _TAINT_WEIGHT * taints
