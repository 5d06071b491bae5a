"""This module keeps a job off the devices that the calendar has set aside, or within them."""

from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from giveway._engine.base.calendar import Booking, DeviceSet
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.constraint import Constraint
from giveway._model.resources import WHOLE, Placement, Task

_NONE: frozenset[int] = frozenset()
_OBJECTION = "set aside in the calendar"


class DeviceFilter(Constraint):
    """A DeviceFilter closes some devices to a job. It holds until the bookings or nodes change."""

    watches = "nodes"

    def __init__(
        self,
        cluster: Cluster,
        closed: Sequence[Booking],
        closed_elsewhere: Sequence[Booking] = (),
        own: Sequence[Booking] = (),
        within: Sequence[Booking] = (),
    ) -> None:
        """`closed_elsewhere` spares the devices of `own`. With `within`, all others are closed."""
        own_devices = devices_of(own)
        by_node = devices_of(closed)
        self._closed_nodes = _whole_nodes(closed) | (
            _whole_nodes(closed_elsewhere) - {*own_devices}
        )
        for name, devices in devices_of(closed_elsewhere).items():
            by_node[name] = by_node.get(name, _NONE) | (devices - own_devices.get(name, _NONE))
        self._only = devices_of(within) if within else None
        for name, devices in (self._only or {}).items():
            others = frozenset(range(len(cluster.nodes[name].spec.devices))) - devices
            by_node[name] = by_node.get(name, _NONE) | others

        self._without_gpus: set[str] = set()
        self.partly_closed: dict[NodeInfo, frozenset[int]] = {}
        """The nodes that have open devices too, each with its closed ones."""
        for name, devices in by_node.items():
            node = cluster.nodes[name]
            if len(devices) == len(node.spec.devices):
                self._without_gpus.add(name)
            elif devices:
                self.partly_closed[node] = devices
        self._closed_devices = by_node
        self.fits_when_empty: dict[Hashable, bool] = {}
        """A cache for `Flavors.could_run`."""

    def filter(self, node: NodeInfo, task: Task) -> str | None:
        name = node.spec.name
        if name in self._closed_nodes:
            return _OBJECTION
        is_outside = self._only is not None and name not in self._only
        return _OBJECTION if task.devices and (is_outside or name in self._without_gpus) else None

    def less_closed(self, node: NodeInfo, free: Resources, times: int = 1) -> Resources:
        """Take the closed devices from `free`, so that no eviction frees them. -1 undoes that."""
        closed = self._closed_devices.get(node.spec.name)
        if not closed:
            return free
        amounts = enumerate(free.devices)
        return replace(free, devices=tuple(n - times * WHOLE * (i in closed) for i, n in amounts))

    def allows(self, placement: Placement) -> bool:
        """Say whether a placement is on no device that a booking closes."""
        return not any(
            binding.node in self._closed_nodes
            or self._closed_devices.get(binding.node, _NONE) & {*binding.devices}
            for binding in placement
        )


def devices_of(bookings: Iterable[Booking]) -> DeviceSet:
    union: DeviceSet = {}
    for booking in bookings:
        for name, devices in booking.devices.items():
            union[name] = union.get(name, _NONE) | devices
    return union


def _whole_nodes(bookings: Iterable[Booking]) -> set[str]:
    return {name for booking in bookings if booking.takes_whole_nodes for name in booking.devices}
