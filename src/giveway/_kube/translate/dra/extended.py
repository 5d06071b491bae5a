"""This module makes the claim that stands for the extended resources which classes serve.

A container may ask for `nvidia.com/gpu` on a node that has a DRA driver and no device plugin. The
scheduler then has to write a claim for it, with one request for each container and resource.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import (
    DEVICE_CLASSES,
    DeviceClaim,
    DeviceClass,
    ExactDeviceRequest,
    KubeDeviceRequest,
    ResourceClaimSpec,
)
from giveway._kube.objects.quantity import units
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import WHOLE

NAME = ":extended"
"""This is what a pod is taken to call that claim. No claim of its own can have such a name."""
CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""Followed by the name of a class, this is an extended resource that every class has."""

Choices = tuple[ExactDeviceRequest, ...]
"""The ways to get one device, best first."""


class ExtendedClaim(NamedTuple):
    """This is a claim to write, and the `requestMappings` for its pod's status."""

    spec: ResourceClaimSpec
    mappings: list[dict[str, str]]


def class_of(resource: str, lister: Lister) -> DeviceClass | None:
    """Return the class that serves a resource. Of several, that is the newest."""
    if resource.startswith(CLASS_PREFIX):
        return lister.get(DEVICE_CLASSES, "", resource.removeprefix(CLASS_PREFIX))
    if "/" not in resource:
        return None
    classes = lister.by_name(DEVICE_CLASSES).values()
    serving = (each for each in classes if each.spec.extended_resource_name == resource)
    return min(serving, key=_rank, default=None)


def _rank(device_class: DeviceClass) -> tuple[float, str]:
    created = device_class.metadata.creation_timestamp
    return -created.timestamp() if created else 0, device_class.metadata.name


def request_for(name: str, choices: Choices, count: int) -> KubeDeviceRequest:
    """Return a request for so many devices, by the first of its choices that can be met."""
    if len(choices) == 1:
        return KubeDeviceRequest(name, replace(choices[0], count=count))
    named = (replace(each, name=f"choice-{n}", count=count) for n, each in enumerate(choices))
    return KubeDeviceRequest(name, first_available=tuple(named))


def gpu_choices_in(spec: ResourceClaimSpec) -> Choices:
    """Return the `gpu_choices` that a claim was made with."""
    for request in spec.devices.requests:
        choices = (request.exactly,) if request.exactly else request.first_available
        if any(each.selectors for each in choices):
            return tuple(replace(each, name="", count=1) for each in choices)
    return ()


def extended_claim(
    pod: Pod, resources: Iterable[str], lister: Lister, gpu_choices: Choices = ()
) -> ExtendedClaim | None:
    """Return the claim for those of some resources that a class serves, or None if none is.

    An init container that ends before the others begin uses devices of theirs. With
    `gpu_choices`, each GPU is a part of a card, as those describe it.
    """
    classes = {name: found for name in resources if (found := class_of(name, lister))}
    requests = []
    mappings = []
    # GPUs come last, so that another device's request has the same name with and without them.
    for number, resource in enumerate(sorted(classes, key=lambda name: (is_gpu(name), name))):
        choices: Choices = (ExactDeviceRequest(device_class_name=classes[resource].metadata.name),)
        if gpu_choices and is_gpu(resource):
            choices = gpu_choices
        lasting, passing = _users_of(resource, pod)
        parts = _parts(lasting, passing)
        for position, (count, containers) in enumerate(parts):
            name = f"resource-{number}-request-{position}"
            requests.append(request_for(name, choices, count))
            mappings += [
                {"containerName": container, "resourceName": resource, "requestName": name}
                for container in containers
            ]
    if not requests:
        return None
    return ExtendedClaim(ResourceClaimSpec(DeviceClaim(tuple(requests))), mappings)


class _User(NamedTuple):
    """This is a container that asks for a resource."""

    name: str
    amount: int
    beside: int = 0
    """For an init container, how many of the lasting users are sidecars that start before it."""


def _users_of(resource: str, pod: Pod) -> tuple[list[_User], list[_User]]:
    """Return the containers that have a resource to the pod's end, and those that have it first."""
    lasting: list[_User] = []
    passing: list[_User] = []
    for position, container in enumerate((*pod.spec.init_containers, *pod.spec.containers)):
        stated = container.resources
        amount = units((stated.limits | stated.requests).get(resource, 0)) if stated else 0
        is_init = position < len(pod.spec.init_containers) and container.restart_policy != "Always"
        if amount > 0:
            (passing if is_init else lasting).append(_User(container.name, amount, len(lasting)))
    return lasting, passing


def _parts(lasting: list[_User], passing: list[_User]) -> list[tuple[int, list[str]]]:
    """Lay the devices in a row, and return each request's count and the containers that have it.

    Lasting containers lie end to end, with a request each. An init container begins after the
    sidecars before it, and has every request that it reaches into.
    """
    starts = [sum(user.amount for user in lasting[:at]) for at in range(len(lasting) + 1)]
    stretches = {
        user.name: (starts[user.beside], starts[user.beside] + user.amount)
        for user in (*lasting, *passing)
    }
    cuts = sorted({*starts, *(end for _, end in stretches.values() if end > starts[-1])})
    return [
        (end - start, [name for name, (low, high) in stretches.items() if low <= start < high])
        for start, end in pairwise(cuts)
    ]


def with_gpus(claim: ExtendedClaim, ids: Iterable[str]) -> tuple[ClaimedDevice, ...]:
    """Share out the whole GPUs that the engine chose for a pod among its requests for GPUs."""
    for_gpus = {each["requestName"] for each in claim.mappings if is_gpu(each["resourceName"])}
    choices = [
        f"{NAME}/{request.name}"
        for request in claim.spec.devices.requests
        if request.exactly and request.name in for_gpus
        for _ in range(request.exactly.count)
    ]
    ids = list(ids)
    if len(ids) != len(choices):
        message = f"the pod's containers ask for {len(choices)} GPUs, and it was given {len(ids)}."
        raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, message)
    return tuple(ClaimedDevice(c, gpu, gpu, WHOLE) for c, gpu in zip(choices, ids, strict=True))
