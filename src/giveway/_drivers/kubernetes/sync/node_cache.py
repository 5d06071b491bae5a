"""The node cache turns changes to nodes and disruption budgets into events for the engine."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.node_maintenance import NodeMaintenance
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._drivers.kubernetes.sync.pod_parser import PodParser
from giveway._kube.client.informer import InformerCache, ObjectKey
from giveway._kube.objects import storage
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import NODES
from giveway._kube.objects.meta import Object
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.translate.devices import holds_several_replicas, with_one_replica_each
from giveway._kube.translate.dra.holdings import unlisted_gpus
from giveway._kube.translate.resources import node_of
from giveway._kube.translate.volume_supply import VolumeSupply
from giveway._model.events import DisruptionBudgetChanged, Event, NodeChanged, NodeRemoved
from giveway._model.reasons import OVERLAP
from giveway._model.resources import DeviceState, Node
from giveway._protocol.units import count_of, show_duration

log = logging.getLogger(__name__)

_MAX_REJECTIONS = 3
_REJECTIONS_COUNT_FOR = 600.0
_SET_ASIDE_FOR = 600.0
_ONE_REPLICA_FOR = 86_400.0
_SET_ASIDE = "set aside, as its kubelet keeps rejecting pods"
_BAD_MAINTENANCE = "closed until its maintenance annotation is mended"


@dataclass
class NodeChanges:
    """This is what one step has to do about nodes and disruption budgets."""

    before_jobs: list[Event]
    """The events to send before those about jobs."""
    after_jobs: list[Event] = field(default_factory=list)
    rebuilt_nodes: set[str] = field(default_factory=set)
    """The nodes that came, went or got other devices. Their jobs have to be sent again."""
    all_pods_stale: bool = False
    maintenance_changed: bool = False

    def take_rebuilt_nodes(self) -> set[str]:
        rebuilt, self.rebuilt_nodes = self.rebuilt_nodes, set()
        return rebuilt


class NodeCache:
    """This holds each node as the engine knows it."""

    def __init__(self, informers: InformerCache, parser: PodParser) -> None:
        self._informers = informers
        self._parser = parser
        self.by_name: dict[str, Node] = {}
        self.set_aside: dict[str, float] = {}
        """The nodes that get no pods since their kubelets keep rejecting them, and until when."""
        self.one_replica_each: dict[str, float] = {}
        """The nodes whose device plugins give a pod only one replica, and until when that holds."""
        self.failed_devices: dict[str, int] = {}
        """How many devices have failed, on each node where some have."""
        self.device_problems: dict[str, list[str]] = {}
        """Why devices in a node's ResourceSlices are not used, where some are not."""
        self.maintenance = NodeMaintenance()
        self._rejections: dict[str, list[float]] = {}
        self._with_unlisted_gpus: set[str] = set()
        self._stale: set[str] = set()
        # The API server evicts no pod that several budgets cover.
        self._unsent: list[Event] = [DisruptionBudgetChanged(OVERLAP, 0)]

    def note_rejection(self, info: PodInfo, now: float) -> None:
        node = info.pod.spec.node_name
        known = self.by_name.get(node)
        is_by_a_plugin = info.pod.status.reason == "UnexpectedAdmissionError"
        if known and is_by_a_plugin and holds_several_replicas(info.task, known):
            # No label tells of `failRequestsGreaterThanOne`, and the node is good for other pods.
            self.one_replica_each[node] = now + _ONE_REPLICA_FOR
            self._stale.add(node)
            return
        recent = [at for at in self._rejections.get(node, ()) if now - at < _REJECTIONS_COUNT_FOR]
        recent.append(now)
        self._rejections[node] = recent
        if len(recent) >= _MAX_REJECTIONS:
            log.warning("node %s is %s, for %s", node, _SET_ASIDE, show_duration(_SET_ASIDE_FOR))
            self.set_aside[node] = now + _SET_ASIDE_FOR
            self._stale.add(node)

    def apply_changes(
        self, changes: Mapping[ObjectKey, Object | None], now: float, date: float
    ) -> NodeChanges:
        """Take in the informers' changes. `date` is `now` in Unix time."""
        result = NodeChanges(before_jobs=self._unsent)
        self._unsent = []
        storage_changed = False
        for kind, namespace, name in changes:
            if kind is NODES:
                self._stale.add(name)
                self.maintenance.update(name, self._informers.get(NODES, "", name), date)
            elif kind is DISRUPTION_BUDGETS:
                budget = self._informers.get(DISRUPTION_BUDGETS, namespace, name)
                allowed = budget.allowed if budget else None
                result.before_jobs.append(DisruptionBudgetChanged(f"{namespace}/{name}", allowed))
            elif kind in (storage.VOLUMES, storage.CSI_NODES):
                storage_changed = True
        for restricted in (self.set_aside, self.one_replica_each):
            for name in [name for name, until in restricted.items() if until <= now]:
                del restricted[name]
                self._stale.add(name)
        if storage_changed:
            self._update_volume_supply(result)
        closed_before = self.maintenance.closed
        vacate = self._parser.policy.kubernetes.vacate_cordoned
        result.maintenance_changed = self.maintenance.refresh(date, vacate_cordoned=vacate)
        self._stale |= closed_before ^ self.maintenance.closed
        self.update(self._stale, result)
        self._stale.clear()
        return result

    def update(self, names: Iterable[str], result: NodeChanges) -> None:
        """Add to `result` what has changed of these nodes for another reason than their objects."""
        for name in sorted(names):
            self._update_node(name, result)
        if result.rebuilt_nodes:
            self.maintenance.forget_displaced()

    def depends_on_claims(self, name: str) -> bool:
        """Say whether a node has, or should have, GPUs that are known only from claims."""
        if name in self._with_unlisted_gpus:
            return True
        node = self.by_name.get(name)
        return bool(node and unlisted_gpus(node, self._parser.claims.gpus_held_on(name)))

    def _update_volume_supply(self, result: NodeChanges) -> None:
        old = self._parser.volume_supply
        new = VolumeSupply(self._informers)
        self._parser.volume_supply = new
        for name, node in self._informers.by_name(NODES).items():
            if old.on(node) != new.on(node):
                self._stale.add(name)
        result.all_pods_stale = old.limited_drivers != new.limited_drivers

    def _update_node(self, name: str, result: NodeChanges) -> None:
        kube_node = self._informers.get(NODES, "", name)
        self.failed_devices.pop(name, None)
        self.device_problems.pop(name, None)
        self._with_unlisted_gpus.discard(name)
        if kube_node is None:
            self._parser.claims.means.note_node(name, None)
            self._rejections.pop(name, None)
            self.one_replica_each.pop(name, None)
            if self.by_name.pop(name, None):
                result.after_jobs.append(NodeRemoved(name))
                result.rebuilt_nodes.add(name)
            return
        why_closed = _SET_ASIDE if name in self.set_aside else None
        if name in self.maintenance.closed:
            why_closed = _BAD_MAINTENANCE
        old = self.by_name.get(name)
        new = node_of(kube_node, self._parser.volume_supply.on(kube_node), why_closed)
        claims = self._parser.claims
        if claims.is_in_use and not claims.obstacle:
            if problems := claims.offers.problems(new):
                self.device_problems[name] = problems
            new = claims.offers.with_devices(new)
        if name in self.one_replica_each:
            new = with_one_replica_each(new)
        if failed := sum(device.state is DeviceState.FAILED for device in new.devices):
            self.failed_devices[name] = failed
        claims.means.note_node(name, new)
        if unlisted := unlisted_gpus(new, claims.gpus_held_on(name), old):
            new = replace(new, devices=(*new.devices, *unlisted))
            self._with_unlisted_gpus.add(name)
            self.device_problems.setdefault(name, []).append(
                f"claims hold {count_of(len(unlisted), 'GPU')} that no ResourceSlice lists. "
                "Check its DRA driver"
            )
        self.by_name[name] = new
        if new != old:
            result.before_jobs.append(NodeChanged(new))
        if old is None or old.devices != new.devices:
            result.rebuilt_nodes.add(name)


def was_rejected(pod: Pod) -> bool:
    """Say whether a kubelet refused to admit the pod."""
    status = pod.status
    return status.phase == "Failed" and (
        status.reason.startswith("OutOf")
        or status.reason == "UnexpectedAdmissionError"
        or status.message.startswith("Pod was rejected")
    )
