"""This module reads a fleet, and how its nodes divide their cards, from kube-state-metrics."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from giveway._kube.translate.cards import COUNT_LABELS, REPLICAS_LABEL, doubts_about_cards
from giveway._kube.translate.devices import (
    MAX_DEVICES,
    PRODUCT_LABEL,
    SHARED_SUFFIX,
    count_in,
    model_of,
)
from giveway._model import mig
from giveway._model.resources import UNLIMITED, WHOLE, Device, Node
from giveway._protocol.units import count_of
from giveway._sources.history.kube_series import (
    GPU_RESOURCES,
    NO_DRA,
    as_prometheus_label,
    own_label,
)
from giveway._sources.history.pods import (
    FLEET_CHANGED,
    resource_as_gpus,
)
from giveway._sources.records import (
    FleetSpec,
    History,
)
from giveway._sources.telemetry.prometheus import Prometheus

_ALLOCATABLE = "kube_node_status_allocatable"
_MEMORY_LABEL = "nvidia.com/gpu.memory"


class Sharing(NamedTuple):
    """This is how a node divides the cards that it offers as plain GPUs."""

    is_shared: bool
    replicas: int
    profile: str


class FleetReader:
    """This queries one period's nodes, and adds what it has to assume to the history.

    Call `read_node_labels` and `read_fleet`, in that order, before asking about a node.
    """

    def __init__(self, prometheus: Prometheus, since: int, until: int, history: History) -> None:
        self._prometheus = prometheus
        self._since = since
        self._until = until
        self._history = history
        self._node_labels: dict[str, dict[str, str]] = {}
        """By node, in Prometheus' spelling."""
        self._offered: dict[str, float] = {}
        """How many GPUs, slices or replicas of them each node of the fleet offers."""
        self._allocatable: dict[str, dict[str, float]] = defaultdict(dict)
        """By node and resource, for the nodes of the fleet."""
        self.has_uncounted_time_slices = False

    async def read_fleet(self) -> FleetSpec | None:
        """Return the nodes of the hour with most GPUs, since nodes come and go."""
        gpus = self._prometheus.selector(_ALLOCATABLE, f'resource=~"{GPU_RESOURCES}"')
        gpus_by_hour = await self._prometheus.query_hourly(
            f"sum(max by (node, resource) ({gpus}))", self._since, self._until
        )
        if not any(gpus_by_hour.values()):
            return None
        peak_hour = round(max(gpus_by_hour, key=lambda hour: (gpus_by_hour[hour], hour)))
        nodes = await self._read_nodes(peak_hour)
        uncounted = [node for node in nodes if not self._card_count(node.name)]
        fleet = FleetSpec(nodes, {}, [], tuple(doubts_about_cards(uncounted)))
        if min(gpus_by_hour.values()) < gpus_by_hour[peak_hour]:
            self._history.assumptions.append(FLEET_CHANGED)
            # The hourly sums count each slice as one, so only their ratio is used.
            of_peak = statistics.fmean(gpus_by_hour.values()) / gpus_by_hour[peak_hour]
            self._history.mean_gpus = fleet.gpus * of_peak
        return fleet if nodes else None

    async def read_node_labels(self) -> None:
        series = self._prometheus.selector("kube_node_labels")
        answers = await self._prometheus.query_in_chunks(
            lambda length: f"max_over_time({series}[{length}s])", self._since, self._until
        )
        for labels, _ in answers:
            self._node_labels[own_label(labels, "node")] = labels

    def allocatable(self, node: str, resource: str) -> float | None:
        return self._allocatable.get(node, {}).get(resource)

    def _node_label(self, node: str, key: str) -> str:
        return self._node_labels.get(node, {}).get(as_prometheus_label(key), "")

    def model_of(self, node: str) -> str:
        return model_of({PRODUCT_LABEL: self._node_label(node, PRODUCT_LABEL)})

    def _label_count(self, node: str, key: str) -> int:
        return count_in(self._node_labels.get(node, {}), as_prometheus_label(key))

    def _card_count(self, node: str) -> int:
        return next(filter(None, (self._label_count(node, key) for key in COUNT_LABELS)), 0)

    def sharing_on(self, node: str) -> Sharing:
        # A plugin such as HAMi offers more GPUs than there are cards, and marks nothing.
        cards = self._card_count(node)
        per_card = math.ceil(self._offered.get(node, 0) / cards) if cards else 0
        replicas = max(per_card, self._label_count(node, REPLICAS_LABEL))
        # The device plugin marks time-slices in the resource's name, or else in the product's.
        product = self._node_label(node, PRODUCT_LABEL)
        is_shared = product.endswith("-SHARED") or per_card > 1
        profile = product.removesuffix("-SHARED").partition("-MIG-")[2]
        return Sharing(is_shared, replicas, profile)

    def _card_of(self, node: str) -> Device:
        """Under MIG's single strategy, the label has a slice's memory and not the card's."""
        memory = self._node_label(node, _MEMORY_LABEL)
        is_known = memory.isdecimal() and len(memory) < 9 and not self.sharing_on(node).profile
        return Device(self.model_of(node), memory=int(memory) if is_known else 0)

    def count_gpus(self, node: str, amounts: Mapping[str, float]) -> float:
        """Return the GPUs among a node's resources, whose names are in Prometheus' spelling."""
        is_shared, replicas, profile = self.sharing_on(node)
        gpus = 0.0
        for name, count in amounts.items():
            if not re.fullmatch(GPU_RESOURCES, name):
                continue
            resource = name.replace("nvidia_com_mig_", "nvidia.com/mig-").replace("_", ".")
            # Under MIG's single strategy, only the product says that a GPU is a slice.
            if profile and name.startswith("nvidia_com_gpu"):
                amount = count * mig.slice_of(self.model_of(node), profile).size / WHOLE
            else:
                amount = resource_as_gpus(resource, count)
            if is_shared or resource.endswith(SHARED_SUFFIX):
                if replicas > 1:
                    amount /= replicas
                elif count:
                    self.has_uncounted_time_slices = True
            gpus += amount
        return gpus

    async def _read_nodes(self, at: int) -> list[Node]:
        """Return the nodes that had GPUs at one moment."""
        series = self._prometheus.selector(_ALLOCATABLE)
        allocatable = self._allocatable
        for labels, amount in await self._prometheus.query_in_chunks(lambda _: series, at - 1, at):
            allocatable[own_label(labels, "node")][labels.get("resource", "")] = amount
        nodes = []
        unoffered = []
        for name, amounts in sorted(allocatable.items()):
            self._offered[name] = max(
                amounts.get(resource, 0) for resource in ("nvidia_com_gpu", "nvidia_com_gpu_shared")
            )
            if gpus := round(self.count_gpus(name, amounts)):
                devices = (self._card_of(name),) * min(gpus, MAX_DEVICES)
                cpu = round(amounts["cpu"] * WHOLE) if "cpu" in amounts else UNLIMITED
                memory = int(amounts["memory"]) >> 20 if "memory" in amounts else UNLIMITED
                nodes.append(Node(name, devices, cpu, memory))
            elif self.model_of(name) or self._card_count(name):
                unoffered.append(name)
        if unoffered:
            self._history.assumptions.append(
                f"The cards of {count_of(len(unoffered), 'node')}, such as {unoffered[0]}, are "
                f"left out, since no device plugin offered them. {NO_DRA}"
            )
        return nodes
