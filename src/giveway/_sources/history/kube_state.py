"""This module reads a history and a fleet from kube-state-metrics' series in Prometheus.

If dcgm-exporter's series are there too, each job gets its measured use.
"""

import contextlib
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._kube.translate.attributes import NOTEBOOK_LABELS, QUEUE_KEYS
from giveway._kube.translate.cards import COUNT_LABELS, REPLICAS_LABEL, doubts_about_cards
from giveway._kube.translate.devices import (
    MAX_DEVICES,
    PRODUCT_LABEL,
    SHARED_SUFFIX,
    count_in,
    model_of,
)
from giveway._kube.translate.keys import PREFIX, parse_bool
from giveway._kube.translate.owners import GANG_LABELS
from giveway._kube.translate.workloads.plain import SERVING_KINDS
from giveway._model import mig
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.job import Checkpointing
from giveway._model.resources import UNLIMITED, WHOLE, Device, Node
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of
from giveway._sources.history.past_use import DayOfUse, read_past_use
from giveway._sources.history.pods import (
    FLEET_CHANGED,
    PodRun,
    add_pod_runs,
    as_share_or_whole,
    resource_as_gpus,
    time_limit_in,
)
from giveway._sources.records import (
    NEVER_STARTED,
    NOT_SEEN_RUNNING,
    FleetSpec,
    History,
    JobMetadata,
    RecordedRequest,
)
from giveway._sources.telemetry.attribution import Attribution, PodDevices
from giveway._sources.telemetry.prometheus import LabelledValue, Prometheus, PrometheusAccess
from giveway._sources.telemetry.series import Telemetry

_STEP = 60
"""A pod's phase is sampled once in so many seconds."""
_GPU_RESOURCES = "nvidia_com_gpu|nvidia_com_gpu_shared|amd_com_gpu|nvidia_com_mig_.*"
_REQUESTS = "kube_pod_container_resource_requests"
_ALLOCATABLE = "kube_node_status_allocatable"
# Without honorLabels, Prometheus puts "exported_" before a pod's own namespace and name.
_POD_LABELS = "namespace,pod,uid,exported_namespace,exported_pod"
_TIME_METRICS = {
    "created": "kube_pod_created",
    "bound": "kube_pod_status_scheduled_time",
    "started": "kube_pod_start_time",
    "ended": "kube_pod_completion_time",
}
# kube-prometheus drops those metrics, so a pod's times are also estimated from its phase.
_SIGHTINGS = {
    "first_seen": ("min", "Pending|Running"),
    "last_seen": ("max", "Pending|Running"),
    "first_running": ("min", "Running"),
}
_MEMORY_LABEL = "nvidia.com/gpu.memory"
_GANG_OWNERS = ("PyTorchJob", "MPIJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob", "RayCluster")
_NO_DRA = "These series do not show DRA's GPUs, but a list saved with kubectl does."
_IF_EMPTY = f"Does it scrape kube-state-metrics 2 or later, with {_REQUESTS}? {_NO_DRA}"
_PARTIAL_ANSWERS = Doubt(
    DoubtKind.JOBS_MISSING,
    [Figure.SPARE_GPUS, Figure.SAVING],
    "Prometheus answered with warnings, so jobs may be missing, and the replay cannot show that "
    "any GPU is spare. The warnings are among the assumptions.",
)
_UNCOUNTED_TIME_SLICES = Doubt(
    DoubtKind.CARDS_UNKNOWN,
    [Figure.COST, Figure.SAVING],
    "Time-slices are counted as whole GPUs, so nothing is priced. kube-state-metrics does not "
    f"export the nodes' label {REPLICAS_LABEL}. Add it to --metric-labels-allowlist.",
)


class _PodKey(NamedTuple):
    """This identifies a pod, even among pods that had the same name."""

    namespace: str
    name: str
    uid: str


class _Sharing(NamedTuple):
    """This is how a node divides the cards that it offers as plain GPUs."""

    is_shared: bool
    replicas: int
    profile: str


