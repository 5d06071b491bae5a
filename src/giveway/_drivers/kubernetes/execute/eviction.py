"""Giving notice to pods, and evicting them."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.execute.writer import Writer, timestamp
from giveway._drivers.kubernetes.sync.pod_info import PodInfo, charges_of
from giveway._engine import STUCK_AFTER
from giveway._kube.client.api import STRATEGIC_MERGE, Api, ApiError
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.stored.binding_record import NOTICE, Signer, annotations_for
from giveway._model.reasons import Preempted, Reclaimed, StopReason

log = logging.getLogger(__name__)

_IN_FLIGHT = 96
_TRY_AGAIN_AFTER = 1.0
_LATE_AFTER = 2.0
_SLOWEST_RETRY = 30.0
_GIVE_UP_AFTER = STUCK_AFTER / 2
_SPARED_FOR = 300.0


class Evictor:
    def __init__(
        self,
        api: Api,
        driver: Driver,
        sealer: Signer,
        writer: Writer,
        prepare: Callable[[], Awaitable[None]],
    ) -> None:
        """`prepare` writes whatever has to be in place before a pod goes."""
        self._api, self._driver, self._sealer, self._writer = api, driver, sealer, writer
        self._prepare = prepare
        self._lane = asyncio.Semaphore(_IN_FLIGHT)

    async def write_record(self, member: PodInfo) -> None:
        pod, record = member.pod, member.record
        if record is None or not member.is_live:
            return
        member.record_sent = self._sealer.sign(pod.metadata.uid, record)
        annotations = {NOTICE: None, **annotations_for(record, member.record_sent)}
        await self._api.patch(
            pod.path, {"metadata": {"uid": pod.metadata.uid, "annotations": annotations}}
        )
        member.record_sent = None

    async def give_notice(self, member: PodInfo, grace: float) -> None:
        """A notice that could not be written at once still brings its whole grace."""
        if member.binding:
            await asyncio.wait([member.binding])
        began = self._driver.clock.now()
        while True:
            try:
                with self._writer.giving_way():
                    async with self._lane:
                        await self.write_record(member)
                break
            except ApiError as error:
                if not error.is_transient:
                    log.warning("cannot give notice to pod %s: %s", member.pod.id, error)
                    return
            await asyncio.sleep(_TRY_AGAIN_AFTER)
        if self._driver.clock.now() - began > _LATE_AFTER:
            await asyncio.sleep(grace)

    async def evict(self, members: Sequence[PodInfo], reason: StopReason) -> None:
        """It gives up only while no pod has gone. After that, the rest are of no use."""
        under_way = [task for m in members for task in (m.binding, m.noticing) if task]
        if under_way:
            await asyncio.wait(under_way)
        await self._prepare()
        # An idle pod may be in use again by a later try, and nothing waits for it.
        give_up_at = self._driver.clock.now() + _GIVE_UP_AFTER * (not isinstance(reason, Reclaimed))
        left, pause, whole = list(members), _TRY_AGAIN_AFTER, True
        while left := [m for m in left if m.is_live and m.record and m.record.stopping]:
            refusal = self._budget_in_the_way(left) if whole and not _overrides(reason) else None
            if refusal is None:
                errors = await asyncio.gather(*(self._evict(member, reason) for member in left))
                left = [member for member, error in zip(left, errors, strict=True) if error]
                if not left:
                    return
                whole &= all(error and not error.is_unanswered for error in errors)
                refusal = next(
                    (error for error in errors if error and not error.is_transient), None
                )
            if refusal and whole and self._driver.clock.now() > give_up_at:
                self._give_up(left, refusal)
                break
            if refusal:
                said = str(refusal)
                self._writer.event(left[0].pod, "EvictionRefused", said, warning=True, once=True)
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _SLOWEST_RETRY)
        for member in members:
            member.being_evicted = False

    def _budget_in_the_way(self, members: Sequence[PodInfo]) -> ApiError | None:
        """The API would let part of a gang go, and stop at the rest."""
        for name, count in charges_of(members).items():
            budget = self._driver.mirror.get(DISRUPTION_BUDGETS, *name.partition("/")[::2])
            if budget is None or count > budget.allowed:
                return ApiError(429, f"disruption budget {name} does not allow it")
        return None

    def _give_up(self, members: Sequence[PodInfo], why: ApiError) -> None:
        """The engine knows of budgets. Any other refusal it would only run into again."""
        for member in members:
            member.spared_until = self._driver.clock.now() + _SPARED_FOR
            member.refuses_eviction = not why.is_disruption_budget
            if member.group:
                member.group.broken_since = None
            self._writer.event(member.pod, "NoticeWithdrawn", f"It cannot be evicted: {why}")
        log.warning("pod %s cannot be evicted, and runs on: %s", members[0].pod.id, why)
        self._driver.reprieve(members)

    async def _evict(self, member: PodInfo, reason: StopReason) -> ApiError | None:
        pod, cap = member.pod, member.sealed.exit_within or 0
        # With 0, the pod would vanish while its processes still held the GPUs.
        seconds = min(pod.spec.termination_grace_period_seconds, max(1, math.ceil(cap)))
        options = {"gracePeriodSeconds": seconds, "preconditions": {"uid": pod.metadata.uid}}
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.metadata.name},
            "deleteOptions": options,
        }
        said = f"Evicted: {reason.describe(0)}."
        try:
            with self._writer.giving_way():
                async with self._lane:
                    try:
                        await self._api.send("POST", f"{pod.path}/eviction", body)
                    except ApiError as error:
                        by_budget = error.is_disruption_budget or "PodDisruptionBudget" in str(
                            error
                        )
                        if not (by_budget and _overrides(reason)):
                            raise
                        await self._delete(member, options, said)
        except ApiError as error:
            gone = error.status == 404 or (error.status == 409 and "UID" in str(error))
            return None if gone else error
        named = isinstance(reason, Preempted | Reclaimed)
        self._writer.event(pod, type(reason).__name__ if named else "Stopped", said)
        return None

    async def _delete(self, member: PodInfo, options: dict[str, object], said: str) -> None:
        """An eviction would set the condition, by which a Job knows that its pod did not fail."""
        pod = member.pod
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": said,
            "lastTransitionTime": timestamp(),
        }
        body = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        await self._api.patch(f"{pod.path}/status", body, STRATEGIC_MERGE)
        await self._api.send("DELETE", pod.path, options)
        log.warning("pod %s was deleted despite its disruption budget. %s", pod.id, said)


def _overrides(reason: StopReason) -> bool:
    return isinstance(reason, Preempted) and reason.despite_budget is not None
