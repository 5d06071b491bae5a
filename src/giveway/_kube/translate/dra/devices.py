"""This module describes one published device, and what a claim on it takes of its node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from giveway._kube.objects.dra import DeviceTaint, DeviceToleration, KubeDevice, ResourceSliceSpec
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.dra.capacity import share_taken
from giveway._kube.translate.dra.cel.messages import Value
from giveway._model.claims import ExtendedResources

_BARRING_EFFECTS = ("NoSchedule", "NoExecute")
_TYPES = ("string", "int", "bool", "version", "strings", "ints", "bools", "versions")
_NUMA_NODE = ("resource.kubernetes.io/numaNode", "dra.net/numaNode", "numaNode", "numa")
_PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


@dataclass(slots=True, eq=False)
class PoolDevice:
    """This is a device as its slice lists it, with what follows from the rest of its pool."""

    id: str
    name: str
    spec: KubeDevice
    slice: ResourceSliceSpec
    node: str
    """Empty, several nodes can reach it."""
    taints: tuple[DeviceTaint, ...]
    """Those that bar it, from its slice and from rules."""
    unsupported: str = ""
    """If it cannot be allocated here, the words that say what is special about it."""
    gpu: str = ""
    """The id of the engine's Device that it is, or is a part of."""
    size: int = 0
    """The thousandths of a GPU that all of it is charged as."""
    profile: str = ""
    """Its MIG profile, if it has one."""
    consumes: ExtendedResources = ()
    """What any claim on it takes of its node, whatever capacity the claim asks for."""
    rivals: int = 0
    """A measure of how many other devices could not be used while it is."""
    _location: tuple[str, ...] | None = None

    @property
    def driver(self) -> str:
        return self.slice.driver

    @property
    def is_shared(self) -> bool:
        return self.spec.allow_multiple_allocations

    def qualified(self, name: str) -> str:
        return name if "/" in name else f"{self.slice.driver}/{name}"

    def attribute(self, name: str) -> tuple[str, Value] | None:
        """Return an attribute's type and value. The driver's own domain may be left out."""
        stated = self.spec.attributes.get(name) or self.spec.attributes.get(self._alias(name), {})
        for type_name, value in stated.items():
            if type_name in _TYPES and value is not None:
                return type_name, tuple(value) if isinstance(value, list) else value
        return None

    def text(self, name: str) -> str:
        attribute = self.attribute(name)
        return str(attribute[1]) if attribute else ""

    def comparable(self, name: str) -> str | None:
        """Return an attribute as text that includes its type. A list counts only if it has one."""
        type_name, value = self.attribute(name) or ("", ())
        values = set(value) if isinstance(value, tuple) else {value}
        return f"{type_name.removesuffix('s')}:{values.pop()}" if len(values) == 1 else None

    def capacity(self, name: str) -> int | None:
        stated = self.spec.capacity.get(name) or self.spec.capacity.get(self._alias(name))
        return thousandths(stated.value) if stated else None

    def _alias(self, name: str) -> str:
        """Return a name in the driver's domain as it is written the other way."""
        domain, slash, rest = name.partition("/")
        if not slash:
            return self.qualified(name)
        return rest if domain == self.slice.driver else name

    def location(self) -> tuple[str, ...]:
        """Return its NUMA node, its PCIe root, and its card if it is a MIG slice."""
        if self._location is None:
            numa_node = next(filter(None, map(self.comparable, _NUMA_NODE)), "")
            levels = (numa_node, self.text(_PCIE_ROOT), self.text("parentUUID"))
            self._location = levels if any(levels) else ()
        return self._location

    def is_tolerated(self, tolerations: Iterable[DeviceToleration]) -> bool:
        return all(any(_tolerates(each, taint) for each in tolerations) for taint in self.taints)

    def charge(self, amounts: Mapping[str, int]) -> tuple[int, ExtendedResources]:
        """Return the share of its GPU and the node's resources that a claim on it takes."""
        if not self.is_shared:
            return self.size, self.consumes
        share = share_taken(self.spec.capacity, amounts, self.size) if self.gpu else 0
        taken = ((self.resource(name), amount) for name, amount in amounts.items() if amount > 0)
        return share, (*self.consumes, *taken)

    def resource(self, capacity: str) -> str:
        """Return the name of one of its capacities among its node's extended resources."""
        return f"{self.id}:{capacity}"


def barring(taints: Iterable[DeviceTaint]) -> tuple[DeviceTaint, ...]:
    """Return the taints that keep requests off. As in Kubernetes, an unknown effect has none."""
    return tuple(taint for taint in taints if taint.effect in _BARRING_EFFECTS)


def _tolerates(toleration: DeviceToleration, taint: DeviceTaint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("", "Equal"):
        return toleration.value == taint.value
    return toleration.operator == "Exists"
