"""Getting volumes for claims that wait for their first consumer."""

import asyncio
import time

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects import storage
from giveway._kube.objects.kinds import NODES
from giveway._kube.objects.storage import SELECTED_NODE, PersistentVolumeClaim
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.volumes import (
    claim_names,
    matching_volumes,
    node_selector_of,
    usable_claim,
)
from giveway._model.constraints import NODE_NAME, selects

_LOOK_EVERY = 0.1
_BOUND_WITHIN = 600.0


def has_unbound_claims(member: PodInfo, mirror: InformerCache) -> bool:
    namespace = member.pod.metadata.namespace
    claims = (mirror.get(storage.CLAIMS, namespace, name) for name in claim_names(member.pod))
    return not all(claim and claim.is_bound for claim in claims)


class Provisioner:
    def __init__(self, api: Api, mirror: InformerCache) -> None:
        self._api, self._mirror = api, mirror

    async def provide(self, member: PodInfo) -> None:
        """Returns when the pod's claims are bound within reach of its node, or it is called off."""
        give_up = time.monotonic() + _BOUND_WITHIN
        selected: set[str] = set()
        while member.is_live and member.assumed_on and not member.sealed.stopping:
            lookup = Lister(self._mirror)
            node = self._mirror.get(NODES, "", member.assumed_on)
            if node is None:
                raise NotSchedulable(
                    PendingReason.WAITING_FOR_VOLUME, f"node {member.assumed_on} has gone."
                )
            labels = node.metadata.labels | {NODE_NAME: member.assumed_on}
            names = claim_names(member.pod).items()
            claims = [usable_claim(member.pod, name, own, lookup) for name, own in names]
            waiting = [claim for claim in claims if not self._is_ready(claim, labels)]
            if not waiting:
                return
            if time.monotonic() > give_up:
                raise _failed(waiting[0], "was not bound in time")
            for claim in waiting:
                try:
                    await self._advance(claim, labels, selected)
                except ApiError as error:
                    if not error.is_transient and error.status != 409:
                        raise _failed(claim, f"cannot be bound: {error}") from None
            await asyncio.sleep(_LOOK_EVERY)

    def _is_ready(self, claim: PersistentVolumeClaim, labels: dict[str, str]) -> bool:
        volume = self._mirror.get(storage.VOLUMES, "", claim.spec.volume_name)
        if not claim.is_bound or volume is None:
            return False
        if not selects(node_selector_of(volume), labels):
            raise _failed(claim, f"got a volume that node {labels[NODE_NAME]} cannot reach")
        return True

    async def _advance(
        self, claim: PersistentVolumeClaim, labels: dict[str, str], selected: set[str]
    ) -> None:
        meta = claim.metadata
        if SELECTED_NODE in meta.annotations:
            selected.add(meta.uid)
        elif meta.uid in selected:
            raise _failed(claim, f"could not be provisioned for node {labels[NODE_NAME]}")
        if meta.uid in selected or claim.spec.volume_name:
            return
        offered = matching_volumes(claim, Lister(self._mirror))
        if not all(volume.is_free for volume in offered):
            return  # One is set aside for it, and the volume controller will finish the binding.
        volume = next((each for each in offered if selects(node_selector_of(each), labels)), None)
        kind = self._mirror.get(storage.CLASSES, "", claim.spec.storage_class_name)
        # Each write names the version that it rests on, so two claims never get one volume.
        if volume:
            reference = {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid}
            body = {
                "metadata": {
                    "resourceVersion": volume.metadata.resource_version,
                    "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"},
                },
                "spec": {
                    "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **reference}
                },
            }
            await self._api.patch(f"/api/v1/persistentvolumes/{volume.metadata.name}", body)
        elif kind and kind.provisions:
            choice = {SELECTED_NODE: labels[NODE_NAME]}
            await self._api.patch(
                f"/api/v1/namespaces/{meta.namespace}/persistentvolumeclaims/{meta.name}",
                {"metadata": {"resourceVersion": meta.resource_version, "annotations": choice}},
            )
        else:
            raise _failed(claim, f"has no free volume on node {labels[NODE_NAME]}")


def _failed(claim: PersistentVolumeClaim, how: str) -> NotSchedulable:
    return NotSchedulable(
        PendingReason.WAITING_FOR_VOLUME, f"volume claim {claim.metadata.name} {how}."
    )
