"""This module reads who holds which GPUs through ResourceClaims, and who waits for some."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from giveway._audit.fleet import Allocation, FleetNode, Rank
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import (
    RESOURCE_CLAIM_TEMPLATES,
    RESOURCE_CLAIMS,
    RESOURCE_CLASSES,
    RESOURCE_SLICES,
    ResourceClaim,
    ResourceClaimSpec,
)
from giveway._kube.translate.devices import NVIDIA_GPU
from giveway._kube.translate.dra.gpus import BY_CLAIM
from giveway._kube.translate.dra.holdings import (
    cards_asked_for,
    claim_names_of,
    extended_claim_name,
    gpus_by_model,
)
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import UNPARTITIONED, WHOLE, DeviceState, Task
from giveway._sources.telemetry.claimed_gpus import ClaimedGpus, claimed_gpus

_Name = tuple[str, str]
"""A claim's namespace and name."""


class ClusterClaims:
    """This knows the GPUs of each allocated claim, and the one pod that is charged for them."""

    def __init__(self, objects: ClusterObjects, pods: Iterable[Pod], rank: Callable[[Pod], Rank]):
        self._objects = objects
        self.inventory = Inventory(objects.all(RESOURCE_SLICES))
        self._gpus: dict[_Name, list[ClaimedDevice]] = {}
        for claim in objects.all(RESOURCE_CLAIMS):
            if gpus := [each for each in self.inventory.claimed(claim) if each.gpu]:
                self._gpus[claim.metadata.namespace, claim.metadata.name] = gpus
        self._allocated = {each.device for gpus in self._gpus.values() for each in gpus}

        self._users: dict[_Name, list[Pod]] = {}
        for pod in pods:
            for name in self._used_by(pod) if pod.spec.node_name else ():
                self._users.setdefault(name, []).append(pod)

        def ease_of_preempting(pod: Pod) -> tuple[bool, bool, Rank, float]:
            is_leaving = pod.metadata.deletion_timestamp is not None
            is_ours = pod.spec.scheduler_name == SCHEDULER_NAME
            return is_leaving, is_ours, rank(pod), pod.bound_at or 0

        self._holders = {
            name: pods[0] if len(pods) == 1 else min(pods, key=ease_of_preempting)
            for name, pods in self._users.items()
        }

    def _used_by(self, pod: Pod) -> list[_Name]:
        names = ((pod.metadata.namespace, name) for name in claim_names_of(pod))
        return [name for name in names if name in self._gpus]

    # What is held.

    def charged_to(self, pod: Pod) -> list[ClaimedDevice]:
        held = (name for name in self._used_by(pod) if self._holders.get(name) is pod)
        return [each for name in held for each in self._gpus[name]]

    def sharing_with(self, pod: Pod) -> list[Pod]:
        """Return the other pods that can use GPUs of this one's."""
        users = (other for name in self._used_by(pod) for other in self._users.get(name, ()))
        return [other for other in users if other is not pod]

    def stands_for_its_requests(self, pod: Pod) -> bool:
        """Say whether the GPUs that a pod's containers ask for are in fact those of a claim."""
        return (pod.metadata.namespace, extended_claim_name(pod)) in self._gpus

    def usable_by(self, pod: Pod) -> list[ClaimedGpus]:
        """Return what to measure for a pod, whichever pod is charged for it."""
        return self.to_measure(each for name in self._used_by(pod) for each in self._gpus[name])

    def to_measure(self, claimed: Iterable[ClaimedDevice]) -> list[ClaimedGpus]:
        return claimed_gpus(claimed, self.inventory, self._allocated)

    def without_pods(self) -> Iterator[tuple[ResourceClaim, list[ClaimedDevice]]]:
        for name, gpus in self._gpus.items():
            claim = self._objects.cache.get(RESOURCE_CLAIMS, *name)
            if claim and name not in self._holders:
                yield claim, gpus

    def has_unlisted_gpus(self) -> bool:
        return not all(map(self.inventory.device, self._allocated))

    def free_cards(self, node: FleetNode) -> int:
        """Count the whole cards in a node's slices that are not tainted, nor claimed in part."""
        barred = set()
        for pool in self.inventory.pools_of(node.name).values():
            for device in pool.devices.values():
                is_tainted = device.id == device.gpu and device.taints
                if is_tainted or pool.problem or device.id in self._allocated:
                    barred.add(device.gpu)
        return sum(
            device.slice == UNPARTITIONED and device.state is DeviceState.OPEN
            for device in node.node.devices
            if device.id not in barred
        )

    # What is wanted.

    def cards_wanted_by(self, pod: Pod) -> int | None:
        """Return how many cards a waiting pod's claims need, or None if that cannot be told."""
        classes = self._objects.all(RESOURCE_CLASSES)
        counts = [cards_asked_for(spec, classes) for spec in self._unallocated(pod)]
        return None if None in counts else sum(filter(None, counts))

    def _unallocated(self, pod: Pod) -> Iterator[ResourceClaimSpec]:
        cache, namespace = self._objects.cache, pod.metadata.namespace
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        for entry in pod.spec.resource_claims:
            name = entry.resource_claim_name or made.get(entry.name, "")
            template_name = entry.resource_claim_template_name
            if claim := cache.get(RESOURCE_CLAIMS, namespace, name):
                if not claim.results:
                    yield claim.spec
            elif template := cache.get(RESOURCE_CLAIM_TEMPLATES, namespace, template_name):
                yield template.spec.spec


def allocations_of(claimed: Iterable[ClaimedDevice], node: FleetNode) -> list[Allocation]:
    """Return one allocation for each model and size among some claimed GPUs."""
    memories = {device.id: device.memory for device in node.node.devices}
    alike = Counter(
        (model, each.share, memories.get(each.gpu, 0))
        for each in claimed
        for model in gpus_by_model([each], node.node)
    )
    return [
        Allocation(
            model=model,
            devices=count,
            gpus=count * share,
            memory=memory,
            node=node.name,
            resource=NVIDIA_GPU if share == WHOLE else BY_CLAIM,
            task=Task(count, extended=((NVIDIA_GPU, count),)) if share == WHOLE else Task(0),
        )
        for (model, share, memory), count in alike.items()
    ]
