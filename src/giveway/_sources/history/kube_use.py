"""This module attributes dcgm-exporter's series to the pods that kube-state-metrics shows."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from giveway._kube.translate.devices import (
    MAX_DEVICES,
)
from giveway._sources.history.kube_fleet import FleetReader
from giveway._sources.history.kube_series import GPU_RESOURCES, PodKey, PodSeries, own_label
from giveway._sources.history.past_use import DayOfUse, read_past_use
from giveway._sources.history.pods import (
    PodRun,
)
from giveway._sources.records import (
    History,
)
from giveway._sources.telemetry.attribution import Attribution, PodDevices
from giveway._sources.telemetry.prometheus import Prometheus
from giveway._sources.telemetry.series import Telemetry


@dataclass
class UseReader:
    """This queries how busy the pods' GPUs were in one period."""

    prometheus: Prometheus
    since: int
    until: int
    pods: Mapping[PodKey, PodSeries]
    nodes: FleetReader

    async def add_use(self, runs: dict[PodKey, PodRun], history: History) -> int:
        """Give the runs what was measured of them, and return the length of the spans."""
        held = {key: devices for key in runs if (devices := self._devices_of(key))}
        periods = {
            key: (max(runs[key].start, self.since), min(runs[key].end, self.until)) for key in held
        }
        gpu_seconds = sum(
            held[key].devices * (end - start) for key, (start, end) in periods.items()
        )
        nodes = {devices.node for devices in held.values()}
        exporters = await self._read_exporters()

        def attribute(telemetry: Telemetry, keys: list[PodKey]) -> DayOfUse[PodKey]:
            node_of_pod = exporters | {held[key].pod: held[key].node for key in keys}
            attribution = Attribution(telemetry, nodes, node_of_pod)
            return DayOfUse(
                lambda key, spans: attribution.usage_of_pod_in(held[key], spans),
                attribution.warnings(),
            )

        past = await read_past_use(self.prometheus, periods, gpu_seconds, attribute)
        history.notes += past.warnings
        if not past.is_empty:
            history.assumptions.append(past.assumption())
        for key, measured in past.runs.items():
            runs[key] = runs[key]._replace(use=measured.stretches, gpu_memory=measured.memory)
        return past.step

    async def _read_exporters(self) -> dict[str, str]:
        """Return the node of each exporter's pod, since one may give its own name as the host."""
        series = self.prometheus.selector("kube_pod_info", 'created_by_name=~".*dcgm.*"')
        answers = await self.prometheus.query_in_chunks(
            lambda length: f"max_over_time({series}[{length}s])", self.since, self.until
        )
        return {
            f"{own_label(each, 'namespace')}/{own_label(each, 'pod')}": own_label(each, "node")
            for each, _ in answers
        }

    def _devices_of(self, key: PodKey) -> PodDevices | None:
        """Return None unless a pod's node is known, and it has one kind of GPU."""
        pod = self.pods[key]
        node = own_label(pod.labels, "node")
        counts = {
            resource: count
            for resource, count in pod.totals().items()
            if count and re.fullmatch(GPU_RESOURCES, resource)
        }
        if not node or len(counts) != 1:
            return None
        [(resource, count)] = counts.items()
        sharing = self.nodes.sharing_on(node)
        is_shared = sharing.is_shared or resource.endswith("_shared")
        profile = resource.removesuffix("_shared").partition("_mig_")[2].replace("_", ".")
        # On a node of unknown size, only a series that names the pod can show that it is idle.
        offered = self.nodes.allocatable(node, resource) or MAX_DEVICES
        return PodDevices(
            pod=f"{key.namespace}/{key.name}",
            node=node,
            devices=math.ceil(count),
            devices_on_node=math.ceil(offered / (max(sharing.replicas, 1) if is_shared else 1)),
            shared=is_shared,
            profile=profile or sharing.profile,
        )
