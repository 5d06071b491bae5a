"""This module writes the request of a claim for cards or parts of them, by the means at hand."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from giveway._kube.objects.dra import (
    CapacityRequirements,
    CelSelector,
    DeviceClaim,
    DeviceSelector,
    ExactDeviceRequest,
    ResourceClaimSpec,
)
from giveway._kube.objects.quantity import ResourceList
from giveway._kube.translate.dra.extended import Choices, request_for
from giveway._kube.translate.dra.gpus import AMD_DRIVER
from giveway._kube.translate.shares.means import Means
from giveway._model.resources import WHOLE, DeviceRequest, SharingMode

CLAIM_NAME = "giveway-gpu"
"""This is what a pod calls a claim that is made from one of these templates."""

_MOST_CHOICES = 8
"""Kubernetes allows no more in `firstAvailable`."""


def choices_for(means: Iterable[Means], wish: DeviceRequest) -> Choices:
    """Return a request by each of the means that are a DRA driver's, in their order."""
    choices: list[ExactDeviceRequest] = []
    for each in means:
        if each.driver and (choice := _choice(each, wish)) not in choices:
            choices.append(choice)
    return tuple(choices[:_MOST_CHOICES])


def template_for(choices: Choices, count: int, namespace: str) -> dict[str, Any]:
    """Return a ResourceClaimTemplate. It is named by its content, so equal jobs share one."""
    spec = ResourceClaimSpec(DeviceClaim((request_for("gpu", choices, count),)))
    digest = hashlib.sha256(msgspec.json.encode(spec, order="sorted")).hexdigest()[:10]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": f"{CLAIM_NAME}-{digest}", "namespace": namespace},
        "spec": {"spec": msgspec.json.decode(msgspec.json.encode(spec))},
    }


def _choice(means: Means, wish: DeviceRequest) -> ExactDeviceRequest:
    amounts = _amounts(means, wish)
    expression = " && ".join(_conditions(means, wish))
    return ExactDeviceRequest(
        device_class_name=means.device_class,
        selectors=(DeviceSelector(CelSelector(expression)),) if expression else (),
        capacity=CapacityRequirements(amounts) if amounts else None,
    )


def _amounts(means: Means, wish: DeviceRequest) -> ResourceList:
    if not (means.is_shareable and means.memory):
        return {}
    memory, shares = means.memory, means.shares
    if means.mode is SharingMode.SHARE:
        # A fraction's memory is rounded down, so that four quarters fit one card.
        memory = max(wish.memory, means.memory * wish.size // WHOLE, 1)
        shares = -(-memory * means.shares // means.memory)
    amounts: ResourceList = {"memory": f"{memory}Mi"}
    if shares:
        amounts["shares"] = str(shares)
    return amounts


def _conditions(means: Means, wish: DeviceRequest) -> Iterator[str]:
    attributes = f'device.attributes["{means.driver}"]'
    capacity = f'device.capacity["{means.driver}"]'
    if means.profile:
        yield f"{attributes}.profile == {msgspec.json.encode(means.profile).decode()}"
    elif means.driver == AMD_DRIVER:
        yield f'{attributes}.type != "amdgpu-partition"'  # One class has cards and partitions.
    if means.is_shareable and means.memory:
        # The amounts are right only for a device of this size, which is shared in this way.
        yield "device.allowMultipleAllocations"
        yield f"{capacity}.memory.asInteger() / 1048576 == {means.memory}"
        if not means.shares:
            yield f'!("shares" in {capacity})'
    elif wish.memory:
        yield f'!{capacity}.memory.isLessThan(quantity("{wish.memory}Mi"))'
