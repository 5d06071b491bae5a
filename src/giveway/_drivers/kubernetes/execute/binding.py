"""This module binds pods. A bind cannot be undone, so a gang's binds get a dry run first."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterable, Iterator, Sequence

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.provisioning import VolumeBinder, unbound_claims
from giveway._drivers.kubernetes.sync.pod_info import BindFailure, PodInfo
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.stored.binding_record import REPORT_TO, Signer, annotations_for
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

log = logging.getLogger(__name__)

_RETRY_AFTER = 0.5
_LONGEST_BACKOFF = 300
_MAX_DOUBLINGS = 16


class Binder:
    """A binder binds pods to their assumed nodes. A pod that it cannot bind is queued again."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        signer: Signer,
        writer: BackgroundWriter,
        report_url: str | None,
    ) -> None:
        self._api = api
        self._driver = driver
        self._signer = signer
        self._writer = writer
        self._report_url = report_url
        self._volume_binder = VolumeBinder(api, driver.informers)
        # Protected pods have a limit of their own, so that they never queue behind a large sweep.
        self._protected_limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._other_limit = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def bind(self, pods: Sequence[PodInfo], why: str) -> None:
        """Bind the pods of one job. `why` is the reason for its start, for the pods' Events."""
        need_volumes = [info for info in pods if unbound_claims(info, self._driver.informers)]
        if (len(pods) > 1 or need_volumes) and not await self._prepare(pods, need_volumes):
            self._unassume(pods)
        elif len(pods) == 1:
            await self._bind_pod(pods[0], why)  # The usual case is spared a task.
        else:
            await asyncio.gather(*(self._bind_pod(info, why) for info in pods))

    async def _prepare(self, pods: Sequence[PodInfo], need_volumes: Sequence[PodInfo]) -> bool:
        """Try every bind in a dry run, and then bind the volumes. Say whether to go on."""
        if not await _all_succeed(self._send(info, dry_run=True) for info in pods):
            return False
        if need_volumes:
            with self._shown_as_waiting(pods, need_volumes):
                if not await _all_succeed(self._bind_volumes(info) for info in need_volumes):
                    return False
        return all(_should_start(info) for info in pods)

    @contextlib.contextmanager
    def _shown_as_waiting(
        self, pods: Sequence[PodInfo], need_volumes: Sequence[PodInfo]
    ) -> Iterator[None]:
        """Have the pods' conditions and the status say that they wait, though they hold GPUs."""
        cache = self._driver.pods
        for info in pods:
            why = f"node {info.node} is kept for it, while its gang's volumes are provisioned."
            if info in need_volumes:
                claims = ", ".join(unbound_claims(info, self._driver.informers))
                why = (
                    f"node {info.node} is kept for it, while a volume is provisioned for {claims}."
                )
            cache.being_prepared[info] = NotSchedulable(PendingReason.WAITING_FOR_VOLUME, why)
        cache.mark_dirty(pods[0].group)
        try:
            yield
        finally:
            for info in pods:
                del cache.being_prepared[info]
            cache.mark_dirty(pods[0].group)

    async def _bind_volumes(self, info: PodInfo) -> bool:
        try:
            await self._volume_binder.bind_volumes(info)
        except NotSchedulable as why:
            self._back_off(info, why)
            return False
        return True

    async def _bind_pod(self, info: PodInfo, why: str) -> None:
        node = info.node
        if await self._send(info, dry_run=False):
            message = f"Bound to {node}: {why}."
            # An Event of its own would double the writes for those who run only bare pods.
            if (record := info.record) and not (record.protected or record.attributes.requeue):
                message += " It has no controller, so it would not come back from a preemption."
            self._writer.event(info.pod, "Scheduled", message)
        else:
            self._unassume([info])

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
        """Keep a pod out of the queue for a second, and twice as long after each new failure."""
        now = self._driver.clock.now()
        earlier_failures = info.bind_failure.count if info.bind_failure else 0
        delay = min(2.0 ** min(earlier_failures, _MAX_DOUBLINGS), _LONGEST_BACKOFF)
        info.bind_failure = BindFailure(
            why, node=info.node or "", count=earlier_failures + 1, at=now, retry_at=now + delay
        )
        log.info("pod %s: %s", info.pod.id, why)

    def _unassume(self, pods: Sequence[PodInfo]) -> None:
        """Make pending again those of the pods that were not bound."""
        for info in pods:
            if not info.pod.spec.node_name:
                info.assumed_node = None
                info.record = None
                info.record_sent = None
                info.being_evicted = False
        self._driver.pods.mark_stale(pods)


async def _all_succeed(steps: Iterable[Awaitable[bool]]) -> bool:
    return all(await asyncio.gather(*steps))


def _should_start(info: PodInfo) -> bool:
    """Say whether a pod has been neither deleted nor preempted since its start was decided."""
    return info.is_live and not info.bound_record.stopping
