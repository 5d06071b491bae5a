"""This module frees the claims of binds that were begun and never finished, as after a crash.

Kubernetes frees a claim when its pod ends or goes, and never while the pod waits. Nothing is stored
for this: a claim is abandoned if it is held for a pod of ours that is not bound or being bound.
"""

import asyncio
import logging

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.claims.writes import ClaimKey, ClaimWriter, made_for
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.objects.dra import CLAIMS

log = logging.getLogger(__name__)

_RETRY_AFTER = 2.0


class AbandonedClaims:
    """This takes waiting pods' reservations off claims, and deletes the claims made for them."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        writer: BackgroundWriter,
        claim_writer: ClaimWriter,
    ) -> None:
        self._api = api
        self._driver = driver
        self._writer = writer
        self._claim_writer = claim_writer
        self._due: dict[ClaimKey, None] = {}
        self._has_work = asyncio.Event()

    def look_at(self, key: ClaimKey) -> None:
        """Free a claim soon, if it has been abandoned."""
        if self._abandoned_by(key):
            self._due[key] = None
            self._has_work.set()

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(MAX_IN_FLIGHT)))

    async def _work(self) -> None:
        while await self._has_work.wait():
            if not self._due:
                self._has_work.clear()
                continue
            key = next(iter(self._due))
            del self._due[key]
            try:
                await self._free(key)
            except ApiError as error:
                if not error.is_transient:
                    message = f"Claim {key[1]} is kept for it, and cannot be freed: {error}"
                    for info in self._abandoned_by(key):
                        self._writer.event(info.pod, "ClaimStuck", message, warning=True, once=True)
                asyncio.get_running_loop().call_later(_RETRY_AFTER, self.look_at, key)

    async def _free(self, key: ClaimKey) -> None:
        # While it is open, no new bind can reserve it, and then lose that reservation to this.
        async with self._claim_writer.open(key) as opened:
            pods = [info for info in self._abandoned_by(key) if await self._is_sure(info, key)]
            if pods:
                await opened.release({info.pod.metadata.uid for info in pods})
                log.info("claim %s/%s was given back, since its bind was never finished", *key)

    async def _is_sure(self, info: PodInfo, key: ClaimKey) -> bool:
        """Ask the API server, since a pod that runs must never lose its devices to an old cache."""
        pod = await self._api.find(info.pod.path)
        if pod is None or pod["metadata"]["uid"] != info.pod.metadata.uid:
            return True
        if not pod["spec"].get("nodeName"):
            return True
        named = pod["status"].get("extendedResourceClaimStatus", {}).get("resourceClaimName")
        claim = self._driver.informers.get(CLAIMS, *key)
        return claim is not None and made_for(claim) is not None and named != key[1]

    def _abandoned_by(self, key: ClaimKey) -> list[PodInfo]:
        namespace, name = key
        claim = self._driver.informers.get(CLAIMS, namespace, name)
        if claim is None:
            return []
        holders = {holder.uid: holder.name for holder in claim.status.reserved_for}
        if (owner_uid := made_for(claim)) and (owner := claim.metadata.controller):
            holders[owner_uid] = owner.name
        abandoned_by = []
        for uid, pod_name in holders.items():
            info = self._driver.pods.by_id.get(f"{namespace}/{pod_name}")
            if info is None or info.pod.metadata.uid != uid or not info.managed:
                continue
            if any(plan.name == name for plan in info.claim_plans):
                continue
            # A pod may have been bound with a newer claim than one that was made for it before.
            named = info.pod.status.extended_resource_claim_status
            is_replaced = uid == owner_uid and not (named and named.resource_claim_name == name)
            if not info.pod.spec.node_name or is_replaced:
                abandoned_by.append(info)
        return abandoned_by
