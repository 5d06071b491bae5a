"""This module stops a job by suspending its owner, where the job is the whole of that owner."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.budget_draws import BudgetDraws
from giveway._drivers.kubernetes.execute.eviction_api import (
    event_reason,
    is_due_to_budgets,
    is_gone,
    making_room,
    mark_as_disrupted,
    overrides_budgets,
    post_eviction,
)
from giveway._drivers.kubernetes.execute.suspension import NotSuspended, Suspender
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import STUCK_AFTER, goes_on_at_limit
from giveway._kube.client.api import MAX_IN_FLIGHT, STRATEGIC_MERGE, Api, ApiError
from giveway._kube.objects.batch import JOBS
from giveway._kube.stored.ending import Ending
from giveway._kube.translate.steering import REQUEUE_AT_LIMIT
from giveway._kube.translate.suspension import Owner
from giveway._model.reasons import (
    Cancelled,
    Cleared,
    Preempted,
    Reclaimed,
    Requeued,
    StopReason,
    TimeLimitReached,
)

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1
_JOB_ACTS_WITHIN = 2.0
"""The Job controller has a low rate limit, so after this long we do its work for it."""
_OPERATOR_ACTS_WITHIN = STUCK_AFTER * 2 / 3
_BUDGET_COUNTS_WITHIN = 2.0
_JOB_TRACKING = "batch.kubernetes.io/job-tracking"

_MayEnd = TimeLimitReached | Preempted | Cleared | Reclaimed
"""These stops end an owner if its keys say so."""


class OwnerStopper:
    """This decides whether a stop suspends an owner, and sees that the owner's pods then go."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        writer: BackgroundWriter,
        suspender: Suspender,
        budgets: BudgetDraws,
        before_eviction: Callable[[], Awaitable[None]],
    ) -> None:
        self._api = api
        self._driver = driver
        self._writer = writer
        self._suspender = suspender
        self._budgets = budgets
        self._before_eviction = before_eviction
        self._limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._notices_over: dict[str, asyncio.Event] = {}
        """By the uid of each owner whose pods' notices are being waited out."""

    async def stop(self, pods: Sequence[PodInfo], reason: StopReason) -> None:
        """Suspend each of these pods' owners that has no other work, and wait for its pods to go.

        Whatever is left is to be evicted. Raise ApiError if that has to wait for another try.
        """
        owners = {info.owner.uid: info.owner for info in pods if info.owner}
        if _suspends(pods[0], reason) and not isinstance(reason, Preempted | Cleared):
            for owner in owners.values():
                await self._wait_for_other_pods(owner)
        async with contextlib.AsyncExitStack() as stack:
            # A pod must not be evicted while its owner is being suspended for another's sake.
            for uid in sorted(owners):
                await stack.enter_async_context(self._locks.setdefault(uid, asyncio.Lock()))
            pods = [info for info in pods if info.is_live]
            if not pods or not _suspends(pods[0], reason):
                return
            wholes = [
                (owner, running)
                for owner in owners.values()
                if (running := self._whole_of(owner, pods))
            ]
            if wholes:
                await self._stop_wholes(wholes, pods, reason)

    async def _wait_for_other_pods(self, owner: Owner) -> None:
        """If all of an owner's pods are under notice, let each save, so that they go as one.

        Each of those pods comes here, and only the first keeps looking at the others.
        """
        if owner.uid in self._locks:
            return  # It is being stopped already.
        if over := self._notices_over.get(owner.uid):
            await over.wait()
            return

        def is_over() -> bool:
            pods = self._driver.pods.by_owner.get(owner.uid, ())
            running = [info for info in pods if info.is_live and info.record]
            return not all(map(_reason_of, running)) or all(map(_has_had_notice, running))

        self._notices_over[owner.uid] = asyncio.Event()
        try:
            await asyncio.sleep(0)  # Those that are stopped in the same step share this look.
            await self._wait_until(is_over, self._driver.engine.policy.preemption.longest_grace)
        finally:
            self._notices_over.pop(owner.uid).set()

    def _whole_of(self, owner: Owner, pods: Sequence[PodInfo]) -> list[PodInfo]:
        """Return an owner's running pods, or none unless all of them are to go with `pods`."""
        stopped = set(pods)
        cores = {info.group for info in pods if info.bound_record.in_core}
        running = []
        for info in self._driver.pods.by_owner.get(owner.uid, ()):
            if info.is_live and info.node:
                is_launcher = bool(cores) and not info.managed and not info.uses_gpus
                if not (info in stopped or info.group in cores or is_launcher or _is_due(info)):
                    return []
                running.append(info)
        return running

    async def _stop_wholes(
        self, wholes: list[tuple[Owner, list[PodInfo]]], pods: list[PodInfo], reason: StopReason
    ) -> None:
        others = list({info for _, running in wholes for info in running}.difference(pods))
        others_refusal = None
        if not _suspends_despite_budgets(reason):
            if refusal := self._budgets.refusal(pods):
                raise refusal
            others_refusal = self._budgets.refusal([*pods, *others])
        with self._budgets.drawing([*pods, *others]) as budgets_have_counted:
            if refusal := await self._rehearse_evictions(pods, reason):
                raise refusal
            if refusal := others_refusal or await self._rehearse_evictions(others, reason):
                if refusal.is_transient:
                    raise refusal
                self._tell_of_eviction(pods, f"its owner's other pods may not go: {refusal}")
                return
            errors = await asyncio.gather(
                *(self._stop_whole(owner, running, reason) for owner, running in wholes)
            )
            if not all(info.is_live for info in pods):
                await self._wait_until(budgets_have_counted, _BUDGET_COUNTS_WITHIN)
        if error := next(filter(None, errors), None):
            raise error

    async def _rehearse_evictions(
        self, pods: Sequence[PodInfo], reason: StopReason
    ) -> ApiError | None:
        """Return whatever would refuse an eviction, since an owner deletes its pods unasked."""

        async def rehearse(info: PodInfo) -> ApiError | None:
            try:
                async with self._limit:
                    await post_eviction(self._api, info.pod, 1, dryRun="All")
            except ApiError as error:
                is_overridden = is_due_to_budgets(error) and _suspends_despite_budgets(reason)
                return None if is_overridden or is_gone(error) else error
            return None

        with self._writer.urgent_write():
            return next(filter(None, await asyncio.gather(*map(rehearse, pods))), None)

    async def _stop_whole(
        self, owner: Owner, running: Sequence[PodInfo], reason: StopReason
    ) -> ApiError | None:
        """Suspend one owner, or tell its pods why not. Return an error that may pass."""
        now = self._driver.clock.now()
        for info in self._driver.pods.by_owner.get(owner.uid, ()):
            if info.is_pending and not info.gang:
                self._driver.restarts.note_swept_along(info, now)
        try:
            with self._writer.urgent_write():
                await asyncio.gather(*(self._excuse(info, reason) for info in running))
                await self._before_eviction()
                if isinstance(reason, _MayEnd) and any(_ends(info, reason) for info in running):
                    attempts = self._driver.restarts.attempts_of(owner.uid)
                    await self._end(owner, Ending(reason, now, attempts))
                await self._suspender.suspend(owner)
        except NotSuspended as error:
            self._tell_of_eviction(running, f"{owner} cannot be suspended: {error}")
            return None
        except ApiError as error:
            return error

        patience = _JOB_ACTS_WITHIN if owner.kind is JOBS else _OPERATOR_ACTS_WITHIN
        await self._wait_until(lambda: not any(info.is_live for info in running), patience)
        for info in running:
            if not info.is_live:
                own_reason = _reason_of(info) or reason
                message = f"Stopped by suspending {owner}: {own_reason.describe(now)}."
                self._writer.event(info.pod, event_reason(own_reason), message)
        if left := [info for info in running if info.is_live and info.being_evicted]:
            self._tell_of_eviction(left, f"{owner} was suspended, but has not deleted it in time")
            await asyncio.gather(*map(self._stop_tracking, left))
        return None

    async def _end(self, owner: Owner, ending: Ending) -> None:
        """An owner that refuses this, as with full annotations, must not save its pods by that."""
        try:
            await self._suspender.set_ending(owner, ending)
        except ApiError as error:
            if error.is_transient:
                raise
            raise NotSuspended(str(error)) from None

    async def _excuse(self, info: PodInfo, reason: StopReason) -> None:
        """Keep a Job's failure policy from taking the exit of this pod for an error of its own."""
        if not (info.workload and info.workload.needs_disruption_condition):
            return
        message = f"Stopped: {reason.describe(self._driver.clock.now())}."
        try:
            async with self._limit:
                await mark_as_disrupted(self._api, info.pod, message)
        except ApiError as error:
            if error.is_transient:
                raise
            if not is_gone(error):
                log.warning("the stop of pod %s may fail its Job: %s", info.pod.id, error)

    async def _stop_tracking(self, info: PodInfo) -> None:
        """Do as a suspended Job does before it deletes a pod, so that it counts no failure."""
        pod = info.pod
        metadata = {"uid": pod.metadata.uid, "$deleteFromPrimitiveList/finalizers": [_JOB_TRACKING]}
        write = partial(self._api.patch, pod.path, {"metadata": metadata}, STRATEGIC_MERGE)
        try:
            with self._writer.urgent_write():
                async with self._limit:
                    await making_room(self._api, pod, write)
        except ApiError as error:
            if not is_gone(error):
                log.warning("the eviction of pod %s may count as a failure: %s", pod.id, error)

    def _tell_of_eviction(self, pods: Sequence[PodInfo], why: str) -> None:
        message = f"It is evicted, since {why.rstrip('.')}."
        for info in pods:
            if info.being_evicted:
                log.warning("pod %s: %s", info.pod.id, message)
                self._writer.event(info.pod, "EvictedInstead", message, warning=True, once=True)

    async def _wait_until(self, is_done: Callable[[], bool], at_most: float) -> None:
        deadline = self._driver.clock.now() + at_most
        while not is_done() and self._driver.clock.now() < deadline:
            await asyncio.sleep(_LOOK_EVERY)


