"""A history from what kube-state-metrics left in Prometheus."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from giveway._kube.translate.attributes import QUEUE_KEYS
from giveway._kube.translate.devices import MAX_DEVICES, PRODUCT_LABEL, model_of
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.owners import GANG_LABELS
from giveway._kube.translate.workloads.plain import SERVING_KINDS
from giveway._model.job import Checkpointing
from giveway._model.resources import UNLIMITED, WHOLE, Device, Node
from giveway._protocol.units import count_of
from giveway._sources.history.pods import FLEET_CHANGED, Life, add_lives, as_share_or_whole, gpus_of
from giveway._sources.records import NEVER_STARTED, FleetSpec, History, JobMetadata, RecordedRequest
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess

_STEP = 60
_GPUS = "nvidia_com_gpu|amd_com_gpu|nvidia_com_mig_.*"
_REQUESTS = "kube_pod_container_resource_requests"
# Without honorLabels, Prometheus renames a pod's own namespace and name.
_POD = "namespace,pod,uid,exported_namespace,exported_pod"
_TIMES = {
    "made": "kube_pod_created",
    "bound": "kube_pod_status_scheduled_time",
    "started": "kube_pod_start_time",
    "ended": "kube_pod_completion_time",
}
_SIGHTINGS = {
    "first_seen": ("min", "Pending|Running"),
    "last_seen": ("max", "Pending|Running"),
    "first_running": ("min", "Running"),
}
_GANG_OWNERS = ("PyTorchJob", "MPIJob", "TFJob", "JAXJob", "XGBoostJob", "RayCluster")
_IF_EMPTY = f"Does it scrape kube-state-metrics 2 or later, with {_REQUESTS}?"


@dataclass
class _Pod:
    requests: dict[tuple[str, str], float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)

    def label(self, key: str) -> str:
        return self.labels.get(_label(key), "")


def _label(key: str) -> str:
    return "label_" + re.sub(r"\W", "_", key)


def _own(labels: dict[str, str], name: str) -> str:
    return labels.get(f"exported_{name}") or labels.get(name, "")


async def read_kube_state(access: PrometheusAccess, since: int, until: int) -> History:
    async with Prometheus(access) as prometheus:
        return await _Reader(prometheus, since, until).read()


class _Reader:
    def __init__(self, prometheus: Prometheus, since: int, until: int) -> None:
        self._prometheus, self._since, self._until = prometheus, since, until
        self._history = History(prometheus.address, "kube-state-metrics")
        self._pods: dict[tuple[str, ...], _Pod] = defaultdict(_Pod)
        self._models: dict[str, str] = {}
        self._estimated = 0

    async def read(self) -> History:
        history = self._history
        for labels, amount in await self._of_gpu_pods(_REQUESTS, f'resource=~"cpu|memory|{_GPUS}"'):
            container, resource = _own(labels, "container"), labels.get("resource", "")
            self._pod(labels).requests[container, resource] = amount
        for metric in ("kube_pod_info", "kube_pod_labels") if self._pods else ():
            for labels, _ in await self._of_gpu_pods(metric):
                self._pod(labels).labels |= labels
        for name, metric in _TIMES.items() if self._pods else ():
            for labels, moment in await self._of_gpu_pods(metric):
                times = self._pod(labels).times
                times[name] = max(moment, times.get(name, 0))
        for name, (summary, phases) in _SIGHTINGS.items() if self._pods else ():
            for labels, moment in await self._sightings(summary, phases):
                times = self._pod(labels).times
                times[name] = times.get(name, moment) if summary == "min" else moment
        history.fleet = await self._fleet()
        lives = [self._life(key, pod) for key, pod in self._pods.items()]
        add_lives(history, filter(None, lives))
        if self._estimated:
            history.assumptions.append(
                f"For {count_of(self._estimated, 'pod')}, a time is known only from when the pod "
                "was seen, to about a minute. A shorter wait may not show."
            )
        return history.close(is_dated=True, if_empty=_IF_EMPTY)

    def _pod(self, labels: dict[str, str]) -> _Pod:
        return self._pods[_own(labels, "namespace"), _own(labels, "pod"), labels.get("uid", "")]

    def _has_gpus(self, length: int) -> str:
        asked = self._prometheus.selector(_REQUESTS, f'resource=~"{_GPUS}"')
        return f"on ({_POD}) max_over_time({asked}[{length}s]) > 0"

    async def _of_gpu_pods(self, metric: str, *matchers: str) -> list[tuple[dict[str, str], float]]:
        series = self._prometheus.selector(metric, *matchers)
        return await self._prometheus.over(
            lambda length: f"max_over_time({series}[{length}s]) and {self._has_gpus(length)}",
            self._since,
            self._until,
        )

    async def _sightings(self, summary: str, phases: str) -> list[tuple[dict[str, str], float]]:
        phase = self._prometheus.selector("kube_pod_status_phase", f'phase=~"{phases}"')
        seen = f"max by ({_POD}) (max_over_time({phase}[{_STEP}s])) == 1"

        def query(length: int) -> str:
            moments = f"{summary}_over_time(timestamp({seen})[{length}s:{_STEP}s])"
            return f"{moments} and {self._has_gpus(length)}"

        return await self._prometheus.over(query, self._since, self._until)

    async def _fleet(self) -> FleetSpec | None:
        """Nodes come and go, so it is that of the hour with most GPUs."""
        ask, selector = self._prometheus.over, self._prometheus.selector
        gpus = selector("kube_node_status_allocatable", f'resource=~"{_GPUS}"')
        hours = (self._since, self._until)
        sizes = await self._prometheus.each_hour(f"sum(max by (node, resource) ({gpus}))", *hours)
        if not any(sizes.values()):
            return None
        at = round(max(sizes, key=lambda at: (sizes[at], at)))
        for labels, _ in await ask(
            lambda n: f"max_over_time({selector('kube_node_labels')}[{n}s])", *hours
        ):
            self._models[_own(labels, "node")] = model_of(
                {PRODUCT_LABEL: labels.get(_label(PRODUCT_LABEL), "")}
            )
        has: dict[str, dict[str, float]] = defaultdict(dict)
        for labels, amount in await ask(
            lambda _: selector("kube_node_status_allocatable"), at - 1, at
        ):
            has[_own(labels, "node")][labels.get("resource", "")] = amount
        nodes = [
            Node(
                name,
                (Device(self._models.get(name, "")),) * min(count, MAX_DEVICES),
                round(own["cpu"] * WHOLE) if "cpu" in own else UNLIMITED,
                int(own["memory"]) >> 20 if "memory" in own else UNLIMITED,
            )
            for name, own in sorted(has.items())
            if (count := round(_gpus_in(own)))
        ]
        if min(sizes.values()) < sizes[at]:
            self._history.assumptions.append(FLEET_CHANGED)
        return FleetSpec(nodes, {}, []) if nodes else None

    def _life(self, key: tuple[str, ...], pod: _Pod) -> Life | None:
        (namespace, name, _), times = key, pod.times
        start = times.get("bound") or times.get("started") or times.get("first_running")
        end = times.get("ended") or times.get("last_seen")
        if not (start and end) or end < self._since:
            unseen = "it ended before the period, or between two scrapes"
            was_bound = start or _own(pod.labels, "node")
            self._history.skipped.add(unseen if was_bound else NEVER_STARTED, f"{namespace}/{name}")
            return None
        self._estimated += not {"made", "ended"} <= times.keys()
        asked: Counter[str] = Counter()
        for (_, resource), amount in pod.requests.items():
            asked.update({resource: amount})
        model = self._models.get(_own(pod.labels, "node"))
        gpus, memory = as_share_or_whole(_gpus_in(asked)), int(asked["memory"]) >> 20
        need = RecordedRequest(gpus, asked["cpu"], memory, (model,) if model else (), nodes=1)
        made = min(times.get("made") or times.get("first_seen") or start, start)
        has_ended = "ended" in times or end < self._until - 2 * _STEP
        job = f"{namespace}/{_gang_of(pod) or name}"
        return Life(job, _marks(namespace, pod), need, made, start, end, has_ended)


def _gpus_in(amounts: Mapping[str, float]) -> float:
    return sum(
        gpus_of(name.replace("nvidia_com_mig_", "nvidia.com/mig-").replace("_", "."), count)
        for name, count in amounts.items()
        if re.fullmatch(_GPUS, name)
    )


def _gang_of(pod: _Pod) -> str | None:
    kind, owner = pod.labels.get("created_by_kind", ""), pod.labels.get("created_by_name")
    named = (f"{what}/{pod.label(key)}" for key, what in GANG_LABELS.items() if pod.label(key))
    return f"{kind.lower()}/{owner}" if kind in _GANG_OWNERS else next(named, None)


def _marks(namespace: str, pod: _Pod) -> JobMetadata:
    habit, class_name = None, pod.labels.get("priority_class")
    with contextlib.suppress(ValueError):
        habit = Checkpointing.parse(pod.label(f"{PREFIX}checkpoint"))
    return JobMetadata(
        team=namespace,
        user=namespace,
        tier=pod.label(f"{PREFIX}tier"),
        classes=(class_name,) if class_name else (),
        checkpointing=habit,
        queue=next(filter(None, map(pod.label, (f"{PREFIX}team", *QUEUE_KEYS))), ""),
        stays=pod.labels.get("created_by_kind") in SERVING_KINDS,
    )
