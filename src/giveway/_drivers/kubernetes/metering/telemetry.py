"""This module reads how busy each job's GPUs are from Prometheus."""

import asyncio
from collections.abc import Container

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.metering.holdings import plugin_task
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._model.events import Event
from giveway._service.monitoring import Monitoring
from giveway._service.telemetry_poller import TelemetryPoller
from giveway._sources.telemetry.attribution import (
    Attribution,
    SpanUsage,
    devices_of_pod,
    usage_together,
)
from giveway._sources.telemetry.claimed_gpus import UNKNOWN, claimed_gpus
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway._sources.telemetry.series import Telemetry

_GROUPS_BETWEEN_YIELDS = 20


class PodTelemetryPoller(TelemetryPoller):
    """This poller judges each job by its pods."""

    def __init__(
        self, access: PrometheusAccess, driver: KubernetesDriver, monitoring: Monitoring
    ) -> None:
        super().__init__(access, driver.loop, monitoring)
        self._driver = driver

    def _knows_the_jobs(self) -> bool:
        return self._driver.informers.has_synced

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
        self._report(telemetry, events, utilisation, attribution.warnings(), bool(gpu_pods))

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
        meter = self._monitoring.ledger_writer.meter
        for (since, until), used in zip(attribution.spans, usage, strict=True):
            if used and used.mean is not None and (used.is_exclusive or has_a_share):
                meter.measured(info.run_key, since, until, used.mean)
            if used:
                meter.peaked(info.run_key, since, until, used.peak, is_complete=used.is_complete)
        return usage


def _gpu_pods_by_group(pods: list[PodInfo]) -> dict[PodGroup | None, list[PodInfo]]:
    """Group the running GPU pods. Another scheduler's pod stands alone, and is never stopped."""
    by_group: dict[PodGroup | None, list[PodInfo]] = {}
    for info in pods:
        if (info.uses_gpus or info.claimed) and not info.pod.has_ended:
            by_group.setdefault(info.group, []).append(info)
    return by_group
