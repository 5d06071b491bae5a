"""This module writes the devices that the engine has chosen as a claim's `status.allocation`."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from giveway._kube.client.informer import Lister
from giveway._kube.objects.dra import MOST_DEVICES_PER_CLAIM, ExactDeviceRequest, ResourceClaimSpec
from giveway._kube.translate.dra.capacity import amounts_taken, capacity_requested, show_quantity
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.dra.requests import alternatives, device_class, is_named_in
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.claims import ClaimedDevice

Json = dict[str, Any]


def allocation_of(
    inventory: Inventory,
    lister: Lister,
    name: str,
    spec: ResourceClaimSpec,
    claimed: Iterable[ClaimedDevice],
    node: str,
) -> Json:
    """Return the allocation of the claim that a pod calls `name`, given all of the pod's devices.

    Raise NotSchedulable if they no longer serve it.
    """
    claimed = list(claimed)
    chosen: dict[str, ExactDeviceRequest] = {}
    results = []
    for request in spec.devices.requests:
        for way, exactly in alternatives(request).items():
            if devices := [each.device for each in claimed if each.choice == f"{name}/{way}"]:
                chosen[way] = exactly
                results += [_result(inventory, way, exactly, device, node) for device in devices]
                break
        else:
            raise _no_longer(f"the request {name}/{request.name} has been given no device")
    if len(results) > MOST_DEVICES_PER_CLAIM:
        raise NotSchedulable(
            PendingReason.INVALID,
            f"the claim {name} would have {len(results)} devices, and Kubernetes allows "
            f"{MOST_DEVICES_PER_CLAIM} in one claim.",
        )

    allocation: Json = {"devices": {"results": results}}
    if config := _config(spec, chosen, lister):
        allocation["devices"]["config"] = config
    if results:
        by_name = {"key": "metadata.name", "operator": "In", "values": [node]}
        allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [by_name]}]}
    return allocation


def _result(
    inventory: Inventory, way: str, request: ExactDeviceRequest, device_id: str, node: str
) -> Json:
    found = inventory.device(device_id)
    if found is None or found[1].node != node:
        raise _no_longer(f"the device {device_id} is no longer on {node}")
    pool, device = found
    if pool.problem:
        raise _no_longer(f"the pool {pool.name} {pool.problem}")
    if not device.is_tolerated(request.tolerations):
        raise _no_longer(f"the device {device_id} has been tainted")
    requested = capacity_requested(request)
    amounts = amounts_taken(device.spec.capacity, requested) if device.is_shared else {}
    if amounts is None:
        raise _no_longer(f"the device {device_id} no longer has the capacity that is asked for")

    result = {
        "request": way,
        "driver": device.driver,
        "pool": device.slice.pool.name,
        "device": device.name,
        "adminAccess": request.admin_access,
        "tolerations": [msgspec.to_builtins(each) for each in request.tolerations],
        "bindingConditions": list(device.spec.binding_conditions),
        "bindingFailureConditions": list(device.spec.binding_failure_conditions),
        "shareID": str(uuid.uuid4()) if device.is_shared else "",
        "consumedCapacity": {name: show_quantity(amount) for name, amount in amounts.items()},
        "skipNodeOperations": list(device.slice.skip_node_operations),
    }
    return {key: value for key, value in result.items() if value}


def _config(
    spec: ResourceClaimSpec, chosen: Mapping[str, ExactDeviceRequest], lister: Lister
) -> list[Json]:
    """Copy the classes' configuration and then the claim's, since a driver reads only the copy."""
    ways_by_class: dict[str, list[str]] = {}
    for way, request in chosen.items():
        ways_by_class.setdefault(request.device_class_name, []).append(way)
    entries = [
        ("FromClass", tuple(ways), each.opaque)
        for name, ways in ways_by_class.items()
        for each in device_class(name, lister).spec.config
    ]
    entries += [("FromClaim", each.requests, each.opaque) for each in spec.devices.config]

    config = []
    for source, requests, opaque in entries:
        if requests and not any(is_named_in(way, requests) for way in chosen):
            continue
        if opaque is None:
            raise NotSchedulable(
                PendingReason.UNSUPPORTED,
                "a claim or its class has configuration that is not opaque. That is not supported.",
            )
        entry: Json = {"source": source, "opaque": opaque}
        if not all(is_named_in(way, requests) for way in chosen):
            entry["requests"] = list(requests)
        config.append(entry)
    return config


def _no_longer(what: str) -> NotSchedulable:
    return NotSchedulable(PendingReason.WAITING_FOR_CLAIM, f"{what}.")
