"""Shadow mode: saying what Giveway would do with any scheduler's GPU pods, and writing nothing.

The real cluster stays the ground truth. A would-be start or preemption stands only until the pod
that it is for is really bound or goes, so the picture does not drift.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import WATCHED, Driver
from giveway._drivers.kubernetes.metering.telemetry import Measuring
from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._engine import Phase
from giveway._kube.client.api import Api
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.core import Pod
from giveway._model import decisions
from giveway._model.events import Stopping
from giveway._model.reasons import Preempted
from giveway._protocol.units import LONGEST_DURATION, count_of, show_duration
from giveway._service.policy_file import PolicyFile
from giveway._sources.telemetry.prometheus import PrometheusAccess

log = logging.getLogger(__name__)

_COUNTS_AS_SOONER = 5.0


class Shadow:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._ready_at: dict[PodInfo, float] = {}
        """When each pod that really waits would have had its place."""
        self._victims: dict[str, tuple[str, Sequence[PodInfo]]] = {}
        self._just_bound: list[PodInfo] = []
        self._holds_said: dict[PodInfo, str] = {}
        self._counts: Counter[str] = Counter()
        self._seconds_sooner = 0.0

    def pod_changed(self, member: PodInfo, before: Pod | None) -> None:
        pod = member.pod
        was_waiting = before is None or not before.spec.node_name
        if member.gone:
            self._ready_at.pop(member, None)
            self._holds_said.pop(member, None)
        elif pod.spec.node_name and was_waiting and self._driver.loop.steps:
            # Its scheduler may have been quicker than our watch, so it is judged first.
            member.seen_as_pending = member not in self._ready_at
            self._just_bound.append(member)

    def decided(self, decision: decisions.Decision, picture: DesiredJob) -> None:
        driver, job_id, members = self._driver, decision.job_id, picture.members
        now = driver.clock.now()
        why, of_interest = decision.reason.describe(now), picture.event.job.request.gpus > 0
        match decision:
            case decisions.Start(placement=placement) if of_interest:
                nodes = ", ".join(sorted({spot.node for spot in placement}))
                self._say("start", f"would start {job_id} on {nodes}: {why}")
                for member in members:
                    self._ready_at.setdefault(member, now)
            case decisions.Wait() if of_interest:
                self._say("wait", f"would have {job_id} wait: {why}")
            case decisions.MarkIdle():
                self._say("flag", f"would warn {job_id}: {why}")
            case decisions.GiveNotice(_, reason, deadline):
                if job_id not in self._victims:
                    self._say("stop", f"would stop {job_id}: {why}")
                if isinstance(reason, Preempted):
                    self._victims[job_id] = (reason.preemptor, members)
                    driver.amend(members, stopping=Stopping(reason, now + LONGEST_DURATION))
                    for member in driver.briefing.told[reason.preemptor].members:
                        self._ready_at[member] = deadline
                else:
                    driver.reprieve(members)
                    driver.amend(members, traits=replace(picture.traits, time_limit=None))

    def stepped(self, groups: Sequence[PodGroup]) -> None:
        driver, now = self._driver, self._driver.clock.now()
        for member in (member for group in groups for member in group.members):
            if (
                member.is_pending
                and member.hold
                and self._holds_said.get(member) != str(member.hold)
            ):
                self._holds_said[member] = str(member.hold)
                self._say("wait", f"would hold {member.pod.id}: {member.hold}")
        for member in self._just_bound:
            if member.ours and member.part.gpus:
                self._compare(member, now)
            member.seen_as_pending, member.assumed_on = False, None
        if self._just_bound:
            driver.roster.review(self._just_bound)
            self._just_bound = []
        for job_id, (claimant, members) in list(self._victims.items()):
            view = driver.engine.job(claimant)
            if view is None or view.phase is not Phase.NOMINATED:
                del self._victims[job_id]
                driver.reprieve(members)

    def _compare(self, member: PodInfo, now: float) -> None:
        pod, ready_at = member.pod, self._ready_at.pop(member, None)
        bound = f"{pod.spec.scheduler_name} bound {pod.id}"
        view = self._driver.engine.job(member.job_id or "")
        if ready_at is not None:
            if now - ready_at >= _COUNTS_AS_SOONER:
                self._seconds_sooner += now - ready_at
                self._say(
                    "sooner", f"{bound} {show_duration(now - ready_at)} later than we would have"
                )
        elif hold := member.hold or (view and view.reason.describe(now)):
            self._say("held", f"{bound}, which we would have kept waiting: {hold}")

    def _say(self, what: str, text: str) -> None:
        self._counts[what] += 1
        log.info("%s", text)

    def summary(self) -> str:
        counts, now = self._counts, self._driver.clock.now()
        overdue = [now - at for at in self._ready_at.values() if now - at >= _COUNTS_AS_SOONER]
        sooner, saved = counts["sooner"] + len(overdue), self._seconds_sooner + sum(overdue)
        gain = f"{sooner} sooner, by {show_duration(saved)} together" if sooner else "none sooner"
        return (
            f"in all, Giveway would have started {count_of(counts['start'], 'job')} and stopped "
            f"{counts['stop']}. It would have kept {count_of(counts['held'], 'pod')} waiting that "
            f"ran, and started {gain}."
        )


async def watch_in_shadow(
    api: Api, policy: PolicyFile, prometheus: PrometheusAccess | None, stopping: asyncio.Event
) -> None:
    mirror = InformerCache(api, WATCHED)
    driver = Driver(mirror, policy, None, RestartHistory())
    driver.actor = shadow = Shadow(driver)
    async with asyncio.TaskGroup() as tasks:
        work = [mirror.run(), driver.loop.run()]
        work += [Measuring(prometheus, driver, None).run()] if prometheus else []
        running = [tasks.create_task(each) for each in work]
        await stopping.wait()
        for task in running:
            task.cancel()
    log.info("%s", shadow.summary())
