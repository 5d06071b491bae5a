"""Shadow mode logs what Giveway would do with any scheduler's GPU pods, and writes nothing.

The real cluster stays the source of truth. A start or a preemption is only pretended until the pod
that it is for is really bound or deleted, so the engine's view does not drift away.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.declared.policy_objects import PolicyObjects
from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.metering.telemetry import PodTelemetryPoller
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._engine import Phase
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.core import Pod
from giveway._model.decisions import (
    Decision,
    FlagDeadline,
    GiveNotice,
    MarkIdle,
    Promote,
    Start,
    Wait,
)
from giveway._model.events import Stopping
from giveway._model.reasons import Cleared, Preempted
from giveway._protocol.units import LONGEST_DURATION, count_of, show_duration
from giveway._service.policy_file import PolicyFile
from giveway._sources.telemetry.prometheus import PrometheusAccess

log = logging.getLogger(__name__)

_COUNTS_AS_SOONER = 5.0


async def run_in_shadow(
    api: Api, policy_file: PolicyFile, prometheus: PrometheusAccess | None, stopping: asyncio.Event
) -> None:
    """Run until `stopping` is set, and then log a summary."""
    try:
        objects = await PolicyObjects.load(api, policy_file, checks_file=False)
    except ApiError as error:
        raise api.explain(error) from None
    informers = InformerCache(api, WATCHED)
    driver = KubernetesDriver(informers, policy_file, None, RestartHistory(), objects)
    reporter = ShadowReporter(driver)
    driver.listeners.append(reporter)
    async with asyncio.TaskGroup() as tasks:
        services = [tasks.create_task(driver.informers.run()), tasks.create_task(driver.loop.run())]
        services.append(tasks.create_task(objects.informers.run()))
        if prometheus:
            services.append(tasks.create_task(PodTelemetryPoller(prometheus, driver, None).run()))
        await stopping.wait()
        for service in services:
            service.cancel()
    driver.claims.offers.close()
    log.info("%s", reporter.summary())


class _Victim(NamedTuple):
    """This is a job that is treated as stopping for as long as the cause of that lasts."""

    reason: Preempted | Cleared
    pods: Sequence[PodInfo]


@dataclass
class _Totals:
    """These count what Giveway would have done."""

    jobs_started: int = 0
    jobs_stopped: int = 0
    pods_kept_waiting: int = 0
    pods_started_sooner: int = 0
    seconds_sooner: float = 0.0


class ShadowReporter:
    """This listener logs each decision, and compares it with what the real scheduler does."""

    def __init__(self, driver: KubernetesDriver) -> None:
        self._driver = driver
        self._would_start_at: dict[PodInfo, float] = {}
        """For each pod that really waits, when Giveway would have started it."""
        self._victims: dict[str, _Victim] = {}
        self._just_bound: list[PodInfo] = []
        """The pods that their real schedulers have bound since the last step."""
        self._logged_problems: dict[PodInfo, str] = {}
        self._logged_annotations: dict[str, tuple[str, ...]] = {}
        self._totals = _Totals()

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        was_waiting = before is None or not before.spec.node_name
        if info.deleted:
            self._would_start_at.pop(info, None)
            self._logged_problems.pop(info, None)
        elif info.pod.spec.node_name and was_waiting and self._driver.loop.steps:
            # Its scheduler may have been quicker than our watch, so it is first judged as waiting.
            info.treat_as_pending = info not in self._would_start_at
            self._just_bound.append(info)

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        job_id = decision.job_id
        now = self._driver.clock.now()
        why = decision.reason.describe(now)
        wants_gpus = desired.job.request.gpus > 0
        match decision:
            case Start() if wants_gpus:
                nodes = ", ".join(sorted({binding.node for binding in decision.placement}))
                log.info("would start %s on %s: %s", job_id, nodes, why)
                self._totals.jobs_started += 1
                for info in desired.pods:
                    self._would_start_at.setdefault(info, now)
            case Wait() if wants_gpus:
                log.info("would keep %s waiting: %s", job_id, why)
            case Promote():
                log.info("would promote %s: %s", job_id, why)
            case MarkIdle() | FlagDeadline():
                log.info("would warn %s: %s", job_id, why)
            case GiveNotice():
                if job_id not in self._victims:
                    log.info("would stop %s: %s", job_id, why)
                    self._totals.jobs_stopped += 1
                self._pretend_notice(decision, desired, now)

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                self._log_if_not_schedulable(info)
        self._log_bad_annotations()
        self._accept_real_binds()
        self._release_victims()

    def summary(self) -> str:
        totals = self._totals
        now = self._driver.clock.now()
        delays = [now - at for at in self._would_start_at.values() if now - at >= _COUNTS_AS_SOONER]
        pods_sooner = totals.pods_started_sooner + len(delays)
        if pods_sooner:
            time_saved = show_duration(totals.seconds_sooner + sum(delays))
            gain = f"{pods_sooner} sooner, by {time_saved} in total"
        else:
            gain = "none sooner"
        return (
            f"in all, Giveway would have started {count_of(totals.jobs_started, 'job')} and "
            f"stopped {totals.jobs_stopped}. It would have kept "
            f"{count_of(totals.pods_kept_waiting, 'pod')} waiting that ran, and started {gain}."
        )

    def _pretend_notice(self, notice: GiveNotice, desired: PodJob, now: float) -> None:
        driver = self._driver
        reason = notice.reason
        if isinstance(reason, Preempted | Cleared):
            # The victim will never really go, so it gets a grace that does not end.
            self._victims[notice.job_id] = _Victim(reason, desired.pods)
            driver.update_records(desired.pods, stopping=Stopping(reason, now + LONGEST_DURATION))
            if isinstance(reason, Preempted):
                for info in driver.jobs.known[reason.preemptor].pods:
                    self._would_start_at[info] = notice.deadline
        else:
            # The job runs on, and must not reach its time limit again at every step.
            driver.cancel_eviction(desired.pods)
            unlimited = replace(desired.attributes, time_limit=None)
            driver.update_records(desired.pods, attributes=unlimited)

    def _log_if_not_schedulable(self, info: PodInfo) -> None:
        if not info.is_pending or not info.not_schedulable:
            return
        problem = str(info.not_schedulable)
        if self._logged_problems.get(info) != problem:
            self._logged_problems[info] = problem
            log.info("would keep %s waiting: %s", info.pod.id, problem)

    def _log_bad_annotations(self) -> None:
        problems = self._driver.nodes.maintenance.problems
        for node, found in problems.items() - self._logged_annotations.items():
            log.warning("on node %s, %s", node, " ".join(found))
        self._logged_annotations = dict(problems)

    def _accept_real_binds(self) -> None:
        """Put each pod that was just bound on its real node, now that it has been judged."""
        if not self._just_bound:
            return
        now = self._driver.clock.now()
        for info in self._just_bound:
            if info.managed and info.task.gpus:
                self._compare_with_real_bind(info, now)
            info.treat_as_pending = False
            info.assumed_node = None
            info.claim_plans = ()
        self._driver.pods.mark_stale(self._just_bound)
        self._just_bound = []

    def _compare_with_real_bind(self, info: PodInfo, now: float) -> None:
        bind = f"{info.pod.spec.scheduler_name} bound {info.pod.id}"
        if info in self._would_start_at:
            delay = now - self._would_start_at.pop(info)
            if delay >= _COUNTS_AS_SOONER:
                log.info("%s %s later than Giveway would have", bind, show_duration(delay))
                self._totals.pods_started_sooner += 1
                self._totals.seconds_sooner += delay
            return
        if info.not_schedulable:
            why = str(info.not_schedulable)
        elif view := self._driver.engine.job(info.job_id or ""):
            why = view.reason.describe(now)
        else:
            return
        log.info("%s, which Giveway would have kept waiting: %s", bind, why)
        self._totals.pods_kept_waiting += 1

    def _release_victims(self) -> None:
        """Let the victims run on whose preemptors have been bound or deleted, or periods ended."""
        engine = self._driver.engine
        periods = cache(lambda: {booking.period for booking in engine.bookings()})
        for job_id, victim in list(self._victims.items()):
            if isinstance(victim.reason, Cleared):
                is_needed = victim.reason.period in periods()
            else:
                preemptor = engine.job(victim.reason.preemptor)
                is_needed = preemptor is not None and preemptor.phase is Phase.NOMINATED
            if not is_needed:
                del self._victims[job_id]
                self._driver.cancel_eviction(victim.pods)
