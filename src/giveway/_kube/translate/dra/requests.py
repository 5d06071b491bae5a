"""This module translates the requests and constraints of a pod's claims into the engine's."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from giveway._kube.client.informer import Lister
from giveway._kube.objects.dra import (
    DEVICE_CLASSES,
    MOST_DEVICES_PER_CLAIM,
    DeviceClass,
    DeviceSelector,
    ExactDeviceRequest,
    KubeDeviceRequest,
    ResourceClaimSpec,
)
from giveway._kube.translate.dra.capacity import capacity_requested
from giveway._kube.translate.dra.matching import BEING_EVALUATED, Matching, RequestKind
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.claims import IDENTITY, MOST_VARIANTS, AttributeRule, Claims, DeviceChoice
from giveway._protocol.quoting import one_line, quoted

NamedSpec = tuple[str, ResourceClaimSpec]
"""A claim's spec, under the name that its pod calls it."""
Follow = Callable[[RequestKind], tuple[str, Matching]]
"""This has a kind of request followed from now on, and returns its key and its matching."""


class _Choice(NamedTuple):
    """This is one of the engine's choices, with what is known of the devices for it."""

    choice: DeviceChoice
    matching: Matching

    @property
    def is_for_gpus(self) -> bool:
        outlook = self.matching.outlook
        return outlook.has_gpus if outlook.has_devices else self.matching.is_meant_for_gpus


def alternatives(request: KubeDeviceRequest) -> dict[str, ExactDeviceRequest]:
    """Return the ways to meet a request, best first, by the names that a result gives them."""
    if request.exactly:
        return {request.name: request.exactly}
    return {f"{request.name}/{each.name}": each for each in request.first_available}


def is_named_in(name: str, requests: tuple[str, ...]) -> bool:
    """Say whether a list of requests covers an alternative. An empty list covers all."""
    return not requests or name in requests or name.partition("/")[0] in requests


def device_class(name: str, lister: Lister) -> DeviceClass:
    found = lister.get(DEVICE_CLASSES, "", name)
    if found is None:
        why = lister.error(DEVICE_CLASSES) or f"the DeviceClass {quoted(name)} does not exist."
        raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, why)
    return found


def expressions_of(selectors: Iterable[DeviceSelector]) -> tuple[str, ...] | None:
    """Return the selectors' expressions, or None if one is of a kind that is not known."""
    found = [selector.cel.expression if selector.cel else "" for selector in selectors]
    return tuple(dict.fromkeys(found)) if all(found) else None


def claims_of(specs: Iterable[NamedSpec], lister: Lister, follow: Follow) -> Claims | None:
    """Return what some claims ask for together, or None if that is nothing."""
    specs = list(specs)
    _refuse_many_combinations(specs)
    requests: list[list[_Choice]] = []
    rules: list[AttributeRule] = []
    for name, spec in specs:
        own_rules = list(_rules(name, spec))
        rules += own_rules
        for ways in _within_the_limit(name, spec):
            choices = [
                _choice(f"{name}/{way}", ways[way], own_rules, lister, follow) for way in ways
            ]
            requests.append(choices)
    # Every request is followed before any is refused, so that all are evaluated at once.
    for choices in requests:
        _refuse_obstacles(choices)
    if not requests:
        return None
    gpu_count = sum(
        next((each.choice.count or 1 for each in choices if each.is_for_gpus), 0)
        for choices in requests
    )
    may_do_without = all(
        any(each.matching.outlook.has_others or not each.is_for_gpus for each in choices)
        for choices in requests
    )
    by_request = tuple(tuple(each.choice for each in choices) for choices in requests)
    return Claims(by_request, tuple(rules), gpu_count, may_do_without)


