"""This module says what has to change in a pod that cannot get its share as it is written.

A scheduler cannot change what a pod asks for. So the edit is given as a strategic merge patch,
which can be read, or handed to `kubectl patch --local`.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from giveway._kube.objects.core import Container, Pod
from giveway._kube.objects.quantity import units
from giveway._kube.translate import share_keys
from giveway._kube.translate.devices import NVIDIA_GPU, is_gpu, profile_in
from giveway._kube.translate.gpu_request import wish_of
from giveway._kube.translate.keys import KAI_CONTAINER, PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._kube.translate.share_keys import Share
from giveway._kube.translate.shares.claims import CLAIM_NAME, choices_for, template_for
from giveway._kube.translate.shares.means import Means, best_means, driver_of
from giveway._model.resources import WHOLE, DeviceRequest, SharingMode
from giveway._protocol.errors import suggest
from giveway._protocol.quoting import quoted
from giveway._protocol.units import count_of

_HAMI_MEMORY = "nvidia.com/gpumem"
_HAMI_PERCENTAGES = ("nvidia.com/gpumem-percentage", "nvidia.com/gpucores")
HAMI_RESOURCES = (_HAMI_MEMORY, *_HAMI_PERCENTAGES)
_LIKELY_BYTES = 1 << 24

_SHARED = f"{PREFIX}shared-gpus"

Json = dict[str, Any]


class _Goal(NamedTuple):
    """This is what a pod should be asking for."""

    counts: dict[str, int]
    """How many GPUs, by container."""
    annotations: dict[str, str]
    """Those that it has to gain."""
    wish: DeviceRequest
    means: Sequence[Means]
    """The best come first. There are none if the cluster has no such GPU now."""


def refuse_hami(pod: Pod, keys: Keys, means: Collection[Means]) -> None:
    """Raise NotSchedulable, with the keys that say the same, for a pod with HAMi's resources."""
    amounts = {each.name: _amounts_of(each) for each in _containers_of(pod)}
    users = {name: own for name, own in amounts.items() if own.keys() & HAMI_RESOURCES}
    named = [name for name in HAMI_RESOURCES if any(name in own for own in users.values())]
    annotations = _opting_in(keys)
    if memory := max(own.get(_HAMI_MEMORY, 0) for own in users.values()):
        # HAMi counts MiB, so Kubernetes has made bytes of an amount that was given a unit.
        annotations[share_keys.MEMORY] = f"{memory >> 20 if memory >= _LIKELY_BYTES else memory}Mi"
    if percent := max(own.get(name, 0) for own in users.values() for name in _HAMI_PERCENTAGES):
        annotations[share_keys.FRACTION] = f"{min(percent, 100)}%"
    counts = _gpu_counts(pod) | {name: own.get(NVIDIA_GPU, 1) for name, own in users.items()}
    raise NotSchedulable(
        PendingReason.UNSUPPORTED,
        f"only HAMi's scheduler and device plugin can give {' and '.join(named)}. Giveway can give "
        "a share by other means, though not with HAMi's limits inside the process. "
        + _edit(pod, _goal(counts, keys, annotations, means)),
    )


def without_a_gpu(pod: Pod, keys: Keys, share: Share, means: Collection[Means]) -> str:
    """Return the words for a pod that has a key for a share, and asks for no GPU."""
    counts = {_container_for(pod, share): share.devices or 1}
    annotations = _opting_in(keys) if share.is_only_a_minimum else {}
    edit = _edit(pod, _goal(counts, keys, annotations, means))
    return f"the pod has {share.key} but asks for no GPU, and a scheduler cannot add one. {edit}"


def way_to_claimed_gpus(pod: Pod, keys: Keys, means: Collection[Means]) -> str:
    """Tell a pod of a DRA driver's GPUs that would do, but that its resource cannot get it."""
    [resource] = gpus_in(requests_of(pod))
    counts = _gpu_counts(pod)
    profile = profile_in(resource)
    goal = _goal(
        counts,
        keys,
        {f"{PREFIX}mig": profile} if profile else {},
        [each for each in means if each.driver == driver_of(resource)],
    )
    if not goal.means or any(each.resource == resource for each in goal.means):
        return ""
    words = f"A DRA driver has GPUs that would do, but no DeviceClass gives them as {resource}."
    if sum(each.name in counts for each in pod.spec.containers) > 1:
        return f"{words} Give each container a claim in its place."  # They would share one.
    return f"{words} {_edit(pod, _shortest(goal))}"


