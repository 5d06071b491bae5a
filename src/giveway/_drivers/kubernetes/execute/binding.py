"""This module binds pods. A bind cannot be undone, so a gang's binds get a dry run first."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Mapping, Sequence

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.claims.allocation import (
    ClaimBinder,
    JobClaim,
    claims_of,
    has_made_claim,
)
from giveway._drivers.kubernetes.execute.provisioning import VolumeBinder, unbound_claims
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.stored.binding_record import REPORT_TO, Signer, annotations_for
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

log = logging.getLogger(__name__)

_RETRY_AFTER = 0.5


class Binder:
    """A binder binds pods to their assumed nodes. A pod that it cannot bind is queued again."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        signer: Signer,
        writer: BackgroundWriter,
        claim_binder: ClaimBinder,
        report_url: str | None,
    ) -> None:
        self._api = api
        self._driver = driver
        self._signer = signer
        self._writer = writer
        self._claim_binder = claim_binder
        self._report_url = report_url
        self._volume_binder = VolumeBinder(api, driver.informers)
        # Protected pods have a limit of their own, so that they never queue behind a large sweep.
        self._protected_limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._other_limit = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def bind(self, pods: Sequence[PodInfo], why: str) -> None:
        """Bind the pods of one job. `why` is the reason for its start, for the pods' Events."""
        claims = claims_of(pods)
        if not await self._prepare(pods, claims):
            unbound = pods
        elif len(pods) == 1:  # The usual case is spared a task.
            unbound = [] if await self._bind_pod(pods[0], why) else pods
        else:
            outcomes = await asyncio.gather(*(self._bind_pod(info, why) for info in pods))
            unbound = [info for info, is_bound in zip(pods, outcomes, strict=True) if not is_bound]
        if unbound:
            await self._claim_binder.give_back(claims, unbound)
            self._unassume(unbound)
        self._claim_binder.finish(claims)

    async def _prepare(self, pods: Sequence[PodInfo], claims: Sequence[JobClaim]) -> bool:
        """Do all that comes before the binds, for every pod. Say whether to go on."""
        need_volumes = [info for info in pods if unbound_claims(info, self._driver.informers)]
        # A volume cannot be given back as a device can, and a gang's first bind cannot either.
        to_try = pods if len(pods) > 1 or need_volumes else ()
        if to_try and not await _all_succeed(self._send(info, dry_run=True) for info in to_try):
            return False
        try:
            if need_volumes and not await self._get_volumes(pods, need_volumes):
                return False
            if claims and not await self._get_devices(pods, claims):
                return False
        finally:
            self._show_as_waiting(pods, {})
        to_name = list(filter(has_made_claim, pods))
        if to_name and not await _all_succeed(map(self._name_made_claim, to_name)):
            return False
        return all(map(_should_start, pods))

    async def _get_volumes(self, pods: Sequence[PodInfo], need_volumes: Sequence[PodInfo]) -> bool:
        waits = dict.fromkeys(pods, "its gang's volumes are provisioned")
        for info in need_volumes:
            names = ", ".join(unbound_claims(info, self._driver.informers))
            waits[info] = f"a volume is provisioned for {names}"
        self._show_as_waiting(pods, waits, PendingReason.WAITING_FOR_VOLUME)
        return await _all_succeed(self._bind_volumes(info) for info in need_volumes)

    async def _get_devices(self, pods: Sequence[PodInfo], claims: Sequence[JobClaim]) -> bool:
        def is_wanted() -> bool:
            return all(map(_should_start, pods))

        def on_waiting(awaited: Mapping[PodInfo, str]) -> None:
            waits = dict.fromkeys(pods, "its gang's devices are made ready")
            waits |= {info: f"it waits for {what}" for info, what in awaited.items()}
            self._show_as_waiting(pods, waits, PendingReason.WAITING_FOR_DEVICE)

        binder = self._claim_binder
        if not await binder.reserve(claims, is_wanted, self._back_off):
            return False
        return await binder.wait_for_devices(claims, is_wanted, self._back_off, on_waiting)

    def _show_as_waiting(
        self,
        pods: Sequence[PodInfo],
        waits: Mapping[PodInfo, str],
        reason: PendingReason = PendingReason.WAITING_FOR_DEVICE,
    ) -> None:
        """Have the pods' conditions and the status say that they wait, though they hold GPUs."""
        cache = self._driver.pods
        for info in pods:
            shown = cache.being_prepared.pop(info, None)
            if info in waits:
                why = f"node {info.node} is kept for it, while {waits[info]}."
                cache.being_prepared[info] = NotSchedulable(reason, why)
            if str(shown) != str(cache.being_prepared.get(info)):
                cache.mark_dirty(info.group)

    async def _bind_volumes(self, info: PodInfo) -> bool:
        return await self._succeeds(info, self._volume_binder.bind_volumes(info))

    async def _name_made_claim(self, info: PodInfo) -> bool:
        return await self._succeeds(info, self._claim_binder.name_made_claim(info))

    async def _succeeds(self, info: PodInfo, step: Awaitable[None]) -> bool:
        try:
            await step
        except NotSchedulable as why:
            self._back_off(info, why)
            return False
        return True

    async def _bind_pod(self, info: PodInfo, why: str) -> bool:
        node = info.node
        if not await self._send(info, dry_run=False):
            return False
        message = f"Bound to {node}: {why}."
        # An Event of its own would double the writes for those who run only bare pods.
        if (record := info.record) and not (record.protected or record.attributes.requeue):
            message += " It has no controller, so it would not come back from a preemption."
        self._writer.event(info.pod, "Scheduled", message)
        return True

    async def _send(self, info: PodInfo, *, dry_run: bool) -> bool:
        """Send a bind. Return False only once it is certain that the pod will not be bound."""
        may_have_landed = False
        while True:
            limit = self._protected_limit if info.bound_record.protected else self._other_limit
            try:
                with self._writer.urgent_write():
                    async with limit:
                        if info.deleted:
                            return False
                        if info.pod.spec.node_name:
                            return True
                        if not may_have_landed and not _should_start(info):
                            return False
                        await self._post(info, dry_run=dry_run)
                return True
            except ApiError as error:
                if error.is_unanswered and not dry_run and not may_have_landed:
                    log.warning("pod %s may or may not be bound: %s", info.pod.id, error)
                    may_have_landed = True
                # An earlier try that did land is also a reason for a refusal.
                is_bound = None if error.is_transient else await self._ask_if_bound(info)
                if is_bound:
                    return True
                if is_bound is False:
                    refusal = f"the API server refused to bind it to {info.node}: {error}"
                    self._back_off(info, NotSchedulable(PendingReason.BIND_REFUSED, refusal))
                    return False
            await asyncio.sleep(_RETRY_AFTER)

    async def _post(self, info: PodInfo, *, dry_run: bool) -> None:
        """Post a Binding, whose annotations the API server copies to the pod in the same write."""
        metadata = info.pod.metadata
        info.record_sent = self._signer.sign(metadata.uid, info.bound_record)
        annotations = annotations_for(info.bound_record, info.record_sent)
        if self._report_url:
            annotations[REPORT_TO] = self._report_url
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": metadata.name, "uid": metadata.uid, "annotations": annotations},
            "target": {"kind": "Node", "name": info.node},
        }
        query = {"dryRun": "All"} if dry_run else {}
        await self._api.send("POST", f"{info.pod.path}/binding", body, **query)

    async def _ask_if_bound(self, info: PodInfo) -> bool | None:
        """Ask the API server whether the pod is bound. Return None if it does not answer."""
        try:
            pod = await self._api.find(info.pod.path)
        except ApiError:
            return None
        if pod is None or pod["metadata"]["uid"] != info.pod.metadata.uid:
            return False
        return bool(pod["spec"].get("nodeName"))

    def _back_off(self, info: PodInfo, why: NotSchedulable) -> None:
        info.back_off(why, info.node or "", self._driver.clock.now())
        log.info("pod %s: %s", info.pod.id, why)
        if why.reason is PendingReason.WAITING_FOR_DEVICE:
            # Its condition would say so only until the next try, which may come within a second.
            message = f"Its devices are given back, because {why}"
            self._writer.event(info.pod, "DeviceFailed", message, warning=True)

    def _unassume(self, pods: Sequence[PodInfo]) -> None:
        """Make pending again those of the pods that were not bound."""
        for info in pods:
            if not info.pod.spec.node_name:
                info.assumed_node = None
                info.record = None
                info.claim_plans = ()
                info.record_sent = None
                info.being_evicted = False
        self._driver.pods.mark_stale(pods)


async def _all_succeed(steps: Iterable[Awaitable[bool]]) -> bool:
    return all(await asyncio.gather(*steps))


def _should_start(info: PodInfo) -> bool:
    """Say whether a pod has been neither deleted nor preempted since its start was decided."""
    return info.is_live and not info.bound_record.stopping
