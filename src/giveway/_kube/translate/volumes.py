"""This module works out where a pod's volumes let it run, and what they take of a node."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from giveway._kube.client.informer import Lister
from giveway._kube.objects import storage
from giveway._kube.objects.core import Pod
from giveway._kube.objects.quantity import units
from giveway._kube.objects.storage import (
    SELECTED_NODE,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from giveway._kube.translate.constraints import requirements_of, selector_of
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.volume_supply import (
    VolumeSupply,
    attachments_resource,
    free_volumes_resource,
    hostname_of,
)
from giveway._model.constraints import NODE_NAME, Op, Requirement, Selector, selects

_SELECTS_ALL: Selector = ((),)
_INLINE_DISKS = (
    "aws_elastic_block_store",
    "azure_disk",
    "cinder",
    "gce_persistent_disk",
    "iscsi",
    "rbd",
    "vsphere_volume",
)
# Each label that can give a volume's zone or region, with the label that nodes have for it today.
_ZONE_LABELS = {
    f"{prefix}/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("zone", "region")
}


@dataclass
class VolumeNeeds:
    """This is what a pod's volumes add to its request."""

    selectors: list[tuple[str, Selector]] = field(default_factory=list)
    """The nodes that can use each volume, with the words that explain why another cannot."""
    extended: Counter[str] = field(default_factory=Counter)
    """The attachment slots and free local volumes that it takes of its node."""
    exclusive_claims: list[str] = field(default_factory=list)
    """The claims that only one pod may use at a time."""
    not_schedulable: NotSchedulable | None = None
    """Why the pod cannot be scheduled, if a volume keeps it from that."""


def volume_needs(pod: Pod, lister: Lister, supply: VolumeSupply) -> VolumeNeeds:
    needs = VolumeNeeds()
    for volume in pod.spec.volumes:
        if any(getattr(volume, source) for source in _INLINE_DISKS):
            problem = f"volume {volume.name} is an inline disk. Use a PersistentVolumeClaim."
            needs.not_schedulable = NotSchedulable(PendingReason.UNSUPPORTED, problem)
    for name, ephemeral in claim_names(pod).items():
        try:
            _add_claim(needs, usable_claim(pod, name, ephemeral, lister), lister, supply)
        except NotSchedulable as error:
            needs.not_schedulable = needs.not_schedulable or error
    return needs


def claim_names(pod: Pod) -> dict[str, bool]:
    """Return the name of each claim, and whether it is ephemeral: made for this pod alone."""
    names = {}
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim:
            names[volume.persistent_volume_claim.claim_name] = False
        elif volume.ephemeral:
            names[f"{pod.metadata.name}-{volume.name}"] = True
    return names


def usable_claim(pod: Pod, name: str, ephemeral: bool, lister: Lister) -> PersistentVolumeClaim:
    """Return one of a pod's claims, or raise NotSchedulable if the pod cannot use it."""
    claim = lister.get(storage.CLAIMS, pod.metadata.namespace, name)
    if claim is None:
        raise _waiting_for(name, "does not exist")
    owner = claim.metadata.controller
    if ephemeral and (owner is None or owner.uid != pod.metadata.uid):
        raise _waiting_for(name, "was not made for this pod")
    if claim.status.phase == "Lost":
        raise _waiting_for(name, "has lost its volume")
    if claim.metadata.deletion_timestamp and not pod.spec.node_name:
        raise _waiting_for(name, "is being deleted")
    return claim


def _waiting_for(claim_name: str, state: str) -> NotSchedulable:
    return NotSchedulable(PendingReason.WAITING_FOR_VOLUME, f"volume claim {claim_name} {state}.")


def _add_claim(
    needs: VolumeNeeds, claim: PersistentVolumeClaim, lister: Lister, supply: VolumeSupply
) -> None:
    name = claim.metadata.name
    if "ReadWriteOncePod" in claim.spec.access_modes:
        needs.exclusive_claims.append(name)

    if claim.is_bound:
        volume = lister.get(storage.VOLUMES, "", claim.spec.volume_name)
        if volume is None:
            raise _waiting_for(name, f"is bound to {claim.spec.volume_name}, which does not exist")
        nodes = node_selector_of(volume)
        driver = volume.spec.csi.driver if volume.spec.csi else ""
    else:
        storage_class = lister.get(storage.CLASSES, "", claim.spec.storage_class_name)
        if (
            not storage_class
            or storage_class.volume_binding_mode == "Immediate"
            or claim.spec.volume_name
        ):
            raise _waiting_for(name, "is not bound yet")
        candidates = matching_volumes(claim, lister)
        nodes = _nodes_for_unbound(claim, storage_class, candidates, lister)
        driver = storage_class.provisioner
        # Local volumes are counted, or a gang's pods would all rely on a node's one free disk.
        are_local = all(volume.is_free and hostname_of(volume) for volume in candidates)
        if candidates and are_local and not storage_class.provisions:
            needs.extended[free_volumes_resource(storage_class.metadata.name)] += 1

    if nodes != _SELECTS_ALL:
        needs.selectors.append((f"no volume there for claim {name}", nodes))
    if driver in supply.limited_drivers:
        needs.extended[attachments_resource(driver)] += 1


