"""This module keeps the means by which the nodes hand out cards, and finds those open to a pod."""

from collections.abc import Collection
from typing import NamedTuple

from giveway._kube.client.informer import Lister
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.shares.means import Means, means_on, of_models, with_classes
from giveway._model.constraints import NODE_NAME, NodeRequirements, Taint, selects
from giveway._model.resources import Node

MEANS_KEY = (Kind("means of the fleet", Object), "", "")
"""No cluster has this object. A pod reads it if what it asks for depends on the fleet."""

_MOST_ANSWERS_CACHED = 1000


class _NodeMeans(NamedTuple):
    """These are a node's means, with all that decides whether a pod may go there."""

    means: frozenset[Means]
    labels: dict[str, str]
    taints: list[Taint]

    def admits(self, requirements: NodeRequirements) -> bool:
        is_selected = all(selects(each, self.labels) for _, each in requirements.selectors)
        return is_selected and all(map(requirements.tolerates, self.taints))


class FleetMeans:
    """A node is looked at only when someone asks, and again only once it has changed."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._by_node: dict[str, _NodeMeans] = {}
        self._stale: dict[str, Node | None] = {}
        self._answers: dict[NodeRequirements | None, frozenset[Means]] = {}
        self._has_changed = False

    def note_node(self, name: str, node: Node | None) -> None:
        self._stale[name] = node

    def take_change(self) -> bool:
        """Say whether any answer may have changed since this was last asked."""
        self._refresh()
        has_changed, self._has_changed = self._has_changed, False
        return has_changed

    def find(
        self, lister: Lister, nodes: NodeRequirements | None = None, models: Collection[str] = ()
    ) -> list[Means]:
        """Return the means of these nodes and models, or of all."""
        lister.keys_read.add(MEANS_KEY)
        self._refresh()
        if nodes not in self._answers:
            if len(self._answers) >= _MOST_ANSWERS_CACHED:
                self._answers.clear()
            admitting = (each for each in self._by_node.values() if not nodes or each.admits(nodes))
            self._answers[nodes] = frozenset().union(*{each.means for each in admitting})
        return of_models(set(with_classes(self._answers[nodes], lister)), models)

    def _refresh(self) -> None:
        while self._stale:
            name, node = self._stale.popitem()
            old = self._by_node.pop(name, None)
            if node and node.devices:
                # A cordon or an outage passes, and is no reason to ask for something else.
                taints = [t for t in node.taints if not (t.only_discourages or t.is_an_outage)]
                labels = dict(node.labels) | {NODE_NAME: name}
                self._by_node[name] = _NodeMeans(means_on(node, self._inventory), labels, taints)
            if self._by_node.get(name) != old:
                self._answers.clear()
                self._has_changed = True