def _suspends(info: PodInfo, reason: StopReason | None) -> bool:
    """Say whether a pod's work has to be able to come back as it was, with no failure counted."""
    if isinstance(reason, TimeLimitReached):
        return info.steering.at_limit is not None
    if isinstance(reason, Reclaimed):
        return info.steering.ends_at_reclaim
    return isinstance(reason, Preempted | Cleared | Cancelled | Requeued)


def _suspends_despite_budgets(reason: StopReason) -> bool:
    """A budget guards work against others, and whoever may annotate an owner may suspend it too."""
    return isinstance(reason, Cancelled | Requeued) or overrides_budgets(reason)


def _ends(info: PodInfo, reason: _MayEnd) -> bool:
    if isinstance(reason, Reclaimed):
        return info.steering.ends_at_reclaim
    if isinstance(reason, Preempted | Cleared):
        return info.steering.ends_at_preemption
    if info.steering.at_limit is None or info.record is None:
        return False
    return not goes_on_at_limit(info.steering.at_limit == REQUEUE_AT_LIMIT, info.record.progress)


def _reason_of(info: PodInfo) -> StopReason | None:
    return info.record.stopping.reason if info.record and info.record.stopping else None


def _is_due(info: PodInfo) -> bool:
    """Say whether a pod of another job is being stopped too, and has had all of its notice."""
    return _has_had_notice(info) and _suspends(info, _reason_of(info))


def _has_had_notice(info: PodInfo) -> bool:
    return info.being_evicted and (info.notice_in_flight is None or info.notice_in_flight.done())
