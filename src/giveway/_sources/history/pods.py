"""Pods' lives as jobs. A gang's pods make one job, and each time that it came back, another."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from giveway._kube.translate.devices import profile_in
from giveway._model import mig
from giveway._model.resources import WHOLE, Device, Node
from giveway._protocol.units import count_of
from giveway._sources.records import NO_GPU, History, HistoryRecord, JobMetadata, RecordedRequest

FLEET_CHANGED = (
    "The fleet changed in size. Unless --nodes is given, it is taken at its largest throughout. So "
    "waits for a new node are not replayed, and the costs and savings may be too high."
)


class Life(NamedTuple):
    job: str
    marks: JobMetadata
    need: RecordedRequest
    made: float
    start: float
    end: float
    has_ended: bool


def whole_cards(node: Node) -> Node:
    """A replay knows shares of cards, but not slices. Nor does it know taints or labels."""
    count = math.ceil(sum(card.slice.size for card in node.devices) / WHOLE - 0.01)
    cards = (Device(node.devices[0].model),) * count if count else ()
    return Node(node.name, cards, node.cpu, node.memory)


def gpus_of(resource: str, count: float) -> float:
    """For a pod whose node is not known."""
    profile = profile_in(resource)
    return count * mig.slice_of("", profile).size / WHOLE if profile else count


def as_share_or_whole(gpus: float) -> float:
    return gpus if gpus < 1 else math.ceil(gpus - 0.01)


def add_lives(history: History, lives: Iterable[Life]) -> None:
    jobs: dict[str, list[Life]] = {}
    for life in sorted(lives, key=lambda life: (life.made, life.job)):
        if life.need.gpus > 0:
            jobs.setdefault(life.job, []).append(life)
        else:
            history.skipped.add(NO_GPU, life.job)
    running = staying = 0
    for pods in (wave for own in jobs.values() for wave in _waves(own)):
        first, gpus = pods[0], sum(pod.need.gpus for pod in pods)
        need = first.need
        if len(pods) > 1:
            models = {model for pod in pods for model in pod.need.models}
            each = tuple(sorted(pod.need._replace(models=()) for pod in pods))
            need = RecordedRequest(gpus, models=tuple(sorted(models)), pods=each)
        held = sum(pod.need.gpus * max(0, pod.end - pod.start) for pod in pods)
        start = sum(pod.need.gpus * (pod.start - first.made) for pod in pods) / gpus + first.made
        history.add(HistoryRecord(first.job, 0, first.marks, need, first.made, held / gpus, start))
        running += not all(pod.has_ended for pod in pods)
        staying += first.marks.stays
    say = history.assumptions.append
    if running:
        say(f"{count_of(running, 'job')} still ran at the end, and counted as ending then.")
    if staying:
        say(f"No server or notebook is preempted. There are {staying:,}.")
    say(
        "A job's real wait is from when its first pod was made, so a wait before that, as in Kueue "
        "or for a ResourceQuota, is not seen. A job may use any node with the GPU model that it "
        "had: taints and affinity are not replayed."
    )


def _waves(pods: list[Life]) -> Iterator[list[Life]]:
    wave: list[Life] = []
    first_end = math.inf
    for pod in pods:
        if pod.made >= first_end:
            yield wave
            wave, first_end = [], math.inf
        wave.append(pod)
        first_end = min(first_end, max(pod.end, pod.made + 1))
    yield wave
