"""This module gives notice to pods, and evicts them."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence

from giveway._drivers.kubernetes.background_writer import BackgroundWriter, timestamp
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.pod_info import PodInfo, disruptions_of
from giveway._engine import STUCK_AFTER
from giveway._kube.client.api import MAX_IN_FLIGHT, STRATEGIC_MERGE, Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.stored.binding_record import NOTICE, Signer, annotations_for
from giveway._model.reasons import Cleared, Preempted, Reclaimed, StopReason

log = logging.getLogger(__name__)

_RETRY_AFTER = 1.0
_RETRY_GROWTH = 1.3
_LONGEST_RETRY_DELAY = 30.0
_NOTICE_IS_LATE_AFTER = 2.0
_GIVE_UP_AFTER = STUCK_AFTER / 2
_NO_EVICTION_FOR = 300.0


class Evictor:
    """An evictor writes a notice to a pod's annotations, and later calls the Eviction API."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        signer: Signer,
        writer: BackgroundWriter,
        before_eviction: Callable[[], Awaitable[None]],
    ) -> None:
        """`before_eviction` writes whatever has to be in place before a pod goes."""
        self._api = api
        self._driver = driver
        self._signer = signer
        self._writer = writer
        self._before_eviction = before_eviction
        self._limit = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def write_record(self, info: PodInfo) -> None:
        """Write a pod's record to its annotations, which also adds or removes its notice."""
        if info.record is None or not info.is_live:
            return
        uid = info.pod.metadata.uid
        info.record_sent = self._signer.sign(uid, info.record)
        annotations = {NOTICE: None, **annotations_for(info.record, info.record_sent)}
        await self._api.patch(info.pod.path, {"metadata": {"uid": uid, "annotations": annotations}})
        info.record_sent = None

    async def give_notice(self, info: PodInfo, grace: float) -> None:
        """Write a notice. `evict` waits for this, so a late notice still brings its whole grace."""
        if info.bind_in_flight:
            await asyncio.wait([info.bind_in_flight])
        began_at = self._driver.clock.now()
        while True:
            try:
                with self._writer.urgent_write():
                    async with self._limit:
                        await self.write_record(info)
                break
            except ApiError as error:
                # A webhook that is down gives a 500 too. Evicting without notice would lose work.
                if not error.is_transient and error.status != 500:
                    log.warning("cannot give notice to pod %s: %s", info.pod.id, error)
                    return
            await asyncio.sleep(_RETRY_AFTER)
        if self._driver.clock.now() - began_at > _NOTICE_IS_LATE_AFTER:
            await asyncio.sleep(grace)

    async def evict(self, pods: Sequence[PodInfo], reason: StopReason) -> None:
        """Evict the pods of one job, and try again for as long as any is refused.

        This gives up only if no pod has gone yet. After that, the others are of no use.
        """
        await _wait_for_binds_and_notices(pods)
        with self._writer.urgent_write():
            await self._before_eviction()
        give_up_at = self._driver.clock.now()
        # An idle pod may be in use again by a second try, and no job waits for its GPUs.
        if not isinstance(reason, Reclaimed):
            give_up_at += _GIVE_UP_AFTER
        remaining = _still_stopping(pods)
        all_still_run = True
        delay = _RETRY_AFTER
        while remaining:
            refusal = None
            if all_still_run and not _overrides_budgets(reason):
                refusal = self._check_budgets(remaining)
            if refusal is None:
                errors = await self._evict_each(remaining, reason)
                if not errors:
                    return
                may_have_landed = any(error.is_unanswered for error in errors.values())
                if len(errors) < len(remaining) or may_have_landed:
                    all_still_run = False
                remaining = list(errors)
                refusal = next((error for error in errors.values() if not error.is_transient), None)
            if refusal and all_still_run and self._driver.clock.now() > give_up_at:
                self._give_up(remaining, refusal, reason)
                break
            if refusal:
                pod = remaining[0].pod
                self._writer.event(pod, "EvictionRefused", str(refusal), warning=True, once=True)
            await asyncio.sleep(delay)
            delay = min(delay * _RETRY_GROWTH, _LONGEST_RETRY_DELAY)
            remaining = _still_stopping(remaining)
        for info in pods:
            info.being_evicted = False

    def _check_budgets(self, pods: Sequence[PodInfo]) -> ApiError | None:
        """Return a refusal unless all can go, as the API server would evict only part of a gang."""
        for budget_id, count in disruptions_of(pods).items():
            namespace, _, name = budget_id.partition("/")
            budget = self._driver.informers.get(DISRUPTION_BUDGETS, namespace, name)
            if budget is None or count > budget.allowed:
                return ApiError(429, f"disruption budget {budget_id} does not allow it")
        return None

    def _give_up(self, pods: Sequence[PodInfo], refusal: ApiError, reason: StopReason) -> None:
        """Withdraw the notice, and keep the engine from choosing the same victims at once."""
        # The engine follows budgets by itself. It would run into any other refusal again, and the
        # calendar would even into that of a budget whose count seems to allow the eviction.
        engine_knows = refusal.is_disruption_budget
        if isinstance(reason, Cleared) and self._check_budgets(pods) is None:
            engine_knows = False
        for info in pods:
            info.no_eviction_until = self._driver.clock.now() + _NO_EVICTION_FOR
            info.refuses_eviction = not engine_knows
            if info.group:
                info.group.broken_since = None
            message = f"It keeps running, because it cannot be evicted: {refusal}"
            self._writer.event(info.pod, "NoticeWithdrawn", message)
        log.warning("pod %s cannot be evicted, and keeps running: %s", pods[0].pod.id, refusal)
        self._driver.cancel_eviction(pods)

    async def _evict_each(
        self, pods: Sequence[PodInfo], reason: StopReason
    ) -> dict[PodInfo, ApiError]:
        """Try each pod once, and return the errors of those that were not evicted."""
        errors = await asyncio.gather(*(self._evict_pod(info, reason) for info in pods))
        return {info: error for info, error in zip(pods, errors, strict=True) if error}

    async def _evict_pod(self, info: PodInfo, reason: StopReason) -> ApiError | None:
        pod = info.pod
        options = _delete_options(info)
        message = f"Evicted: {reason.describe(self._driver.clock.now())}."
        try:
            with self._writer.urgent_write():
                async with self._limit:
                    try:
                        await self._post_eviction(pod, options)
                    except ApiError as error:
                        if not (_is_due_to_budgets(error) and _overrides_budgets(reason)):
                            raise
                        await self._delete(pod, options, message)
        except ApiError as error:
            is_gone = error.status == 404 or (error.status == 409 and "UID" in str(error))
            return None if is_gone else error
        self._writer.event(pod, _event_reason(reason), message)
        return None

    async def _post_eviction(self, pod: Pod, options: dict[str, object]) -> None:
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.metadata.name},
            "deleteOptions": options,
        }
        await self._api.send("POST", f"{pod.path}/eviction", body)

    async def _delete(self, pod: Pod, options: dict[str, object], message: str) -> None:
        """Delete a pod that its disruption budget protects."""
        # An eviction would set this condition, by which a Job knows that its pod did not fail.
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": message,
            "lastTransitionTime": timestamp(),
        }
        body = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        await self._api.patch(f"{pod.path}/status", body, STRATEGIC_MERGE)
        await self._api.send("DELETE", pod.path, options)
        log.warning("pod %s was deleted despite its disruption budget. %s", pod.id, message)


