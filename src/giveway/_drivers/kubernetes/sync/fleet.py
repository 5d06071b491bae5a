"""Nodes and disruption budgets, as the engine is told of them."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from giveway._drivers.kubernetes.sync.pod_parser import PodParser
from giveway._kube.client.informer import InformerCache, ObjectKey
from giveway._kube.objects import storage
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import NODES
from giveway._kube.objects.meta import Object
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.translate.disruption_budgets import OVERLAP
from giveway._kube.translate.resources import node_of
from giveway._kube.translate.volume_supply import VolumeSupply
from giveway._model.events import DisruptionBudgetChanged, Event, NodeChanged, NodeRemoved
from giveway._model.resources import Node
from giveway._protocol.units import show_duration

log = logging.getLogger(__name__)

_MOST_REJECTIONS = 3
_REJECTIONS_COUNT_FOR = _SET_ASIDE_FOR = 600.0
_SET_ASIDE = "set aside, as its kubelet keeps rejecting pods"


class FleetNews(NamedTuple):
    """`first` go to the engine before the news of jobs, and `last` after it.

    The pods on `remade` nodes have to be entered again, and with `all_stale` every pod does.
    """

    first: list[Event]
    last: list[Event]
    remade: set[str]
    all_stale: bool


def was_rejected(pod: Pod) -> bool:
    """Whether a kubelet refused to admit the pod."""
    status = pod.status
    by_reason = status.reason.startswith("OutOf") or status.reason == "UnexpectedAdmissionError"
    return status.phase == "Failed" and (by_reason or status.message.startswith("Pod was rejected"))


class Fleet:
    def __init__(self, mirror: InformerCache, describer: PodParser) -> None:
        self._mirror, self._describer = mirror, describer
        self.nodes: dict[str, Node] = {}
        self.set_aside: dict[str, float] = {}
        self._rejections: dict[str, list[float]] = {}
        self._stale: set[str] = set()
        self._unsent: list[Event] = [DisruptionBudgetChanged(OVERLAP, 0)]

    def note_rejection(self, node: str, now: float) -> None:
        recent = [at for at in self._rejections.get(node, ()) if now - at < _REJECTIONS_COUNT_FOR]
        self._rejections[node] = [*recent, now]
        if len(recent) + 1 >= _MOST_REJECTIONS:
            log.warning("node %s is %s, for %s", node, _SET_ASIDE, show_duration(_SET_ASIDE_FOR))
            self.set_aside[node] = now + _SET_ASIDE_FOR
            self._stale.add(node)

    def take(self, changes: Mapping[ObjectKey, Object | None], now: float) -> FleetNews:
        first, self._unsent = self._unsent, []
        storage_changed = False
        for kind, namespace, name in changes:
            storage_changed |= kind in (storage.VOLUMES, storage.CSI_NODES)
            if kind is NODES:
                self._stale.add(name)
            elif kind is DISRUPTION_BUDGETS:
                budget = self._mirror.get(DISRUPTION_BUDGETS, namespace, name)
                first.append(
                    DisruptionBudgetChanged(
                        f"{namespace}/{name}", budget.allowed if budget else None
                    )
                )
        for name in [name for name, until in self.set_aside.items() if until <= now]:
            del self.set_aside[name]
            self._stale.add(name)
        news = FleetNews(first, [], set(), storage_changed and self._take_storage())
        for name in sorted(self._stale):
            self._take_node(name, news)
        self._stale.clear()
        return news

    def _take_storage(self) -> bool:
        old, new = self._describer.supply, VolumeSupply(self._mirror)
        self._describer.supply = new
        nodes = self._mirror.by_name(NODES).items()
        self._stale.update(name for name, node in nodes if old.on(node) != new.on(node))
        return old.limited_drivers != new.limited_drivers

    def _take_node(self, name: str, news: FleetNews) -> None:
        old, found = self.nodes.get(name), self._mirror.get(NODES, "", name)
        if found is None:
            self._rejections.pop(name, None)
            if self.nodes.pop(name, None):
                news.last.append(NodeRemoved(name))
                news.remade.add(name)
            return
        closed = _SET_ASIDE if name in self.set_aside else None
        new = self.nodes[name] = node_of(found, self._describer.supply.on(found), closed)
        if new != old:
            news.first.append(NodeChanged(new))
        if old is None or old.devices != new.devices:
            news.remade.add(name)
