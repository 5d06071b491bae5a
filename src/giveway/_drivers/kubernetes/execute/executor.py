"""This module carries out the driver's decisions in the cluster."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.binding import Binder
from giveway._drivers.kubernetes.execute.claims.allocation import ClaimBinder
from giveway._drivers.kubernetes.execute.eviction import Evictor
from giveway._drivers.kubernetes.execute.slow_exits import SlowExits
from giveway._drivers.kubernetes.execute.steering_answers import SteeringAnswers
from giveway._drivers.kubernetes.execute.suspension import Suspender
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.deadline_notes import pods_with_changed_deadline
from giveway._drivers.kubernetes.sync.desired_jobs import SNOOZE_COMMAND, PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.client.api import Api
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import QUEUED, RECORD, Signer
from giveway._kube.stored.deadline_note import DEADLINE_NOTE, encode_note
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.decisions import (
    CancelEviction,
    Decision,
    FlagDeadline,
    GiveNotice,
    MarkIdle,
    Promote,
    Start,
    Stop,
)
from giveway._model.reasons import Cleared, DeadlineAtRisk, DeadlineMissed, Escalated
from giveway._protocol.units import show_duration

log = logging.getLogger(__name__)

_DID_NOT_SAVE = "It declares that it saves on notice, but it stopped without reporting a save."
_NO_SAVE_REPORTED = "It reported no save after its notice, so it was given its whole grace period."
_NOTICE_WITHDRAWN = "It keeps running, because the eviction is not needed any more."
_DEADLINE_IS_FIXED = (
    "A change to giveway.dev/deadline or giveway.dev/escalate does nothing for a pod that is "
    "bound. Set giveway.dev/new-deadline or giveway.dev/new-escalate."
)
_DEADLINE_EVENTS = {
    Escalated: "Promoted",
    DeadlineAtRisk: "DeadlineAtRisk",
    DeadlineMissed: "DeadlineMissed",
}


class Executor:
    """This listener starts a task for each bind, notice and eviction, and tells pods by Events."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        signer: Signer,
        writer: BackgroundWriter,
        tasks: asyncio.TaskGroup,
        suspender: Suspender,
        claim_binder: ClaimBinder,
        *,
        before_eviction: Callable[[], Awaitable[None]],
        report_url: str | None,
    ) -> None:
        self._api = api
        self._driver = driver
        self._signer = signer
        self._writer = writer
        self._tasks = tasks
        self._answers = SteeringAnswers(driver, writer, suspender)
        self._binder = Binder(api, driver, signer, writer, claim_binder, report_url)
        self._claim_binder = claim_binder
        self._evictor = Evictor(api, driver, signer, writer, suspender, before_eviction)
        self._slow_exits = SlowExits(api, driver, writer)
        self._binds: set[asyncio.Task[None]] = set()
        self._stops: set[asyncio.Task[None]] = set()
        """The notices and evictions that are under way."""

    async def close(self, timeout: float) -> bool:
        """Give the binds some time to end, and cancel every task. Say whether they did end."""
        if self._binds:
            await asyncio.wait(self._binds, timeout=timeout)
        binds_ended = not self._binds
        for task in (*self._binds, *self._stops):
            task.cancel()
        return binds_ended

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        match outcome_of_notice(info, before):
            case NoticeOutcome.UNSAVED:
                self._writer.event(info.pod, "DidNotSave", _DID_NOT_SAVE, warning=True)
            case NoticeOutcome.UNREPORTED:
                self._writer.event(info.pod, "NoSaveReported", _NO_SAVE_REPORTED)

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        pods = desired.pods
        if not pods:
            return
        match decision:
            case Start():
                self._start(decision, pods)
            case GiveNotice():
                self._give_notice(decision, pods)
            case MarkIdle():
                self._warn_of_idleness(decision, pods)
            case Promote() | FlagDeadline():
                self._tell_of_deadline(decision, pods)
            case CancelEviction():
                for info in pods:
                    self._writer.event(info.pod, "NoticeWithdrawn", _NOTICE_WITHDRAWN)
            case Stop():
                self._stop(decision, pods)

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        now = self._driver.clock.now()
        self._slow_exits.on_step_finished(groups)
        self._claim_binder.on_step_finished()
        self._answers.on_step_finished(groups)
        for group in groups:
            self._warn_if_broken(group)
            for info in pods_with_changed_deadline(group.pods):
                self._writer.advise(info.pod, _DEADLINE_IS_FIXED)
            for info in group.pods:
                if info.record and info.pod.spec.node_name and info.is_live:
                    self._warn_of_bad_snooze(info)
                    self._sync_record(info, now)
                if info.is_pending:
                    self._sync_queued_at(info)
                if info.deadline_note and info.managed and info.is_live:
                    self._sync_deadline_note(info, encode_note(info.deadline_note))

    def _start(self, start: Start, pods: Sequence[PodInfo]) -> None:
        why = start.reason.describe(self._driver.clock.now())
        log.info("%s starts: %s", start.job_id, why)
        task = self._spawn(self._binds, self._bind(pods, why))
        for info in pods:
            info.bind_in_flight = task

    async def _bind(self, pods: Sequence[PodInfo], why: str) -> None:
        await self._binder.bind(pods, why)
        for info in pods:
            if info.bind_in_flight is asyncio.current_task():
                info.bind_in_flight = None
            self._writer.advise(info.pod, *info.warnings)
            self._warn_of_fragile_extra(info)

    def _warn_of_fragile_extra(self, info: PodInfo) -> None:
        """A pod beyond its gang's minimum is evicted by itself, though the gang is suspended."""
        workload = info.workload
        is_extra = info.gang and info.record and not info.record.in_core
        if is_extra and workload and workload.suspends and workload.eviction_warning:
            self._writer.advise(info.pod, workload.eviction_warning)

    def _give_notice(self, notice: GiveNotice, pods: Sequence[PodInfo]) -> None:
        now = self._driver.clock.now()
        why = notice.reason.describe(now)
        grace = notice.deadline - now
        time_left = show_duration(grace)
        if not isinstance(notice.reason, Cleared):  # Monitoring logs those.
            log.info("%s has %s to stop: %s", notice.job_id, time_left, why)
        if grace <= 0:
            return
        for info in pods:
            self._writer.event(info.pod, "Notice", f"It will be stopped in {time_left}: {why}.")
            # This keeps the end of the step from queueing the same write.
            info.record_sent = self._signer.sign(info.pod.metadata.uid, info.bound_record)
            if info.notice_in_flight:
                info.notice_in_flight.cancel()
            info.notice_in_flight = self._spawn(self._stops, self._evictor.give_notice(info, grace))

    def _stop(self, stop: Stop, pods: Sequence[PodInfo]) -> None:
        to_evict = [info for info in pods if not info.being_evicted]
        if not to_evict:
            return
        for info in to_evict:
            info.being_evicted = True
        self._spawn(self._stops, self._evictor.evict(to_evict, stop.reason))

    def _warn_of_idleness(self, decision: MarkIdle, pods: Sequence[PodInfo]) -> None:
        why = decision.reason.describe(self._driver.clock.now())
        for info in pods:
            message = f"It is idle: {why}."
            if decision.reason.stop_at:
                message += f" To keep it: {SNOOZE_COMMAND.format(info.pod.id)}"
            self._writer.event(info.pod, "Idle", message, warning=True)

    def _tell_of_deadline(self, decision: Promote | FlagDeadline, pods: Sequence[PodInfo]) -> None:
        what = decision.reason.describe(self._driver.clock.now())
        reason = _DEADLINE_EVENTS[type(decision.reason)]
        message = f"{what[0].upper()}{what[1:]}."
        for info in pods:
            self._writer.event(
                info.pod, reason, message, warning=isinstance(decision, FlagDeadline)
            )

    def _warn_if_broken(self, group: PodGroup) -> None:
        """Tell a gang's running pods, once, that it has lost one."""
        is_broken = group.broken_since is not None and bool(group.lost_tasks)
        if is_broken and not group.break_announced:
            timeout = self._driver.engine.policy.kubernetes.gang_timeout + group.extra_time
            message = (
                "Its gang has lost a pod, and will be stopped "
                f"unless the pod is replaced within {show_duration(timeout)}."
            )
            for info in group.pods:
                if info.is_live and info.node:
                    self._writer.event(info.pod, "GangBroken", message, warning=True)
        group.break_announced = is_broken

    def _warn_of_bad_snooze(self, info: PodInfo) -> None:
        """Report an invalid snooze. A running pod has no condition that could show it."""
        if info.not_schedulable and "snooze-until" in str(info.not_schedulable):
            self._writer.advise(info.pod, str(info.not_schedulable))

    def _sync_queued_at(self, info: PodInfo) -> None:
        metadata = info.pod.metadata
        at = info.queued_at
        signed = None if at is None else self._signer.sign_text(metadata.uid, repr(at))
        if metadata.annotations.get(QUEUED) != signed:
            patch = {"metadata": {"uid": metadata.uid, "annotations": {QUEUED: signed}}}
            self._writer.enqueue((info, "queued"), partial(self._api.patch, info.pod.path, patch))

    def _sync_record(self, info: PodInfo, now: float) -> None:
        """Rewrite a pod's annotation if it differs from our record, whoever has changed either."""
        record = info.bound_record
        if record.stopping and record.stopping.deadline <= now:
            return
        metadata = info.pod.metadata
        signed = self._signer.sign(metadata.uid, record)
        if metadata.annotations.get(RECORD) == signed:
            info.record_sent = None
        elif info.record_sent != signed:
            self._writer.enqueue((info, "record"), partial(self._evictor.write_record, info))

    def _sync_deadline_note(self, info: PodInfo, text: str) -> None:
        metadata = info.pod.metadata
        if metadata.annotations.get(DEADLINE_NOTE) != text:
            patch = {"metadata": {"uid": metadata.uid, "annotations": {DEADLINE_NOTE: text}}}
            self._writer.enqueue((info, "note"), partial(self._api.patch, info.pod.path, patch))

    def _spawn(
        self, running: set[asyncio.Task[None]], work: Coroutine[None, None, None]
    ) -> asyncio.Task[None]:
        """Start a task, which stays in `running` until it ends."""
        task = self._tasks.create_task(work)
        running.add(task)
        task.add_done_callback(running.discard)
        return task