async def _wait_for_binds_and_notices(pods: Sequence[PodInfo]) -> None:
    tasks = [task for info in pods for task in (info.bind_in_flight, info.notice_in_flight) if task]
    if tasks:
        await asyncio.wait(tasks)


def _still_stopping(pods: Sequence[PodInfo]) -> list[PodInfo]:
    return [info for info in pods if info.is_live and info.record and info.record.stopping]


def _delete_options(info: PodInfo) -> dict[str, object]:
    # With a grace period of 0, the pod would vanish while its processes still held the GPUs.
    longest = max(1, math.ceil(info.bound_record.exit_within or 0))
    return {
        "gracePeriodSeconds": min(info.pod.spec.termination_grace_period_seconds, longest),
        "preconditions": {"uid": info.pod.metadata.uid},
    }


def _is_due_to_budgets(error: ApiError) -> bool:
    """Say whether an eviction was refused by a budget, or because several cover the pod."""
    return error.is_disruption_budget or "PodDisruptionBudget" in str(error)


def _overrides_budgets(reason: StopReason) -> bool:
    return isinstance(reason, Preempted) and reason.despite_budget is not None


def _event_reason(reason: StopReason) -> str:
    match reason:
        case Preempted():
            return "Preempted"
        case Reclaimed():
            return "Reclaimed"
        case Cleared():
            return "Cleared"
        case _:
            return "Stopped"
