"""This module reads how busy each job's GPUs are from Prometheus."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Container

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.metering.holdings import plugin_task
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._model.events import Event, Measured
from giveway._protocol.errors import UserError
from giveway._service.monitoring import Monitoring
from giveway._sources.telemetry.attribution import (
    Attribution,
    SpanUsage,
    devices_of_pod,
    usage_together,
)
from giveway._sources.telemetry.claimed_gpus import UNKNOWN, claimed_gpus
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess, QueryRange
from giveway._sources.telemetry.series import Span, Telemetry

log = logging.getLogger(__name__)

_POLLS_PER_IDLE_PERIOD = 20
_LONGEST_POLL_INTERVAL = 60
_SCRAPES_ARRIVE_WITHIN = 10
_IDLE_PERIODS_TO_LOOK_BACK = 1.05
_MAX_SPANS_PER_QUERY = 30
_LONGEST_SPAN = 240
_GROUPS_BETWEEN_YIELDS = 20
_NO_SERIES = "Prometheus has no recent series from dcgm-exporter, so no job's GPU use is known."


class TelemetryPoller:
    """This polls Prometheus, and passes each job's GPU use to the engine and the ledger.

    It begins by reading a whole idle period of the past, so a new leader knows what the last did.
    Shadow mode has no `monitoring`.
    """

    def __init__(
        self, access: PrometheusAccess, driver: KubernetesDriver, monitoring: Monitoring | None
    ) -> None:
        self._access = access
        self._driver = driver
        self._monitoring = monitoring
        self._read_until = 0
        """The end of the last span that has been read."""
        self._problem: str | None = None

    async def run(self, wait_for_lull: Callable[[float], Awaitable[None]] | None = None) -> None:
        """Poll until cancelled. `wait_for_lull` may put a poll off by up to so many seconds."""
        async with Prometheus(self._access) as prometheus:
            while True:
                idle_period = self._driver.engine.policy.idle.after
                interval = max(idle_period / _POLLS_PER_IDLE_PERIOD, 1)
                interval = int(min(interval, _LONGEST_POLL_INTERVAL))
                if wait_for_lull:
                    await wait_for_lull(interval)
                is_behind = await self._poll(prometheus, idle_period, interval)
                if not is_behind:
                    await asyncio.sleep(interval)

    async def _poll(self, prometheus: Prometheus, idle_period: float, interval: int) -> bool:
        """Read the next spans, and say whether there are more to read at once."""
        driver = self._driver
        until = int(driver.clock.now()) - min(interval, _SCRAPES_ARRIVE_WITHIN)
        look_back = math.ceil(idle_period * _IDLE_PERIODS_TO_LOOK_BACK) + interval
        since = max(self._read_until, until - look_back)
        span_length = min(max(interval, (until - since) // _MAX_SPANS_PER_QUERY), _LONGEST_SPAN)
        spans = min((until - since) // span_length, _MAX_SPANS_PER_QUERY)
        if spans <= 0 or not driver.loop.steps or not driver.informers.has_synced:
            return False
        query = QueryRange(since, span_length, spans)
        try:
            await self._apply(await prometheus.read(query))
        except UserError as error:
            driver.loop.post([])  # A step lets the engine see that its measurements are stale.
            self._set_problem(f"{error} Meanwhile nothing is reclaimed.")
            return False
        self._read_until = query.until
        return until - self._read_until >= interval

    async def _apply(self, telemetry: Telemetry) -> None:
        driver = self._driver
        nodes = driver.nodes.by_name
        bound = [info for info in driver.pods.by_id.values() if info.pod.spec.node_name in nodes]
        pod_nodes = {info.pod.id: info.pod.spec.node_name for info in bound}
        attribution = Attribution(telemetry, nodes, pod_nodes)
        gpu_pods = _gpu_pods_by_group(bound)
        claims = driver.claims.by_name.values()
        allocated = {each.device for claim in claims for each in claim.devices if each.gpu}
        events: list[Event] = []
        utilisation: dict[str, float] = {}
        for number, pods in enumerate(gpu_pods.values(), 1):
            # A gang is measured as a whole, as it is idle only if all of its pods are.
            usage = usage_together(self._measure_pod(info, attribution, allocated) for info in pods)
            latest = usage[-1]
            for job_id in dict.fromkeys(info.job_id for info in pods if info.job_id):
                events += self._events_for(job_id, telemetry.spans, usage)
                if latest and latest.mean is not None and latest.is_exclusive:
                    utilisation[job_id] = latest.mean
            if number % _GROUPS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        driver.loop.post(events)
        if self._monitoring:
            self._monitoring.set_utilisation(utilisation)
        problem = " ".join(telemetry.all_warnings() + attribution.warnings())
        if not problem and gpu_pods and not telemetry.all_series():
            problem = _NO_SERIES
        self._set_problem(problem or None)

    def _measure_pod(
        self, info: PodInfo, attribution: Attribution, allocated: Container[str]
    ) -> list[SpanUsage | None]:
        """Return a pod's use in each span, and add it to the ledger."""
        pod = info.pod
        node = self._driver.nodes.by_name.get(pod.spec.node_name)
        if node is None:
            return [None] * len(attribution.spans)
        started_at = info.record.started_at if info.record else 0
        claimed = claimed_gpus(info.devices_used, self._driver.claims.offers.inventory, allocated)
        if not all(claim.terms.is_allocated for claim in info.claims):
            claimed.append(UNKNOWN)  # A claim has been removed by force, and may have had GPUs.
        parts = [attribution.usage_of_claimed(each, started_at) for each in claimed]
        has_a_share = any(not (each.is_exclusive or each.profile) for each in claimed)
        if task := plugin_task(info, node):
            devices = devices_of_pod(pod.id, node, task)
            parts.append(attribution.usage_of_pod(devices, started_at))
            has_a_share = has_a_share or devices.shared
        usage = usage_together(parts) or [None] * len(attribution.spans)
        if self._monitoring:
            meter = self._monitoring.ledger_writer.meter
            for (since, until), used in zip(attribution.spans, usage, strict=True):
                if used and used.mean is not None and (used.is_exclusive or has_a_share):
                    meter.measured(info.run_key, since, until, used.mean)
        return usage

    def _events_for(
        self, job_id: str, spans: list[Span], usage: list[SpanUsage | None]
    ) -> list[Measured]:
        """Return an event for each span. One with gaps can show work, but never idleness."""
        idle_below = self._driver.engine.policy.idle.below
        return [
            Measured(job_id, since, until, used.peak)
            for (since, until), used in zip(spans, usage, strict=True)
            if used and (used.is_complete or used.peak >= idle_below)
        ]

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
        if self._monitoring:
            self._monitoring.telemetry_problem = problem


def _gpu_pods_by_group(pods: list[PodInfo]) -> dict[PodGroup | None, list[PodInfo]]:
    """Group the running GPU pods. Another scheduler's pod stands alone, and is never stopped."""
    by_group: dict[PodGroup | None, list[PodInfo]] = {}
    for info in pods:
        if (info.uses_gpus or info.claimed) and not info.pod.has_ended:
            by_group.setdefault(info.group, []).append(info)
    return by_group