@dataclass
class _PodSeries:
    """This is what the series say of one pod."""

    requests: dict[tuple[str, str], float] = field(default_factory=dict)
    """By container and resource."""
    labels: dict[str, str] = field(default_factory=dict)
    """The labels of its series, in Prometheus' spelling."""
    times: dict[str, float] = field(default_factory=dict)
    """By the keys of _TIME_METRICS and _SIGHTINGS."""

    def totals(self) -> Counter[str]:
        """Return what all of its containers request, by resource."""
        totals: Counter[str] = Counter()
        for (_, resource), amount in self.requests.items():
            totals.update({resource: amount})
        return totals

    def label(self, key: str) -> str:
        """Return the value of one of the pod's Kubernetes labels."""
        return self.labels.get(_as_prometheus_label(key), "")

    def label_or_annotation(self, key: str) -> str:
        annotation = _as_prometheus_label(key).replace("label_", "annotation_", 1)
        return self.labels.get(annotation) or self.label(key)


async def read_kube_state(
    access: PrometheusAccess, since: int, until: int, *, with_use: bool = True
) -> History:
    async with Prometheus(access) as prometheus:
        return await _KubeStateReader(prometheus, since, until).read(with_use=with_use)


class _KubeStateReader:
    """This queries one period, and turns the pods with GPUs into a history."""

    def __init__(self, prometheus: Prometheus, since: int, until: int) -> None:
        self._prometheus = prometheus
        self._since = since
        self._until = until
        self._history = History(prometheus.address, "kube-state-metrics")
        self._pods: dict[_PodKey, _PodSeries] = defaultdict(_PodSeries)
        self._node_labels: dict[str, dict[str, str]] = {}
        """By node, in Prometheus' spelling."""
        self._offered: dict[str, float] = {}
        """How many GPUs, slices or replicas of them each node of the fleet offers."""
        self._allocatable: dict[str, dict[str, float]] = defaultdict(dict)
        """By node and resource, for the nodes of the fleet."""
        self._has_uncounted_time_slices = False
        self._pods_with_estimated_times = 0

    async def read(self, *, with_use: bool) -> History:
        history = self._history
        await self._read_requests()
        if self._pods:
            await self._read_labels()
            await self._read_times()
        await self._read_node_labels()
        history.fleet = await self._read_fleet()
        runs = {key: run for key, pod in self._pods.items() if (run := self._run_of(key, pod))}
        step = 0
        if with_use and runs:
            try:
                step = await self._add_use(runs)
            except UserError as error:
                history.notes.append(f"the jobs' use of their GPUs is left out: {error}")
        add_pod_runs(history, runs.values(), step)
        if self._pods_with_estimated_times:
            history.assumptions.append(
                f"For {count_of(self._pods_with_estimated_times, 'pod')}, some times are estimated "
                "from when Prometheus saw the pod, to about a minute. A shorter wait may not show."
            )
        if self._has_uncounted_time_slices:
            history.doubts.append(_UNCOUNTED_TIME_SLICES)
        history.assumptions += self._prometheus.warnings
        if self._prometheus.warnings:
            history.doubts.append(_PARTIAL_ANSWERS)
        return history.finish(is_dated=True, advice_if_empty=_IF_EMPTY)

    async def _add_use(self, runs: dict[_PodKey, PodRun]) -> int:
        """Give the runs what was measured of them, and return the length of the spans."""
        held = {key: devices for key in runs if (devices := self._devices_of(key))}
        periods = {
            key: (max(runs[key].start, self._since), min(runs[key].end, self._until))
            for key in held
        }
        gpu_seconds = sum(
            held[key].devices * (end - start) for key, (start, end) in periods.items()
        )
        nodes = {devices.node for devices in held.values()}
        exporters = await self._read_exporters()

        def attribute(telemetry: Telemetry, keys: list[_PodKey]) -> DayOfUse[_PodKey]:
            node_of_pod = exporters | {held[key].pod: held[key].node for key in keys}
            attribution = Attribution(telemetry, nodes, node_of_pod)
            return DayOfUse(
                lambda key, spans: attribution.usage_of_pod_in(held[key], spans),
                attribution.warnings(),
            )

        past = await read_past_use(self._prometheus, periods, gpu_seconds, attribute)
        self._history.notes += past.warnings
        if not past.is_empty:
            self._history.assumptions.append(past.assumption())
        for key, measured in past.runs.items():
            runs[key] = runs[key]._replace(use=measured.stretches, gpu_memory=measured.memory)
        return past.step

    async def _read_exporters(self) -> dict[str, str]:
        """Return the node of each exporter's pod, since one may give its own name as the host."""
        series = self._prometheus.selector("kube_pod_info", 'created_by_name=~".*dcgm.*"')
        answers = await self._prometheus.query_in_chunks(
            lambda length: f"max_over_time({series}[{length}s])", self._since, self._until
        )
        return {
            f"{_own_label(each, 'namespace')}/{_own_label(each, 'pod')}": _own_label(each, "node")
            for each, _ in answers
        }

    def _devices_of(self, key: _PodKey) -> PodDevices | None:
        """Return None unless a pod's node is known, and it has one kind of GPU."""
        pod = self._pods[key]
        node = _own_label(pod.labels, "node")
        counts = {
            resource: count
            for resource, count in pod.totals().items()
            if count and re.fullmatch(_GPU_RESOURCES, resource)
        }
        if not node or len(counts) != 1:
            return None
        [(resource, count)] = counts.items()
        sharing = self._sharing_on(node)
        is_shared = sharing.is_shared or resource.endswith("_shared")
        profile = resource.removesuffix("_shared").partition("_mig_")[2].replace("_", ".")
        # On a node of unknown size, only a series that names the pod can show that it is idle.
        offered = self._allocatable.get(node, {}).get(resource) or MAX_DEVICES
        return PodDevices(
            pod=f"{key.namespace}/{key.name}",
            node=node,
            devices=math.ceil(count),
            devices_on_node=math.ceil(offered / (max(sharing.replicas, 1) if is_shared else 1)),
            shared=is_shared,
            profile=profile or sharing.profile,
        )

    async def _read_requests(self) -> None:
        resources = f'resource=~"cpu|memory|{_GPU_RESOURCES}"'
        for labels, amount in await self._query_gpu_pods(_REQUESTS, resources):
            key = (_own_label(labels, "container"), labels.get("resource", ""))
            self._pod(labels).requests[key] = amount

    async def _read_labels(self) -> None:
        for metric in ("kube_pod_info", "kube_pod_labels", "kube_pod_annotations"):
            for labels, _ in await self._query_gpu_pods(metric):
                self._pod(labels).labels |= labels

    async def _read_times(self) -> None:
        for name, metric in _TIME_METRICS.items():
            for labels, moment in await self._query_gpu_pods(metric):
                times = self._pod(labels).times
                times[name] = max(moment, times.get(name, 0))
        for name, (aggregate, phases) in _SIGHTINGS.items():
            # The answers come oldest first.
            for labels, moment in await self._query_sightings(aggregate, phases):
                times = self._pod(labels).times
                if aggregate == "max" or name not in times:
                    times[name] = moment

    def _pod(self, labels: dict[str, str]) -> _PodSeries:
        namespace = _own_label(labels, "namespace")
        return self._pods[_PodKey(namespace, _own_label(labels, "pod"), labels.get("uid", ""))]

    def _only_gpu_pods(self, query: str, length: int) -> str:
        requests = self._prometheus.selector(_REQUESTS, f'resource=~"{_GPU_RESOURCES}"')
        return f"{query} and on ({_POD_LABELS}) max_over_time({requests}[{length}s]) > 0"

    async def _query_gpu_pods(self, metric: str, *matchers: str) -> list[LabelledValue]:
        series = self._prometheus.selector(metric, *matchers)

        def query(length: int) -> str:
            return self._only_gpu_pods(f"max_over_time({series}[{length}s])", length)

        return await self._prometheus.query_in_chunks(query, self._since, self._until)

    async def _query_sightings(self, aggregate: str, phases: str) -> list[LabelledValue]:
        """Return the first or the last time at which each pod was seen in one of the phases."""
        phase = self._prometheus.selector("kube_pod_status_phase", f'phase=~"{phases}"')
        seen = f"max by ({_POD_LABELS}) (max_over_time({phase}[{_STEP}s])) == 1"

        def query(length: int) -> str:
            times = f"{aggregate}_over_time(timestamp({seen})[{length}s:{_STEP}s])"
            return self._only_gpu_pods(times, length)

        return await self._prometheus.query_in_chunks(query, self._since, self._until)

    async def _read_fleet(self) -> FleetSpec | None:
        """Return the nodes of the hour with most GPUs, since nodes come and go."""
        gpus = self._prometheus.selector(_ALLOCATABLE, f'resource=~"{_GPU_RESOURCES}"')
        gpus_by_hour = await self._prometheus.query_hourly(
            f"sum(max by (node, resource) ({gpus}))", self._since, self._until
        )
        if not any(gpus_by_hour.values()):
            return None
        peak_hour = round(max(gpus_by_hour, key=lambda hour: (gpus_by_hour[hour], hour)))
        nodes = await self._read_nodes(peak_hour)
        uncounted = [node for node in nodes if not self._card_count(node.name)]
        fleet = FleetSpec(nodes, {}, [], tuple(doubts_about_cards(uncounted)))
        if min(gpus_by_hour.values()) < gpus_by_hour[peak_hour]:
            self._history.assumptions.append(FLEET_CHANGED)
            # The hourly sums count each slice as one, so only their ratio is used.
            of_peak = statistics.fmean(gpus_by_hour.values()) / gpus_by_hour[peak_hour]
            self._history.mean_gpus = fleet.gpus * of_peak
        return fleet if nodes else None

    async def _read_node_labels(self) -> None:
        series = self._prometheus.selector("kube_node_labels")
        answers = await self._prometheus.query_in_chunks(
            lambda length: f"max_over_time({series}[{length}s])", self._since, self._until
        )
        for labels, _ in answers:
            self._node_labels[_own_label(labels, "node")] = labels

    def _node_label(self, node: str, key: str) -> str:
        return self._node_labels.get(node, {}).get(_as_prometheus_label(key), "")

    def _model_of(self, node: str) -> str:
        return model_of({PRODUCT_LABEL: self._node_label(node, PRODUCT_LABEL)})

    def _label_count(self, node: str, key: str) -> int:
        return count_in(self._node_labels.get(node, {}), _as_prometheus_label(key))

    def _card_count(self, node: str) -> int:
        return next(filter(None, (self._label_count(node, key) for key in COUNT_LABELS)), 0)

    def _sharing_on(self, node: str) -> _Sharing:
        # A plugin such as HAMi offers more GPUs than there are cards, and marks nothing.
        cards = self._card_count(node)
        per_card = math.ceil(self._offered.get(node, 0) / cards) if cards else 0
        replicas = max(per_card, self._label_count(node, REPLICAS_LABEL))
        # The device plugin marks time-slices in the resource's name, or else in the product's.
        product = self._node_label(node, PRODUCT_LABEL)
        is_shared = product.endswith("-SHARED") or per_card > 1
        profile = product.removesuffix("-SHARED").partition("-MIG-")[2]
        return _Sharing(is_shared, replicas, profile)

    def _card_of(self, node: str) -> Device:
        """Under MIG's single strategy, the label has a slice's memory and not the card's."""
        memory = self._node_label(node, _MEMORY_LABEL)
        is_known = memory.isdecimal() and len(memory) < 9 and not self._sharing_on(node).profile
        return Device(self._model_of(node), memory=int(memory) if is_known else 0)

    def _count_gpus(self, node: str, amounts: Mapping[str, float]) -> float:
        """Return the GPUs among a node's resources, whose names are in Prometheus' spelling."""
        is_shared, replicas, profile = self._sharing_on(node)
        gpus = 0.0
        for name, count in amounts.items():
            if not re.fullmatch(_GPU_RESOURCES, name):
                continue
            resource = name.replace("nvidia_com_mig_", "nvidia.com/mig-").replace("_", ".")
            # Under MIG's single strategy, only the product says that a GPU is a slice.
            if profile and name.startswith("nvidia_com_gpu"):
                amount = count * mig.slice_of(self._model_of(node), profile).size / WHOLE
            else:
                amount = resource_as_gpus(resource, count)
            if is_shared or resource.endswith(SHARED_SUFFIX):
                if replicas > 1:
                    amount /= replicas
                elif count:
                    self._has_uncounted_time_slices = True
            gpus += amount
        return gpus

    async def _read_nodes(self, at: int) -> list[Node]:
        """Return the nodes that had GPUs at one moment."""
        series = self._prometheus.selector(_ALLOCATABLE)
        allocatable = self._allocatable
        for labels, amount in await self._prometheus.query_in_chunks(lambda _: series, at - 1, at):
            allocatable[_own_label(labels, "node")][labels.get("resource", "")] = amount
        nodes = []
        unoffered = []
        for name, amounts in sorted(allocatable.items()):
            self._offered[name] = max(
                amounts.get(resource, 0) for resource in ("nvidia_com_gpu", "nvidia_com_gpu_shared")
            )
            if gpus := round(self._count_gpus(name, amounts)):
                devices = (self._card_of(name),) * min(gpus, MAX_DEVICES)
                cpu = round(amounts["cpu"] * WHOLE) if "cpu" in amounts else UNLIMITED
                memory = int(amounts["memory"]) >> 20 if "memory" in amounts else UNLIMITED
                nodes.append(Node(name, devices, cpu, memory))
            elif self._model_of(name) or self._card_count(name):
                unoffered.append(name)
        if unoffered:
            self._history.assumptions.append(
                f"The cards of {count_of(len(unoffered), 'node')}, such as {unoffered[0]}, are "
                f"left out, since no device plugin offered them. {_NO_DRA}"
            )
        return nodes

    def _run_of(self, key: _PodKey, pod: _PodSeries) -> PodRun | None:
        """Return a pod's run, or count the pod as skipped."""
        times = pod.times
        start = times.get("bound") or times.get("started") or times.get("first_running")
        end = times.get("ended") or times.get("last_seen")
        if not (start and end) or end < self._since:
            reason = NEVER_STARTED
            if start or _own_label(pod.labels, "node"):
                reason = NOT_SEEN_RUNNING
            self._history.skipped.add(reason, f"{key.namespace}/{key.name}")
            return None
        if "created" not in times or "ended" not in times:
            self._pods_with_estimated_times += 1
        return PodRun(
            job=f"{key.namespace}/{_gang_of(pod) or key.name}",
            metadata=_metadata_of(pod, key.namespace),
            request=self._request_of(pod),
            created=min(times.get("created") or times.get("first_seen") or start, start),
            start=start,
            end=end,
            has_ended="ended" in times or end < self._until - 2 * _STEP,
            time_limit=time_limit_in(pod.label_or_annotation(f"{PREFIX}time-limit")),
        )

    def _request_of(self, pod: _PodSeries) -> RecordedRequest:
        totals = pod.totals()
        node = _own_label(pod.labels, "node")
        model = self._model_of(node)
        return RecordedRequest(
            gpus=as_share_or_whole(self._count_gpus(node, totals)),
            cpus=totals["cpu"],
            memory=int(totals["memory"]) >> 20,
            models=(model,) if model else (),
            nodes=1,
        )


