"""Where a pod's volumes let it run."""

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
from giveway._kube.translate.volume_supply import VolumeSupply, attachments, home_of, spares
from giveway._model.constraints import NODE_NAME, Op, Requirement, Selector, selects

_ANYWHERE: Selector = ((),)
_INLINE_DISKS = (
    "aws_elastic_block_store",
    "azure_disk",
    "cinder",
    "gce_persistent_disk",
    "iscsi",
    "rbd",
    "vsphere_volume",
)
_ZONE_LABELS = {
    f"{prefix}/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("zone", "region")
}


@dataclass
class VolumeNeeds:
    selectors: list[tuple[str, Selector]] = field(default_factory=list)
    extended: Counter[str] = field(default_factory=Counter)
    exclusive_claims: list[str] = field(default_factory=list)
    not_schedulable: NotSchedulable | None = None


def claim_names(pod: Pod) -> dict[str, bool]:
    """Each claim, and whether it is one that is made for this pod alone."""
    names = {}
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim:
            names[volume.persistent_volume_claim.claim_name] = False
        elif volume.ephemeral:
            names[f"{pod.metadata.name}-{volume.name}"] = True
    return names


def volume_needs(pod: Pod, lookup: Lister, supply: VolumeSupply) -> VolumeNeeds:
    needs = VolumeNeeds()
    for volume in pod.spec.volumes:
        if any(getattr(volume, kind) for kind in _INLINE_DISKS):
            problem = f"volume {volume.name} is an inline disk. Use a PersistentVolumeClaim."
            needs.not_schedulable = NotSchedulable(PendingReason.UNSUPPORTED, problem)
    for name, ephemeral in claim_names(pod).items():
        try:
            _add_claim(needs, usable_claim(pod, name, ephemeral, lookup), lookup, supply)
        except NotSchedulable as hold:
            needs.not_schedulable = needs.not_schedulable or hold
    return needs


def _wait(claim_name: str, state: str) -> NotSchedulable:
    return NotSchedulable(PendingReason.WAITING_FOR_VOLUME, f"volume claim {claim_name} {state}.")


def usable_claim(pod: Pod, name: str, ephemeral: bool, lookup: Lister) -> PersistentVolumeClaim:
    claim = lookup.get(storage.CLAIMS, pod.metadata.namespace, name)
    if claim is None:
        raise _wait(name, "does not exist")
    owner = claim.metadata.controller
    if ephemeral and (owner is None or owner.uid != pod.metadata.uid):
        raise _wait(name, "was not made for this pod")
    if claim.status.phase == "Lost":
        raise _wait(name, "has lost its volume")
    if claim.metadata.deletion_timestamp and not pod.spec.node_name:
        raise _wait(name, "is being deleted")
    return claim


def _add_claim(
    needs: VolumeNeeds, claim: PersistentVolumeClaim, lookup: Lister, supply: VolumeSupply
) -> None:
    name = claim.metadata.name
    if "ReadWriteOncePod" in claim.spec.access_modes:
        needs.exclusive_claims.append(name)
    if claim.is_bound:
        volume = lookup.get(storage.VOLUMES, "", claim.spec.volume_name)
        if volume is None:
            raise _wait(name, f"is bound to {claim.spec.volume_name}, which does not exist")
        reach, driver = node_selector_of(volume), volume.spec.csi.driver if volume.spec.csi else ""
    else:
        kind = lookup.get(storage.CLASSES, "", claim.spec.storage_class_name)
        if not kind or kind.volume_binding_mode == "Immediate" or claim.spec.volume_name:
            raise _wait(name, "is not bound yet")
        offered = matching_volumes(claim, lookup)
        reach, driver = _reach_when_bound(claim, kind, offered, lookup), kind.provisioner
        # Or the members of a gang would all count on a node's one spare disk.
        local = bool(offered) and all(each.is_free and home_of(each) for each in offered)
        if local and not kind.provisions:
            needs.extended[spares(kind.metadata.name)] += 1
    if reach != _ANYWHERE:
        needs.selectors.append((f"no volume there for claim {name}", reach))
    if driver in supply.limited_drivers:
        needs.extended[attachments(driver)] += 1


def _reach_when_bound(
    claim: PersistentVolumeClaim,
    kind: StorageClass,
    offered: list[PersistentVolume],
    lookup: Lister,
) -> Selector:
    if chosen := claim.metadata.annotations.get(SELECTED_NODE):
        return ((Requirement(NODE_NAME, Op.IN, (chosen,)),),)
    alternatives = [checks for volume in offered for checks in node_selector_of(volume)]
    if kind.provisions and all(volume.is_free for volume in offered):
        alternatives += _provisioned_within(claim, kind, lookup)
    if not alternatives:
        raise _wait(claim.metadata.name, "matches no free volume, and none can be made for it")
    return tuple(dict.fromkeys(alternatives))


def _provisioned_within(
    claim: PersistentVolumeClaim, kind: StorageClass, lookup: Lister
) -> Iterator[tuple[Requirement, ...]]:
    allowed: Selector = tuple(
        tuple(
            Requirement(each.key, Op.IN, each.values) for each in topology.match_label_expressions
        )
        for topology in kind.allowed_topologies
    )
    with_room = _ANYWHERE
    driver = lookup.get(storage.CSI_DRIVERS, "", kind.provisioner)
    if driver and driver.spec.storage_capacity:
        with_room = tuple(
            requirements_of(pool.node_topology)
            for pool in lookup.all(storage.CAPACITIES)
            if pool.storage_class_name == kind.metadata.name
            and units(pool.maximum_volume_size or pool.capacity or 0) >= claim.size
        )
    return (one + other for one, other in itertools.product(allowed or _ANYWHERE, with_room))


def node_selector_of(volume: PersistentVolume) -> Selector:
    """The nodes from which a volume can be used."""
    required = volume.spec.node_affinity and volume.spec.node_affinity.required
    reach = selector_of(required.node_selector_terms) if required else _ANYWHERE
    labels = volume.metadata.labels
    zones = tuple(
        Requirement(current, Op.IN, tuple(labels[key].split("__")))
        for key, current in _ZONE_LABELS.items()
        if key in labels
    )
    if not zones:
        return reach
    in_no_zone = tuple(Requirement(key, Op.ABSENT) for key in _ZONE_LABELS)
    return tuple(checks + place for checks in reach for place in (zones, in_no_zone))


def matching_volumes(claim: PersistentVolumeClaim, lookup: Lister) -> list[PersistentVolume]:
    """The volume set aside for an unbound claim; else those that suit it, smallest first."""
    meta, spec, found = claim.metadata, claim.spec, []
    wanted = (requirements_of(spec.selector),) if spec.selector else _ANYWHERE
    for volume in lookup.by_name(storage.VOLUMES).values():
        has, reference = volume.spec, volume.spec.claim_ref
        if volume.size < claim.size or has.volume_mode != spec.volume_mode:
            continue
        if reference and (reference.namespace, reference.name) == (meta.namespace, meta.name):
            if reference.uid in ("", meta.uid):
                return [volume]
        elif (
            volume.is_free
            and has.storage_class_name == spec.storage_class_name
            and has.volume_attributes_class_name == spec.volume_attributes_class_name
            and set(spec.access_modes) <= set(has.access_modes)
            and selects(wanted, volume.metadata.labels)
        ):
            found.append(volume)
    return sorted(found, key=lambda volume: (volume.size, volume.metadata.name))
