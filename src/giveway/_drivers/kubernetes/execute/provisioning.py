"""This module gets volumes for the claims that wait for their first consumer."""

import asyncio
import time

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects import storage
from giveway._kube.objects.kinds import NODES
from giveway._kube.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.volumes import (
    claim_names,
    matching_volumes,
    node_selector_of,
    usable_claim,
)
from giveway._model.constraints import NODE_NAME, selects

_POLL_EVERY = 0.1
_BIND_TIMEOUT = 600.0


def unbound_claims(info: PodInfo, informers: InformerCache) -> list[str]:
    namespace = info.pod.metadata.namespace
    claims = (
        (name, informers.get(storage.CLAIMS, namespace, name)) for name in claim_names(info.pod)
    )
    return [name for name, claim in claims if not (claim and claim.is_bound)]


class VolumeBinder:
    """This gives each claim a free volume, or has one provisioned, as kube-scheduler does."""

    def __init__(self, api: Api, informers: InformerCache) -> None:
        self._api = api
        self._informers = informers

    async def bind_volumes(self, info: PodInfo) -> None:
        """Wait until the pod's claims have volumes that its node can reach, or it is not to start.

        Raise NotSchedulable if that cannot be done.
        """
        give_up_at = time.monotonic() + _BIND_TIMEOUT
        provisioning: set[str] = set()
        while info.is_live and info.assumed_node and not info.bound_record.stopping:
            node_labels = self._labels_of(info.assumed_node)
            lister = Lister(self._informers)
            claims = [
                usable_claim(info.pod, name, is_ephemeral, lister)
                for name, is_ephemeral in claim_names(info.pod).items()
            ]
            waiting = [claim for claim in claims if not self._is_ready(claim, node_labels)]
            if not waiting:
                return
            if time.monotonic() > give_up_at:
                raise _failure(waiting[0], "was not bound in time")
            for claim in waiting:
                try:
                    await self._request_volume(claim, node_labels, provisioning)
                except ApiError as error:
                    if not error.is_transient and error.status != 409:
                        raise _failure(claim, f"cannot be bound: {error}") from None
            await asyncio.sleep(_POLL_EVERY)

    def _labels_of(self, node_name: str) -> dict[str, str]:
        node = self._informers.get(NODES, "", node_name)
        if node is None:
            raise NotSchedulable(PendingReason.WAITING_FOR_VOLUME, f"node {node_name} has gone.")
        return node.metadata.labels | {NODE_NAME: node_name}

    def _is_ready(self, claim: PersistentVolumeClaim, node_labels: dict[str, str]) -> bool:
        volume = self._informers.get(storage.VOLUMES, "", claim.spec.volume_name)
        if not claim.is_bound or volume is None:
            return False
        if not selects(node_selector_of(volume), node_labels):
            raise _failure(claim, f"got a volume that node {node_labels[NODE_NAME]} cannot reach")
        return True

    async def _request_volume(
        self, claim: PersistentVolumeClaim, node_labels: dict[str, str], provisioning: set[str]
    ) -> None:
        """Take the next step for a claim. `provisioning` has the uids of those seen with a node."""
        node_name = node_labels[NODE_NAME]
        if SELECTED_NODE in claim.metadata.annotations:
            provisioning.add(claim.metadata.uid)
            return
        if claim.metadata.uid in provisioning:
            # A provisioner removes the annotation to say that it has failed.
            raise _failure(claim, f"could not be provisioned for node {node_name}")
        if claim.spec.volume_name:
            return
        volumes = matching_volumes(claim, Lister(self._informers))
        if not all(volume.is_free for volume in volumes):
            return  # One is reserved for it, and the volume controller will finish the binding.
        for volume in volumes:
            if selects(node_selector_of(volume), node_labels):
                await self._reserve(volume, claim)
                return
        storage_class = self._informers.get(storage.CLASSES, "", claim.spec.storage_class_name)
        if not storage_class or not storage_class.provisions:
            raise _failure(claim, f"has no free volume on node {node_name}")
        await self._select_node(claim, node_name)

    async def _reserve(self, volume: PersistentVolume, claim: PersistentVolumeClaim) -> None:
        claim_ref = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "namespace": claim.metadata.namespace,
            "name": claim.metadata.name,
            "uid": claim.metadata.uid,
        }
        metadata = {
            # With the version named, two claims can never get one volume.
            "resourceVersion": volume.metadata.resource_version,
            "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"},
        }
        await self._api.patch(
            f"/api/v1/persistentvolumes/{volume.metadata.name}",
            {"metadata": metadata, "spec": {"claimRef": claim_ref}},
        )

    async def _select_node(self, claim: PersistentVolumeClaim, node_name: str) -> None:
        """Ask the claim's provisioner for a volume that this node can reach."""
        namespace = claim.metadata.namespace
        metadata = {
            "resourceVersion": claim.metadata.resource_version,
            "annotations": {SELECTED_NODE: node_name},
        }
        await self._api.patch(
            f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{claim.metadata.name}",
            {"metadata": metadata},
        )


def _failure(claim: PersistentVolumeClaim, what_happened: str) -> NotSchedulable:
    return NotSchedulable(
        PendingReason.WAITING_FOR_VOLUME, f"volume claim {claim.metadata.name} {what_happened}."
    )
