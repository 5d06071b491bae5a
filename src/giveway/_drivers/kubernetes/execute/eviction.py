"""This module gives notice to pods, and stops them by suspending their owner or by eviction."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.budget_draws import BudgetDraws
from giveway._drivers.kubernetes.execute.eviction_api import (
    delete_options,
    event_reason,
    is_due_to_budgets,
    is_gone,
    mark_as_disrupted,
    overrides_budgets,
    post_eviction,
    whole_seconds,
)
from giveway._drivers.kubernetes.execute.owner_stops import OwnerStopper
from giveway._drivers.kubernetes.execute.suspension import Suspender
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import STUCK_AFTER
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import NOTICE, Signer, annotations_for
from giveway._model.reasons import Cleared, Reclaimed, StopReason

log = logging.getLogger(__name__)

_RETRY_AFTER = 1.0
_RETRY_GROWTH = 1.3
_LONGEST_RETRY_DELAY = 30.0
_NOTICE_IS_LATE_AFTER = 2.0
_GIVE_UP_AFTER = STUCK_AFTER / 2
_NO_EVICTION_FOR = 300.0
_NOTICE_REFUSED_FOR = 60.0


class Evictor:
    """An evictor writes a notice to a pod's annotations, and later stops the pod.

    Where the job is the whole of its owner it suspends that. Otherwise it calls the Eviction API.
    """

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        signer: Signer,
        writer: BackgroundWriter,
        suspender: Suspender,
        before_eviction: Callable[[], Awaitable[None]],
    ) -> None:
        """`before_eviction` writes whatever has to be in place before a pod goes."""
        self._api = api
        self._driver = driver
        self._signer = signer
        self._writer = writer
        self._before_eviction = before_eviction
        self._budgets = BudgetDraws(driver.informers)
        self._owners = OwnerStopper(api, driver, writer, suspender, self._budgets, before_eviction)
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
                # A webhook that is down gives a 500 too. Evicting without notice would lose work,
                # but a pod on which it always fails must not keep its GPUs for ever.
                may_pass = self._driver.clock.now() < began_at + _NOTICE_REFUSED_FOR
                if not error.is_transient and not (error.status == 500 and may_pass):
                    log.warning("cannot give notice to pod %s: %s", info.pod.id, error)
                    message = f"It will be stopped without notice, which was refused: {error}"
                    self._writer.event(info.pod, "NoticeFailed", message, warning=True)
                    return
            await asyncio.sleep(_RETRY_AFTER)
        if self._driver.clock.now() - began_at > _NOTICE_IS_LATE_AFTER:
            await asyncio.sleep(grace)

    async def evict(self, pods: Sequence[PodInfo], reason: StopReason) -> None:
        """Stop the pods of one job, and try again for as long as any is refused.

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
        may_suspend = any(info.owner for info in remaining)
        delay = _RETRY_AFTER
        while remaining:
            refusal = None
            if may_suspend:
                try:
                    await self._owners.stop(remaining, reason)
                    may_suspend = False
                except ApiError as error:
                    refusal = None if error.is_transient else error
                all_still_run &= all(info.is_live for info in remaining)
                remaining = _still_stopping(remaining)
                if not remaining:
                    break
            if not may_suspend and all_still_run and not overrides_budgets(reason):
                refusal = self._budgets.refusal(remaining)
            if not may_suspend and refusal is None:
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

    def _give_up(self, pods: Sequence[PodInfo], refusal: ApiError, reason: StopReason) -> None:
        """Withdraw the notice, and keep the engine from choosing the same victims at once."""
        # The engine follows budgets by itself. It would run into any other refusal again, and the
        # calendar would even into that of a budget whose count seems to allow the eviction.
        engine_knows = refusal.is_disruption_budget
        if isinstance(reason, Cleared) and self._budgets.refusal(pods) is None:
            engine_knows = False
        for info in pods:
            info.no_eviction_until = self._driver.clock.now() + _NO_EVICTION_FOR
            info.refuses_eviction = not engine_knows
            if info.group:
                info.group.broken_since = None
            message = f"It keeps running, because it cannot be evicted: {refusal}"
            self._writer.event(info.pod, "NoticeWithdrawn", message)
        log.warning("pod %s cannot be evicted, and keeps running: %s", pods[0].pod.id, refusal)
        self._driver.recorder.cancel_eviction(pods)

    async def _evict_each(
        self, pods: Sequence[PodInfo], reason: StopReason
    ) -> dict[PodInfo, ApiError]:
        """Try each pod once, and return the errors of those that were not evicted."""
        errors = await asyncio.gather(*(self._evict_pod(info, reason) for info in pods))
        return {info: error for info, error in zip(pods, errors, strict=True) if error}

    async def _evict_pod(self, info: PodInfo, reason: StopReason) -> ApiError | None:
        pod = info.pod
        seconds = _time_to_exit(info)
        message = f"Evicted: {reason.describe(self._driver.clock.now())}."
        try:
            with self._writer.urgent_write():
                async with self._limit:
                    try:
                        await post_eviction(self._api, pod, seconds)
                    except ApiError as error:
                        if not (is_due_to_budgets(error) and overrides_budgets(reason)):
                            raise
                        await self._delete(pod, delete_options(pod, seconds), message)
        except ApiError as error:
            return None if is_gone(error) else error
        self._writer.event(pod, event_reason(reason), message)
        return None

    async def _delete(self, pod: Pod, options: dict[str, object], message: str) -> None:
        """Delete a pod that its disruption budget protects."""
        await mark_as_disrupted(self._api, pod, message)
        await self._api.send("DELETE", pod.path, options)
        log.warning("pod %s was deleted despite its disruption budget. %s", pod.id, message)


async def _wait_for_binds_and_notices(pods: Sequence[PodInfo]) -> None:
    tasks = [task for info in pods for task in (info.bind_in_flight, info.notice_in_flight) if task]
    if tasks:
        await asyncio.wait(tasks)


def _still_stopping(pods: Sequence[PodInfo]) -> list[PodInfo]:
    return [info for info in pods if info.is_live and info.record and info.record.stopping]


def _time_to_exit(info: PodInfo) -> int:
    longest = whole_seconds(info.bound_record.exit_within or 0)
    return min(info.pod.spec.termination_grace_period_seconds, longest)
