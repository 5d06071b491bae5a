"""This module reads a history and a fleet from kube-state-metrics' series in Prometheus.

If dcgm-exporter's series are there too, each job gets its measured use.
"""

import contextlib
from collections import defaultdict

from giveway._kube.translate.attributes import NOTEBOOK_LABELS, QUEUE_KEYS
from giveway._kube.translate.cards import REPLICAS_LABEL
from giveway._kube.translate.keys import PREFIX, parse_bool
from giveway._kube.translate.owners import GANG_LABELS
from giveway._kube.translate.workloads.plain import SERVING_KINDS
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.job import Checkpointing
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of
from giveway._sources.history.kube_fleet import FleetReader
from giveway._sources.history.kube_series import (
    GPU_RESOURCES,
    NO_DRA,
    PodKey,
    PodSeries,
    own_label,
)
from giveway._sources.history.kube_use import UseReader
from giveway._sources.history.pods import (
    PodRun,
    add_pod_runs,
    as_share_or_whole,
    time_limit_in,
)
from giveway._sources.records import (
    NEVER_STARTED,
    NOT_SEEN_RUNNING,
    History,
    JobMetadata,
    RecordedRequest,
)
from giveway._sources.telemetry.prometheus import LabelledValue, Prometheus, PrometheusAccess

_STEP = 60
"""A pod's phase is sampled once in so many seconds."""
_REQUESTS = "kube_pod_container_resource_requests"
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
_GANG_OWNERS = ("PyTorchJob", "MPIJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob", "RayCluster")
_IF_EMPTY = f"Does it scrape kube-state-metrics 2 or later, with {_REQUESTS}? {NO_DRA}"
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
        self._pods: dict[PodKey, PodSeries] = defaultdict(PodSeries)
        self._nodes = FleetReader(prometheus, since, until, self._history)
        self._pods_with_estimated_times = 0

    async def read(self, *, with_use: bool) -> History:
        history = self._history
        await self._read_requests()
        if self._pods:
            await self._read_labels()
            await self._read_times()
        await self._nodes.read_node_labels()
        history.fleet = await self._nodes.read_fleet()
        runs = {key: run for key, pod in self._pods.items() if (run := self._run_of(key, pod))}
        step = 0
        if with_use and runs:
            reader = UseReader(self._prometheus, self._since, self._until, self._pods, self._nodes)
            try:
                step = await reader.add_use(runs, history)
            except UserError as error:
                history.notes.append(f"the jobs' use of their GPUs is left out: {error}")
        add_pod_runs(history, runs.values(), step)
        if self._pods_with_estimated_times:
            history.assumptions.append(
                f"For {count_of(self._pods_with_estimated_times, 'pod')}, some times are estimated "
                "from when Prometheus saw the pod, to about a minute. A shorter wait may not show."
            )
        if self._nodes.has_uncounted_time_slices:
            history.doubts.append(_UNCOUNTED_TIME_SLICES)
        history.assumptions += self._prometheus.warnings
        if self._prometheus.warnings:
            history.doubts.append(_PARTIAL_ANSWERS)
        return history.finish(is_dated=True, advice_if_empty=_IF_EMPTY)

    async def _read_requests(self) -> None:
        resources = f'resource=~"cpu|memory|{GPU_RESOURCES}"'
        for labels, amount in await self._query_gpu_pods(_REQUESTS, resources):
            key = (own_label(labels, "container"), labels.get("resource", ""))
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

    def _pod(self, labels: dict[str, str]) -> PodSeries:
        namespace = own_label(labels, "namespace")
        return self._pods[PodKey(namespace, own_label(labels, "pod"), labels.get("uid", ""))]

    def _only_gpu_pods(self, query: str, length: int) -> str:
        requests = self._prometheus.selector(_REQUESTS, f'resource=~"{GPU_RESOURCES}"')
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

    def _run_of(self, key: PodKey, pod: PodSeries) -> PodRun | None:
        """Return a pod's run, or count the pod as skipped."""
        times = pod.times
        start = times.get("bound") or times.get("started") or times.get("first_running")
        end = times.get("ended") or times.get("last_seen")
        if not (start and end) or end < self._since:
            reason = NEVER_STARTED
            if start or own_label(pod.labels, "node"):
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

    def _request_of(self, pod: PodSeries) -> RecordedRequest:
        totals = pod.totals()
        node = own_label(pod.labels, "node")
        model = self._nodes.model_of(node)
        return RecordedRequest(
            gpus=as_share_or_whole(self._nodes.count_gpus(node, totals)),
            cpus=totals["cpu"],
            memory=int(totals["memory"]) >> 20,
            models=(model,) if model else (),
            nodes=1,
        )


def _gang_of(pod: PodSeries) -> str | None:
    owner_kind = pod.labels.get("created_by_kind", "")
    if owner_kind in _GANG_OWNERS:
        return f"{owner_kind.lower()}/{pod.labels.get('created_by_name')}"
    for key, gang_kind in GANG_LABELS.items():
        if name := pod.label(key):
            return f"{gang_kind}/{name}"
    return None


def _metadata_of(pod: PodSeries, namespace: str) -> JobMetadata:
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


def _is_service(pod: PodSeries) -> bool:
    """Say whether a pod serves and is not interactive, as far as its exported labels tell."""

    def flag(name: str, default: bool) -> bool:
        text = pod.label_or_annotation(f"{PREFIX}{name}")
        with contextlib.suppress(ValueError):
            return parse_bool(text)
        return default

    is_serving = flag("serving", pod.labels.get("created_by_kind") in SERVING_KINDS)
    return is_serving and not flag("interactive", any(map(pod.label, NOTEBOOK_LABELS)))
