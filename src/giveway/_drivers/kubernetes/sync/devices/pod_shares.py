"""This module decides how a pod gets a part of a card, and holds back one that would get none."""

from collections.abc import Iterator

from giveway._drivers.kubernetes.sync.devices.fleet_means import FleetMeans
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import DEVICE_CLASSES
from giveway._kube.translate.dra import extended
from giveway._kube.translate.dra.extended import Choices
from giveway._kube.translate.keys import Keys
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._kube.translate.share_keys import DEVICE_KEYS, Share, remarks_on, share_of
from giveway._kube.translate.shares import edits
from giveway._kube.translate.shares.claims import CLAIM_NAME, choices_for
from giveway._kube.translate.shares.means import Means, best_means, driver_of
from giveway._model.constraints import Constraints
from giveway._model.resources import SharingMode, Task


def gpu_choices_of(info: PodInfo, fleet: FleetMeans, lister: Lister) -> Choices:
    """Return what the claim that is made for a pod asks for, if that is a part of a card."""
    if not info.node:
        return choices_of_task(info.task, info.pod, info, fleet, lister)
    for claim, name in info.claims.items():
        if name == extended.NAME:
            # Until the claim is seen, it is as it was planned.
            return extended.gpu_choices_in(claim.claim.spec) if claim.claim else info.gpu_choices
    return ()


def choices_of_task(
    task: Task, pod: Pod, info: PodInfo, fleet: FleetMeans, lister: Lister
) -> Choices:
    """Return none unless a DRA driver has the best part. `pod` may be a template of the gang."""
    wish = task.device_request
    if wish is None or wish.modes == (SharingMode.WHOLE,):
        return ()
    resources = gpus_in(requests_of(pod))
    means = [each for each in _means_for(task, info, fleet, lister) if each.resource in resources]
    best = best_means(means, wish, task.devices)
    is_by_claim = best and best[0].driver and best[0].mode is not SharingMode.WHOLE
    return choices_for(best, wish) if is_by_claim else ()


def review(
    info: PodInfo, task: Task, keys: Keys, fleet: FleetMeans, lister: Lister
) -> Iterator[str]:
    """Raise NotSchedulable if a waiting pod has to be edited, and yield advice.

    `task` is the pod's as it was before its claims were added.
    """
    pod = info.pod
    if any(name in edits.HAMI_RESOURCES for name, _ in task.extended):
        edits.refuse_hami(pod, keys, _means_for(task, info, fleet, lister))
    yield from remarks_on(keys)
    share = share_of(keys)
    if task.devices:
        if share and task.device_request:
            means = _means_for(task, info, fleet, lister)
            yield from edits.check_request(pod, keys, share, task.device_request, means)
    elif _claims_gpus(info):
        if share and CLAIM_NAME not in info.claims.values():
            yield f"{share.key} does nothing here: the pod gets what its resourceClaims ask for."
    elif share and _is_meant_for(info, share):
        means = _means_for(task, info, fleet, lister)
        raise NotSchedulable(PendingReason.INVALID, edits.without_a_gpu(pod, keys, share, means))
    elif key := share.key if share else _key_of_a_device(pod):
        yield f"the pod asks for no GPU, so it gets none, whatever {key} says."


def way_to_more_gpus(
    info: PodInfo, task: Task, keys: Keys, fleet: FleetMeans, lister: Lister
) -> str:
    """Return the edit that would open a DRA driver's GPUs to a pod that `review` has passed."""
    if not task.devices or info.gpu_choices:
        return ""
    [resource] = gpus_in(requests_of(info.pod))
    # Whoever asks for the means is read again whenever a node changes, so most pods do not.
    if extended.class_of(resource, lister) or not lister.get(
        DEVICE_CLASSES, "", driver_of(resource)
    ):
        return ""
    return edits.way_to_claimed_gpus(info.pod, keys, _means_for(task, info, fleet, lister))


def _means_for(task: Task, info: PodInfo, fleet: FleetMeans, lister: Lister) -> list[Means]:
    models = info.attributes.models if info.attributes else ()
    return fleet.find(lister, (task.constraints or Constraints()).nodes, models)


def _claims_gpus(info: PodInfo) -> bool:
    claims = info.task.claims
    if claims and claims.gpu_count:
        return True
    named = (claim for claim, name in info.claims.items() if name != extended.NAME)
    return any(claim.has_gpus or info in claim.terms.carried for claim in named)


def _is_meant_for(info: PodInfo, share: Share) -> bool:
    """An owner of several kinds of pod hands its keys to a launcher as well as to the workers."""
    metadata = info.pod.metadata
    owner = info.owner.reference if info.owner else metadata.controller
    return share.key in metadata.keys or (owner is not None and owner.kind == "Job")


def _key_of_a_device(pod: Pod) -> str | None:
    keys = pod.metadata.keys
    return next((key for key in DEVICE_KEYS if keys.get(key, "false").lower() != "false"), None)
