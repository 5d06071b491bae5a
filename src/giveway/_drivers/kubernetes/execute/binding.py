"""Binding pods. A bind cannot be undone, so a gang's are tried without effect first."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.execute.provisioning import Provisioner, has_unbound_claims
from giveway._drivers.kubernetes.execute.writer import Writer
from giveway._drivers.kubernetes.sync.pod_info import BindFailure, PodInfo
from giveway._kube.client.api import Api, ApiError
from giveway._kube.stored.binding_record import REPORT_TO, Signer, annotations_for
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

log = logging.getLogger(__name__)

_IN_FLIGHT = 96
_TRY_AGAIN_AFTER = 0.5
_LONGEST_BACKOFF = 300


class Binder:
    def __init__(
        self, api: Api, driver: Driver, sealer: Signer, writer: Writer, report_to: str | None
    ) -> None:
        self._for_every_pod = {REPORT_TO: report_to} if report_to else {}
        self._api, self._driver, self._sealer, self._writer = api, driver, sealer, writer
        self._provisioner = Provisioner(api, driver.mirror)
        # Protected work has a lane of its own, so that it never queues behind a sweep.
        self._lanes = {protected: asyncio.Semaphore(_IN_FLIGHT) for protected in (True, False)}

    async def bind(self, members: Sequence[PodInfo], why: str) -> None:
        unprovided = [m for m in members if has_unbound_claims(m, self._driver.mirror)]
        if len(members) > 1 or unprovided:
            ready = await self._all([self._send(m, dry_run=True) for m in members])
            ready = ready and await self._all([self._provide(member) for member in unprovided])
            if not ready or not all(map(_is_wanted, members)):
                self._call_off(members)
                return
        if len(members) == 1:
            await self._bind_one(members[0], why)
        else:
            await asyncio.gather(*(self._bind_one(member, why) for member in members))

    async def _all(self, steps: list[Awaitable[bool]]) -> bool:
        return all(await asyncio.gather(*steps))

    async def _provide(self, member: PodInfo) -> bool:
        try:
            await self._provisioner.provide(member)
        except NotSchedulable as hold:
            self._set_back(member, hold)
            return False
        return True

    async def _bind_one(self, member: PodInfo, why: str) -> None:
        node = member.node
        if await self._send(member, dry_run=False):
            self._writer.event(member.pod, "Scheduled", f"Bound to {node}: {why}.")
        else:
            self._call_off([member])

    async def _send(self, member: PodInfo, *, dry_run: bool) -> bool:
        """False only once it is certain that the pod has not been bound, and will not be."""
        in_doubt = False
        while True:
            try:
                with self._writer.giving_way():
                    async with self._lanes[member.sealed.protected]:
                        if member.gone or member.pod.spec.node_name:
                            return not member.gone
                        if not in_doubt and not _is_wanted(member):
                            return False
                        await self._post(member, dry_run)
                return True
            except ApiError as error:
                in_doubt |= error.is_unanswered and not dry_run
                if not error.is_transient and (bound := await self._is_bound(member)) is not None:
                    if not bound:
                        refusal = f"the bind to {member.node} was refused: {error}"
                        self._set_back(member, NotSchedulable(PendingReason.BIND_REFUSED, refusal))
                    return bound
            await asyncio.sleep(_TRY_AGAIN_AFTER)

    async def _post(self, member: PodInfo, dry_run: bool) -> None:
        pod, record = member.pod, member.sealed
        member.record_sent = self._sealer.sign(pod.metadata.uid, record)
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": pod.metadata.name,
                "uid": pod.metadata.uid,
                "annotations": annotations_for(record, member.record_sent) | self._for_every_pod,
            },
            "target": {"kind": "Node", "name": member.node},
        }
        await self._api.send(
            "POST", f"{pod.path}/binding", body, **({"dryRun": "All"} if dry_run else {})
        )

    async def _is_bound(self, member: PodInfo) -> bool | None:
        """None if the server cannot say just now."""
        try:
            found = await self._api.find(member.pod.path)
        except ApiError:
            return None
        same = found is not None and found["metadata"]["uid"] == member.pod.metadata.uid
        return bool(found and same and found["spec"].get("nodeName"))

    def _set_back(self, member: PodInfo, why: NotSchedulable) -> None:
        now, count = self._driver.clock.now(), member.setback.count + 1 if member.setback else 1
        pause = min(1 << min(count - 1, 16), _LONGEST_BACKOFF)
        member.setback = BindFailure(why, member.node or "", count, now, now + pause)
        log.info("pod %s: %s", member.pod.id, why)

    def _call_off(self, members: Sequence[PodInfo]) -> None:
        for member in members:
            if not member.pod.spec.node_name:
                member.assumed_on = member.record = member.record_sent = None
                member.being_evicted = False
        self._driver.roster.review(members)


def _is_wanted(member: PodInfo) -> bool:
    return member.is_live and not member.sealed.stopping
