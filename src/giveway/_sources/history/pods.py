"""This module turns the runs of pods into the jobs of a history.

A gang's pods make one job. If the gang came back later under the same name, that is another job.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from giveway._kube.translate.cards import cards_in
from giveway._kube.translate.devices import profile_in
from giveway._model import mig
from giveway._model.resources import WHOLE, Device, Node
from giveway._model.use import RunUse, Stretch, excerpt, use_together
from giveway._protocol.units import parse_duration
from giveway._sources.records import (
    NO_GPU,
    History,
    HistoryRecord,
    JobMetadata,
    MeasuredUse,
    RecordedRequest,
)

FLEET_CHANGED = (
    "The fleet changed in size. Unless --nodes is given, the replay uses its largest size "
    "throughout, so waits for a new node are not replayed."
)
_ROUNDING = 0.01
"""Slices that add up to this little above a whole number of GPUs count as that number."""


class PodRun(NamedTuple):
    """This is one pod that was bound to a node. Its times are Unix times."""

    job: str
    """The name of its gang, or else its own."""
    metadata: JobMetadata
    request: RecordedRequest
    created: float
    start: float
    end: float
    """If it has not ended, this is when it was last seen."""
    has_ended: bool
    time_limit: float | None
    use: Sequence[Stretch] = ()
    gpu_memory: int = 0
    """The most MiB that it was seen to use on one GPU."""


def time_limit_in(text: str) -> float | None:
    """Read the value of a pod's time-limit key. A pod that ran with a bad one had no limit."""
    try:
        return parse_duration(text) or None
    except ValueError:
        return None


def with_whole_gpus(node: Node) -> Node:
    """Return a node as a replay needs it: with whole GPUs, and no slices, taints or labels."""
    devices: list[Device] = []
    for model in dict.fromkeys(device.model for device in node.devices):
        cards = cards_in(device for device in node.devices if device.model == model)
        devices += [Device(model)] * math.ceil(cards - _ROUNDING)
    return Node(node.name, tuple(devices), node.cpu, node.memory)


def resource_as_gpus(resource: str, count: float) -> float:
    """Return how many GPUs a request for a resource is, where the pod's node is not known."""
    profile = profile_in(resource)
    return count * mig.slice_of("", profile).size / WHOLE if profile else count


def as_share_or_whole(gpus: float) -> float:
    """Round up to whole GPUs, unless this is a share of one."""
    return gpus if gpus < 1 else math.ceil(gpus - _ROUNDING)


def add_pod_runs(history: History, runs: Iterable[PodRun], step: float = 0) -> None:
    """Add a record for each job that these pods made up, and say what had to be assumed.

    `step` is the length of the spans in which their use was read.
    """
    runs_by_job: dict[str, list[PodRun]] = {}
    for run in sorted(runs, key=lambda run: (run.created, run.job)):
        if run.request.gpus > 0:
            runs_by_job.setdefault(run.job, []).append(run)
        else:
            history.skipped.add(NO_GPU, run.job)

    running = 0
    not_preemptible = 0
    for job_runs in runs_by_job.values():
        for pods in _split_into_attempts(job_runs):
            history.add(_record_of(pods, step))
            if not all(pod.has_ended for pod in pods):
                running += 1
            if not pods[0].metadata.preemptible:
                not_preemptible += 1

    if running:
        history.assumptions.append(
            f"Jobs that were still running at the end ({running:,}) are taken to end then."
        )
    history.extend_limits_to_durations()
    if not_preemptible:
        history.assumptions.append(
            f"Servers and notebooks ({not_preemptible:,}) are never preempted."
        )
    history.assumptions.append(
        "A job's real wait counts from when its first pod was created. An earlier wait, as in "
        "Kueue or for a ResourceQuota, is not seen. A job may use any node with the GPU model that "
        "it had: taints, affinity and PodDisruptionBudgets are not replayed."
    )


def _split_into_attempts(pods: list[PodRun]) -> Iterator[list[PodRun]]:
    """Group a gang's pods. A pod that was created after another had ended begins a new group."""
    attempt: list[PodRun] = []
    first_end = math.inf
    for pod in pods:
        if pod.created >= first_end:
            yield attempt
            attempt = []
            first_end = math.inf
        attempt.append(pod)
        first_end = min(first_end, max(pod.end, pod.created + 1))
    yield attempt


def _record_of(pods: list[PodRun], step: float) -> HistoryRecord:
    """Return one job for pods that ran together. Its start and duration are means by GPU."""
    first = pods[0]
    gpus = sum(pod.request.gpus for pod in pods)
    request = first.request
    if len(pods) > 1:
        request = RecordedRequest(
            gpus,
            models=tuple(sorted({model for pod in pods for model in pod.request.models})),
            pods=tuple(sorted(pod.request._replace(models=()) for pod in pods)),
        )
    gpu_seconds = sum(pod.request.gpus * max(0, pod.end - pod.start) for pod in pods)
    mean_wait = sum(pod.request.gpus * (pod.start - first.created) for pod in pods) / gpus
    start = first.created + mean_wait
    stretches = []
    if any(pod.use for pod in pods):
        together = use_together(RunUse(pod.start, pod.end, pod.use) for pod in pods)
        stretches = excerpt(together, start, start + gpu_seconds / gpus, to=0)
    return HistoryRecord(
        id=first.job,
        line=0,
        metadata=first.metadata,
        request=request,
        submit=first.created,
        duration=gpu_seconds / gpus,
        start=start,
        time_limit=first.time_limit,
        use=MeasuredUse.of(stretches, step=step),
        gpu_memory=first.gpu_memory if len(pods) == 1 else 0,
    )
