"""This module holds the nodes' changes of MIG layout, as their annotations state them."""

from collections.abc import Mapping

from giveway._engine import mig_drain
from giveway._kube.client.informer import InformerCache, ObjectKey
from giveway._kube.objects.kinds import NODES
from giveway._kube.objects.meta import Object
from giveway._kube.stored.mig_record import MIG_CHANGE, MigRecord, parse_record
from giveway._model.resources import Node
from giveway._policy.schema import CalendarEntry

# A kubelet keeps a resource in a node's capacity for five minutes after its plugin has dropped it.
_OLD_DEVICES_LINGER_FOR = 360


class MigRecords:
    """This holds each node's record, and the drains that follow from those."""

    def __init__(self, informers: InformerCache) -> None:
        self._informers = informers
        self.by_node: dict[str, MigRecord] = {}
        self.texts: dict[str, str] = {}
        """The annotations as they were last seen. A record may be ahead of its text."""
        self.unreadable: dict[str, str] = {}
        """What is wrong with each annotation that is no record."""
        self.drains: dict[str, CalendarEntry] = {}

    def refresh(
        self, changes: Mapping[ObjectKey, Object | None], nodes: Mapping[str, Node]
    ) -> bool:
        """Take in the informers' changes, and say whether the drains have changed."""
        for kind, _, name in changes:
            if kind is NODES:
                self._update(name)
        before = self.drains
        self.drains = {}
        for name, record in self.by_node.items():
            if record.change.drains and name in nodes:
                # Naming the devices, even while there are none, spares the pods without GPUs.
                self.drains |= mig_drain(record.change, range(max(1, len(nodes[name].devices))))
        return self.drains != before

    def unsettled_nodes(self, date: float) -> list[str]:
        """Return the nodes on which GPUs that are not offered need not have failed."""
        lately = date - _OLD_DEVICES_LINGER_FOR
        asked = (record.change for record in self.by_node.values() if record.config)
        return [each.node for each in asked if not each.has_ended or each.step_at > lately]

    def _update(self, name: str) -> None:
        node = self._informers.get(NODES, "", name)
        text = node.metadata.annotations.get(MIG_CHANGE) if node else None
        if text == self.texts.get(name):
            return
        for known in (self.by_node, self.texts, self.unreadable):
            known.pop(name, None)
        if text is not None:
            self.texts[name] = text
            try:
                self.by_node[name] = parse_record(name, text)
            except ValueError as error:
                self.unreadable[name] = str(error).rstrip(".")