def _choice(
    name: str,
    request: ExactDeviceRequest,
    rules: list[AttributeRule],
    lister: Lister,
    follow: Follow,
) -> _Choice:
    if request.allocation_mode not in ("ExactCount", "All"):
        raise _unsupported(name, f"has the allocationMode {quoted(request.allocation_mode)}")
    of_class = device_class(request.device_class_name, lister).spec.selectors
    expressions = expressions_of((*of_class, *request.selectors))
    if expressions is None:
        raise _unsupported(name, "or its class has a selector that is not in CEL")
    kind = RequestKind(
        expressions,
        request.tolerations,
        capacity_requested(request),
        tuple(sorted({rule.attribute for rule in rules if name in rule.choices})),
        request.admin_access,
        takes_all=request.allocation_mode == "All",
    )
    key, matching = follow(kind)
    return _Choice(DeviceChoice(name, key, None if kind.takes_all else request.count), matching)


def _rules(name: str, spec: ResourceClaimSpec) -> Iterator[AttributeRule]:
    ways = {way: each for r in spec.devices.requests for way, each in alternatives(r).items()}
    for constraint in spec.devices.constraints:
        attribute = constraint.match_attribute or constraint.distinct_attribute
        if not attribute:
            raise NotSchedulable(
                PendingReason.UNSUPPORTED,
                f"the claim {name} has a constraint that is neither matchAttribute nor "
                "distinctAttribute. That is not supported.",
            )
        choices = tuple(f"{name}/{way}" for way in ways if is_named_in(way, constraint.requests))
        yield AttributeRule(attribute, choices, distinct=not constraint.match_attribute)
    admins = [way for way, each in ways.items() if each.admin_access]
    if admins and len(spec.devices.requests) > 1:
        # Admin access takes nothing, so nothing else keeps one claim from having a device twice.
        # Each other request has a rule of its own, since two of those may share a device.
        others = [alternatives(r) for r in spec.devices.requests if r.name not in admins]
        for of_one_request in others or [{}]:
            choices = tuple(f"{name}/{way}" for way in (*admins, *of_one_request))
            yield AttributeRule(IDENTITY, choices, distinct=True)


def _within_the_limit(name: str, spec: ResourceClaimSpec) -> list[dict[str, ExactDeviceRequest]]:
    """Return each request's alternatives, but for those that no claim would have room for."""

    def least(request: ExactDeviceRequest) -> int:
        return 1 if request.allocation_mode == "All" else request.count

    by_request = []
    for request in spec.devices.requests:
        by_request.append(alternatives(request))
        if not by_request[-1]:
            raise _unsupported(f"{name}/{request.name}", "is neither exactly nor firstAvailable")
    smallest = [min(map(least, ways.values())) for ways in by_request]
    spare = MOST_DEVICES_PER_CLAIM - sum(smallest)
    if spare < 0:
        raise NotSchedulable(
            PendingReason.INVALID,
            f"the claim {name} asks for {sum(smallest)} devices, and Kubernetes allows "
            f"{MOST_DEVICES_PER_CLAIM} in one claim.",
        )
    return [
        {way: each for way, each in ways.items() if least(each) <= own + spare}
        for ways, own in zip(by_request, smallest, strict=True)
    ]


def _refuse_many_combinations(specs: list[NamedSpec]) -> None:
    requests = (request for _, spec in specs for request in spec.devices.requests)
    if math.prod(len(request.first_available) or 1 for request in requests) > MOST_VARIANTS:
        raise NotSchedulable(
            PendingReason.UNSUPPORTED,
            f"the pod's firstAvailable lists can be combined in more than {MOST_VARIANTS} ways. "
            "List fewer alternatives.",
        )


def _refuse_obstacles(choices: list[_Choice]) -> None:
    """Refuse a request for an error that comes before any device, or if nothing else is left."""
    has_devices = [each.matching.outlook.has_devices for each in choices]
    for position, (choice, matching) in enumerate(choices):
        obstacle = matching.outlook.obstacle
        if obstacle is None:
            continue
        is_passed_over = obstacle.reason is PendingReason.UNSUPPORTED and any(has_devices)
        if matching.outlook is BEING_EVALUATED or not (
            is_passed_over or any(has_devices[:position])
        ):
            message = one_line(f"the request {choice.title} {obstacle.text}")
            raise NotSchedulable(obstacle.reason, message if message[-1] == "'" else f"{message}.")


def _unsupported(request: str, what: str) -> NotSchedulable:
    message = f"the request {request} {what}. That is not supported."
    return NotSchedulable(PendingReason.UNSUPPORTED, message)