def _nodes_for_unbound(
    claim: PersistentVolumeClaim,
    storage_class: StorageClass,
    candidates: list[PersistentVolume],
    lister: Lister,
) -> Selector:
    """Return the nodes on which a claim could get a volume, whether an existing or a new one."""
    if selected := claim.metadata.annotations.get(SELECTED_NODE):
        return ((Requirement(NODE_NAME, Op.IN, (selected,)),),)
    alternatives = [option for volume in candidates for option in node_selector_of(volume)]
    if storage_class.provisions and all(volume.is_free for volume in candidates):
        alternatives.extend(_nodes_to_provision_for(claim, storage_class, lister))
    if not alternatives:
        problem = "matches no free volume, and none can be made for it"
        raise _waiting_for(claim.metadata.name, problem)
    return tuple(dict.fromkeys(alternatives))


def _nodes_to_provision_for(
    claim: PersistentVolumeClaim, storage_class: StorageClass, lister: Lister
) -> Iterator[tuple[Requirement, ...]]:
    """Yield alternatives that select the nodes where the class is allowed and has capacity."""
    allowed: Selector = tuple(
        tuple(
            Requirement(expression.key, Op.IN, expression.values)
            for expression in topology.match_label_expressions
        )
        for topology in storage_class.allowed_topologies
    )
    with_capacity = _SELECTS_ALL
    driver = lister.get(storage.CSI_DRIVERS, "", storage_class.provisioner)
    if driver and driver.spec.storage_capacity:
        with_capacity = tuple(
            requirements_of(pool.node_topology)
            for pool in lister.all(storage.CAPACITIES)
            if pool.storage_class_name == storage_class.metadata.name
            and units(pool.maximum_volume_size or pool.capacity or 0) >= claim.size
        )
    for topology, capacity in itertools.product(allowed or _SELECTS_ALL, with_capacity):
        yield topology + capacity


def node_selector_of(volume: PersistentVolume) -> Selector:
    """Return the nodes from which a volume can be used."""
    required = volume.required_nodes
    nodes = selector_of(required.node_selector_terms) if required else _SELECTS_ALL
    labels = volume.metadata.labels
    in_same_zone = tuple(
        Requirement(node_key, Op.IN, tuple(labels[key].split("__")))
        for key, node_key in _ZONE_LABELS.items()
        if key in labels
    )
    if not in_same_zone:
        return nodes
    in_no_zone = tuple(Requirement(key, Op.ABSENT) for key in _ZONE_LABELS)
    return tuple(option + zone for option in nodes for zone in (in_same_zone, in_no_zone))


def matching_volumes(claim: PersistentVolumeClaim, lister: Lister) -> list[PersistentVolume]:
    """Return the volume reserved for an unbound claim; else the free matches, smallest first."""
    meta = claim.metadata
    spec = claim.spec
    selector = (requirements_of(spec.selector),) if spec.selector else _SELECTS_ALL
    matches = []
    for volume in lister.by_name(storage.VOLUMES).values():
        if volume.size < claim.size or volume.spec.volume_mode != spec.volume_mode:
            continue
        reference = volume.spec.claim_ref
        if reference and (reference.namespace, reference.name) == (meta.namespace, meta.name):
            if reference.uid in ("", meta.uid):
                return [volume]
        elif (
            volume.is_free
            and volume.spec.storage_class_name == spec.storage_class_name
            and volume.spec.volume_attributes_class_name == spec.volume_attributes_class_name
            and set(spec.access_modes) <= set(volume.spec.access_modes)
            and selects(selector, volume.metadata.labels)
        ):
            matches.append(volume)
    return sorted(matches, key=lambda volume: (volume.size, volume.metadata.name))
