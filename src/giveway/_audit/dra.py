"""GPUs that NVIDIA's DRA driver offers, which a node's own resources do not show."""

from collections import Counter

from giveway._audit.objects import Objects
from giveway._kube.objects.dra import RESOURCE_CLAIMS, RESOURCE_SLICES, DeviceCapacity
from giveway._kube.objects.quantity import units
from giveway._model.resources import Device

_DRIVER = "gpu.nvidia.com"


def cards_by_node(objects: Objects) -> dict[str, list[Device]]:
    """Whole cards alone: a MIG device is one of the ways in which a card could be cut."""
    found: dict[str, dict[str, Device]] = {}
    for each in objects.all(RESOURCE_SLICES):
        for named in each.spec.devices if each.spec.driver == _DRIVER else ():
            device = named.basic or named
            facts = {key: value.get("string") for key, value in device.attributes.items()}
            if facts.get("type") == "gpu":
                memory = units(device.capacity.get("memory", DeviceCapacity()).value) >> 20
                card = Device(str(facts.get("productName") or ""), memory=memory)
                found.setdefault(each.spec.node_name, {})[named.name] = card
    return {node: list(cards.values()) for node, cards in found.items()}


def cards_by_pod(objects: Objects) -> Counter[str]:
    """A claim that several pods share counts for the first."""
    found = Counter[str]()
    for claim in objects.all(RESOURCE_CLAIMS):
        results = claim.status.allocation.devices.results
        count = sum(each.driver == _DRIVER and "mig" not in each.device for each in results)
        for pod in claim.status.reserved_for[:1]:
            found[f"{claim.metadata.namespace}/{pod.get('name')}"] += count
    return found
