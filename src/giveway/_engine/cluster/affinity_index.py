"""This module indexes tasks by their labels, so that pod affinity need not look at every task."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TypeVar

from giveway._engine.cluster.node_info import NodeInfo
from giveway._model.constraints import Constraints, Labels, PodAffinityTerm, selects

K = TypeVar("K")


@lru_cache(maxsize=1 << 16)
def term_selects(term: PodAffinityTerm, labels: Labels) -> bool:
    return selects((term.requirements,), dict(labels))


class AffinityIndex:
    """An AffinityIndex counts the tasks on each node, by their labels and their anti-affinity."""

    def __init__(self) -> None:
        self._by_labels: dict[Labels, dict[NodeInfo, int]] = {}
        self.by_anti_affinity: dict[PodAffinityTerm, dict[NodeInfo, int]] = {}

    def count(self, node: NodeInfo, constraints: Constraints, change: int) -> None:
        """Count a task that arrives on the node (+1), or leaves it (-1)."""
        _count(self._by_labels, constraints.labels, node, change)
        for term in constraints.anti_affinity:
            _count(self.by_anti_affinity, term, node, change)

    def selected_by(self, term: PodAffinityTerm) -> Iterator[tuple[NodeInfo, int]]:
        """Yield nodes with a count of tasks that the term selects. A node may come again."""
        for labels, counts in self._by_labels.items():
            if term_selects(term, labels):
                yield from counts.items()


def _count(index: dict[K, dict[NodeInfo, int]], key: K, node: NodeInfo, change: int) -> None:
    counts = index.setdefault(key, {})
    counts[node] = counts.get(node, 0) + change
    if not counts[node]:
        del counts[node]
    if not counts:
        del index[key]