def check_request(
    pod: Pod, keys: Keys, share: Share, asked: DeviceRequest, means: Collection[Means]
) -> Iterator[str]:
    """Raise if a pod cannot run with the GPUs that it asks for, and yield what would be better."""
    counts = _gpu_counts(pod)
    [resource] = gpus_in(requests_of(pod))
    if share.container or share.devices:
        name = _container_for(pod, share) if share.container else next(iter(counts))
        wanted = {name: share.devices or max(counts.values())}
        if wanted != counts:
            raise NotSchedulable(
                PendingReason.INVALID,
                f"the pod's keys are for {count_of(wanted[name], 'GPU')} in the container {name}, "
                f"and its resources say otherwise. {_edit(pod, _goal(wanted, keys, {}, means))}",
            )

    goal = _goal(counts, keys, {}, means)
    by_resource = [each for each in means if each.resource == resource]
    own = goal._replace(means=best_means(by_resource, asked, max(counts.values())))
    if goal.means and not own.means:
        words = f"nothing that this cluster has as {resource} will do for {share.key}."
        if not share.is_only_a_minimum:
            raise NotSchedulable(PendingReason.INVALID, f"{words} {_edit(pod, goal)}")
        # As with any other resource that is lacking, the pod waits, and an autoscaler may add it.
        yield f"{words} {_edit(pod, _shortest(goal))}"
    elif _is_whole(own):
        if share.is_only_a_minimum and sum(counts.values()) == 1:
            goal = _goal(counts, keys, _opting_in(keys), means)
        if goal.means and not _is_whole(goal):
            words = "the pod gets a whole card, and is charged for it, though a part would do."
            yield f"{words} {_edit(pod, _shortest(goal))}"
        elif not share.is_only_a_minimum and share.size < WHOLE:
            yield (
                f"no part of a card that the pod can have will do for {share.key}, so it gets a "
                "whole card, and is charged for it."
            )


def _is_whole(goal: _Goal) -> bool:
    return bool(goal.means) and goal.means[0].mode is SharingMode.WHOLE


def _shortest(goal: _Goal) -> _Goal:
    """An Event has room for a claim with only one choice."""
    return goal._replace(means=goal.means[:1])


def _opting_in(keys: Keys) -> dict[str, str]:
    return {_SHARED: "true"} if keys.keys().isdisjoint(share_keys.DEVICE_KEYS) else {}


def _goal(
    counts: dict[str, int], keys: Keys, annotations: dict[str, str], means: Collection[Means]
) -> _Goal:
    wish = wish_of({**keys, **annotations})
    return _Goal(counts, annotations, wish, best_means(means, wish, max(counts.values())))


def _containers_of(pod: Pod) -> tuple[Container, ...]:
    return *pod.spec.containers, *pod.spec.init_containers


def _amounts_of(container: Container) -> dict[str, int]:
    stated = (
        container.resources.limits | container.resources.requests if container.resources else {}
    )
    return {name: units(amount) for name, amount in stated.items() if units(amount)}


def _gpu_counts(pod: Pod) -> dict[str, int]:
    return {
        container.name: amount
        for container in _containers_of(pod)
        for name, amount in _amounts_of(container).items()
        if is_gpu(name)
    }


def _container_for(pod: Pod, share: Share) -> str:
    """As in KAI, a share is for the first container unless the pod names another."""
    names = [each.name for each in _containers_of(pod)]
    if share.container is not None and share.container not in names:
        raise NotSchedulable(
            PendingReason.INVALID,
            f"{KAI_CONTAINER}: the pod has no container {quoted(share.container)}. "
            + suggest(share.container, names),
        )
    return share.container or names[0]


def _edit(pod: Pod, goal: _Goal) -> str:
    resource = goal.means[0].resource if goal.means else NVIDIA_GPU
    patch: Json = {"metadata": {"annotations": goal.annotations}} if goal.annotations else {}
    spec: Json = {}
    sections = {"containers": pod.spec.containers, "initContainers": pod.spec.init_containers}
    for section, containers in sections.items():
        for container in containers:
            if resources := _resources(container, resource, goal.counts.get(container.name, 0)):
                spec.setdefault(section, []).append(
                    {"name": container.name, "resources": resources}
                )
        if section in spec and len(containers) > 1:
            # Without this, the containers that a patch lists would move to the front.
            spec[f"$setElementOrder/{section}"] = [{"name": each.name} for each in containers]

    template = ""
    if not resource:
        choices = choices_for(goal.means, goal.wish)
        made = template_for(choices, max(goal.counts.values()), pod.metadata.namespace)
        entry = {"name": CLAIM_NAME, "resourceClaimTemplateName": made["metadata"]["name"]}
        spec["resourceClaims"] = [entry]
        template = f" First apply this: {json.dumps(made)}"
    patch |= {"spec": spec} if spec else {}
    lack = "" if goal.means else "The cluster has no such GPU for it now, so it will then wait. "
    return f"{lack}Make the pod again with this patch: {json.dumps(patch)}{template}"


def _resources(container: Container, resource: str, count: int) -> Json:
    """Return the patch of a container that is to have so many GPUs. A null removes a resource."""
    stated = container.resources
    changes: Json = {}
    is_right = bool(count) and _amounts_of(container).get(resource) == count
    for section in ("limits", "requests"):
        for name in getattr(stated, section, ()):
            if (is_gpu(name) or name in HAMI_RESOURCES) and not (is_right and name == resource):
                changes.setdefault(section, {})[name] = None
    if count and not resource:
        changes["claims"] = [*(stated.claims if stated else ()), {"name": CLAIM_NAME}]
    elif count and not is_right:
        changes.setdefault("limits", {})[resource] = count
    return changes
