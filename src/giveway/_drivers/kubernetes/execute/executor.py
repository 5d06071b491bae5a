"""Carrying the driver's decisions out in the cluster."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from functools import partial

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.execute.binding import Binder
from giveway._drivers.kubernetes.execute.eviction import Evictor
from giveway._drivers.kubernetes.status.publisher import Publisher
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.client.api import Api
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import RECORD, Signer
from giveway._model import decisions
from giveway._model.checkpoints import NoticeOutcome
from giveway._protocol.units import show_duration

log = logging.getLogger(__name__)

SNOOZE = "giveway snooze --kubernetes {} 8h"


class Executor:
    def __init__(
        self,
        api: Api,
        driver: Driver,
        sealer: Signer,
        publisher: Publisher,
        tasks: asyncio.TaskGroup,
        report_to: str | None,
    ) -> None:
        self._driver, self._sealer, self._tasks = driver, sealer, tasks
        self._publisher, self._writer = publisher, publisher.writer
        self._binder = Binder(api, driver, sealer, self._writer, report_to)
        self._evictor = Evictor(api, driver, sealer, self._writer, publisher.before_eviction)
        self.binds: set[asyncio.Task[None]] = set()
        self.others: set[asyncio.Task[None]] = set()

    def pod_changed(self, member: PodInfo, before: Pod | None) -> None:
        """Any other change shows in the pod's group, at the end of the step."""
        match outcome_of_notice(member, before):
            case NoticeOutcome.UNSAVED:
                said = "It claims to save on notice, and was stopped with no save reported."
                self._writer.event(member.pod, "DidNotSave", said, warning=True)
            case NoticeOutcome.UNREPORTED:
                said = "It reported no save after its notice, so it was given its whole grace."
                self._writer.event(member.pod, "NoSaveReported", said)

    def decided(self, decision: decisions.Decision, picture: DesiredJob) -> None:
        members, now = picture.members, self._driver.clock.now()
        if isinstance(decision, decisions.Wait) or not members:
            return
        why = decision.reason.describe(now)
        match decision:
            case decisions.Start():
                log.info("%s starts: %s", decision.job_id, why)
                binding = self._spawn(self.binds, self._bind(members, why))
                for member in members:
                    member.binding = binding
            case decisions.GiveNotice(_, _, deadline):
                left = show_duration(deadline - now)
                log.info("%s has %s to stop: %s", decision.job_id, left, why)
                for member in members if deadline > now else ():
                    self._writer.event(
                        member.pod, "Notice", f"It will be evicted in {left}: {why}."
                    )
                    member.record_sent = self._sealer.sign(member.pod.metadata.uid, member.sealed)
                    if member.noticing:
                        member.noticing.cancel()
                    notice = self._evictor.give_notice(member, deadline - now)
                    member.noticing = self._spawn(self.others, notice)
            case decisions.MarkIdle(_, idle):
                for member in members:
                    keep = f" To keep it: {SNOOZE.format(member.pod.id)}" if idle.stop_at else ""
                    self._writer.event(
                        member.pod, "Idle", f"It is idle: {why}.{keep}", warning=True
                    )
            case decisions.CancelEviction():
                for member in members:
                    self._writer.event(member.pod, "NoticeWithdrawn", "Its cause has gone.")
            case decisions.Stop(_, reason):
                if fresh := [member for member in members if not member.being_evicted]:
                    for member in fresh:
                        member.being_evicted = True
                    self._spawn(self.others, self._evictor.evict(fresh, reason))

    async def _bind(self, members: Sequence[PodInfo], why: str) -> None:
        await self._binder.bind(members, why)
        for member in members:
            if member.binding is asyncio.current_task():
                member.binding = None
            self._publisher.conditions.warn(member)

    def stepped(self, groups: Sequence[PodGroup]) -> None:
        """Put right each record that differs from ours, whether we changed it or its owner did."""
        now = self._driver.clock.now()
        for group in groups:
            self._announce_break(group)
        for member in (member for group in groups for member in group.members):
            pod, record = member.pod, member.record
            if not record or not pod.spec.node_name or not member.is_live:
                continue
            if member.hold and "snooze-until" in str(member.hold):
                self._writer.event(pod, "Advice", str(member.hold), warning=True, once=True)
            if record.stopping and record.stopping.deadline <= now:
                continue
            sealed = self._sealer.sign(pod.metadata.uid, record)
            if pod.metadata.annotations.get(RECORD) == sealed:
                member.record_sent = None
            elif member.record_sent != sealed:
                self._writer.soon((member, "record"), partial(self._evictor.write_record, member))

    def _announce_break(self, group: PodGroup) -> None:
        broken = group.broken_since is not None and bool(group.parts_lost)
        if broken and not group.break_announced:
            patience = self._driver.engine.policy.kubernetes.gang_timeout + group.extra_time
            said = f"Its gang lost a pod, and goes unless whole in {show_duration(patience)}."
            for member in group.members:
                if member.is_live and member.node:
                    self._writer.event(member.pod, "GangBroken", said, warning=True)
        group.break_announced = broken

    def _spawn(
        self, among: set[asyncio.Task[None]], work: Coroutine[None, None, None]
    ) -> asyncio.Task[None]:
        task = self._tasks.create_task(work)
        among.add(task)
        task.add_done_callback(among.discard)
        return task