def _as_prometheus_label(key: str) -> str:
    return "label_" + re.sub(r"\W", "_", key)


def _own_label(labels: dict[str, str], name: str) -> str:
    """Return the label of the object that a series describes, and not that of the exporter."""
    return labels.get(f"exported_{name}") or labels.get(name, "")


def _gang_of(pod: _PodSeries) -> str | None:
    owner_kind = pod.labels.get("created_by_kind", "")
    if owner_kind in _GANG_OWNERS:
        return f"{owner_kind.lower()}/{pod.labels.get('created_by_name')}"
    for key, gang_kind in GANG_LABELS.items():
        if name := pod.label(key):
            return f"{gang_kind}/{name}"
    return None


def _metadata_of(pod: _PodSeries, namespace: str) -> JobMetadata:
    checkpointing = None
    with contextlib.suppress(ValueError):
        checkpointing = Checkpointing.parse(pod.label(f"{PREFIX}checkpoint"))
    priority_class = pod.labels.get("priority_class")
    return JobMetadata(
        team=namespace,
        user=namespace,
        tier=pod.label(f"{PREFIX}tier"),
        classes=(priority_class,) if priority_class else (),
        checkpointing=checkpointing,
        queue=next(filter(None, map(pod.label, (f"{PREFIX}team", *QUEUE_KEYS))), ""),
        preemptible=pod.labels.get("created_by_kind") not in SERVING_KINDS,
        serving=_is_service(pod),
    )


def _is_service(pod: _PodSeries) -> bool:
    """Say whether a pod serves and is not interactive, as far as its exported labels tell."""

    def flag(name: str, default: bool) -> bool:
        text = pod.label_or_annotation(f"{PREFIX}{name}")
        with contextlib.suppress(ValueError):
            return parse_bool(text)
        return default

    is_serving = flag("serving", pod.labels.get("created_by_kind") in SERVING_KINDS)
    return is_serving and not flag("interactive", any(map(pod.label, NOTEBOOK_LABELS)))
