"""Storage that a node has only so much of: attachment slots, and spare local volumes."""

from collections import Counter

from giveway._kube.client.informer import InformerCache
from giveway._kube.objects import storage
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.storage import PersistentVolume
from giveway._model.constraints import Op
from giveway._model.resources import UNLIMITED

_HOSTNAME = "kubernetes.io/hostname"


def attachments(driver: str) -> str:
    return f"attachments of {driver}"


def spares(storage_class: str) -> str:
    return f"free volumes of class {storage_class}"


def home_of(volume: PersistentVolume) -> str | None:
    """The hostname of the one node that a local volume is on."""
    required = volume.spec.node_affinity and volume.spec.node_affinity.required
    terms = required.node_selector_terms if required else ()
    for each in terms[0].match_expressions if len(terms) == 1 else ():
        if (each.key, each.operator, len(each.values)) == (_HOSTNAME, Op.IN, 1):
            return each.values[0]
    return None


class VolumeSupply:
    def __init__(self, mirror: InformerCache) -> None:
        self.limits = {
            name: {
                driver.name: driver.allocatable.count
                for driver in node.spec.drivers or ()
                if driver.allocatable and driver.allocatable.count is not None
            }
            for name, node in mirror.by_name(storage.CSI_NODES).items()
        }
        self.limited_drivers = {driver for limits in self.limits.values() for driver in limits}
        self.spare: dict[str, Counter[str]] = {}
        for volume in mirror.by_name(storage.VOLUMES).values():
            if volume.is_free and (home := home_of(volume)):
                self.spare.setdefault(home, Counter())[spares(volume.spec.storage_class_name)] += 1

    def on(self, node: KubeNode) -> dict[str, int]:
        limits = self.limits.get(node.metadata.name, {})
        slots = {attachments(name): limits.get(name, UNLIMITED) for name in self.limited_drivers}
        return {**slots, **self.spare.get(node.metadata.labels.get(_HOSTNAME, ""), {})}
