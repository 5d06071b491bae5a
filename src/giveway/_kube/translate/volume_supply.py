"""This module counts the storage that limits a node: attachment slots, and free local volumes.

Each becomes an extended resource, whose name is what users read when a node is short of it.
"""

from collections import Counter

from giveway._kube.client.informer import InformerCache
from giveway._kube.objects import storage
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.storage import PersistentVolume
from giveway._model.constraints import Op
from giveway._model.resources import UNLIMITED

_HOSTNAME_LABEL = "kubernetes.io/hostname"


def attachments_resource(driver: str) -> str:
    return f"attachments of {driver}"


def free_volumes_resource(storage_class: str) -> str:
    return f"free volumes of class {storage_class}"


def hostname_of(volume: PersistentVolume) -> str | None:
    """Return the hostname of the one node that a volume is on, or None if it is not local."""
    selector = volume.required_nodes
    if selector is None or len(selector.node_selector_terms) != 1:
        return None
    for expression in selector.node_selector_terms[0].match_expressions:
        is_one_value = expression.operator == Op.IN and len(expression.values) == 1
        if expression.key == _HOSTNAME_LABEL and is_one_value:
            return expression.values[0]
    return None


class VolumeSupply:
    """This is a snapshot of the attachment slots and free local volumes of every node."""

    def __init__(self, cache: InformerCache) -> None:
        # By node name, then by driver.
        self._attach_limits = {
            name: {
                driver.name: driver.allocatable.count
                for driver in node.spec.drivers or ()
                if driver.allocatable and driver.allocatable.count is not None
            }
            for name, node in cache.by_name(storage.CSI_NODES).items()
        }
        self.limited_drivers = {name for limits in self._attach_limits.values() for name in limits}
        """The CSI drivers that have a limit on any node. Others' attachments are not counted."""

        # By hostname, then by resource.
        self._free_volumes: dict[str, Counter[str]] = {}
        for volume in cache.by_name(storage.VOLUMES).values():
            if volume.is_free and (hostname := hostname_of(volume)):
                resource = free_volumes_resource(volume.spec.storage_class_name)
                self._free_volumes.setdefault(hostname, Counter())[resource] += 1

    def on(self, node: KubeNode) -> dict[str, int]:
        """Return the extended resources that a node has for volumes."""
        limits = self._attach_limits.get(node.metadata.name, {})
        slots = {
            attachments_resource(driver): limits.get(driver, UNLIMITED)
            for driver in self.limited_drivers
        }
        hostname = node.metadata.labels.get(_HOSTNAME_LABEL, "")
        return {**slots, **self._free_volumes.get(hostname, {})}
