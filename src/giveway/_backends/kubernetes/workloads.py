"""This module describes one piece of work in a cluster: a workload, its pods and its attempts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from giveway._kube.objects.batch import COMPLETION_INDEX
from giveway._kube.objects.container_states import ContainerState, PodWithContainerStates
from giveway._kube.objects.core import Pod
from giveway._kube.objects.meta import Object, ObjectMeta
from giveway._kube.stored.attempts_note import ATTEMPTS, MOST_ATTEMPTS, AttemptsNote
from giveway._kube.stored.binding_record import ATTEMPT, RECORD, BindingRecord, peek
from giveway._kube.stored.ending import ENDED, ending_of
from giveway._kube.stored.suspension_mark import SUSPENDED
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME, number_in
from giveway._kube.translate.steering import AT_LIMIT, SWEEP, TASK, cancelled_by, held_by
from giveway._protocol.task_numbers import HIGHEST_TASK, task_id

CHECKPOINT_DIR = "GIVEWAY_CHECKPOINT_DIR"
USER = f"{PREFIX}user"

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_ENDLESS_KINDS = frozenset(
    {
        "Deployment",
        "ReplicaSet",
        "StatefulSet",
        "DaemonSet",
        "LeaderWorkerSet",
        "RayCluster",
        "CronJob",
    }
)


class MemberPod:
    """A MemberPod is one pod of a workload, with the state of the container that does its work."""

    def __init__(self, encoded: bytes | msgspec.Raw) -> None:
        self.pod = pod = msgspec.json.decode(encoded, type=Pod)
        self.uid = pod.metadata.uid
        self.is_gone = False
        """Whether it has been deleted since it was seen."""
        annotations = pod.metadata.annotations
        self.record: BindingRecord | None = peek(annotations.get(RECORD, ""))
        self.container = annotations.get(_DEFAULT_CONTAINER) or pod.spec.containers[0].name
        status = msgspec.json.decode(encoded, type=PodWithContainerStates).status
        self.states = {
            each.name: each.state
            for each in (*status.init_container_statuses, *status.container_statuses)
        }

    @property
    def state(self) -> ContainerState:
        return self.states.get(self.container, ContainerState())

    @property
    def is_over(self) -> bool:
        return self.is_gone or self.pod.has_ended

    @property
    def is_running(self) -> bool:
        return bool(self.pod.spec.node_name) and not self.is_over

    @property
    def is_waiting(self) -> bool:
        pod = self.pod
        return not (pod.spec.node_name or self.is_over or pod.metadata.deletion_timestamp)

    @property
    def rank(self) -> int | None:
        return number_in(self.pod.metadata.annotations.get(COMPLETION_INDEX, ""), HIGHEST_TASK)

    @property
    def started_at(self) -> float:
        if self.record:
            return self.record.started_at
        return self.pod.bound_at or self.pod.metadata.created_at

    @property
    def ended_at(self) -> float | None:
        if not self.is_over:
            return None
        states = (each.state for each in self.pod.status.container_statuses)
        endings = (state.terminated for state in states if state and state.terminated)
        times = [ending.finished_at.timestamp() for ending in endings if ending.finished_at]
        return max([self.started_at, *times])

    @property
    def attempt(self) -> int:
        """This is the scheduler's count. It can be too low in a Job of several independent pods."""
        return number_in(self.pod.metadata.annotations.get(ATTEMPT, ""), MOST_ATTEMPTS) or 1


@dataclass
class WorkloadWithPods:
    """This is what commands call one job: a Job, another workload, or a pod by itself."""

    kind: str
    path: str
    document: dict[str, Any]
    members: list[MemberPod] = field(default_factory=list)
    is_gone: bool = False
    """Whether it has been deleted since it was seen."""

    @cached_property
    def metadata(self) -> ObjectMeta:
        return msgspec.convert(self.document, Object).metadata

    @cached_property
    def task(self) -> tuple[str, int] | None:
        """Its sweep's name and its own number, if it is a task."""
        labels = self.metadata.labels
        number = number_in(labels.get(TASK, ""), HIGHEST_TASK)
        if self.kind != "Job" or number is None or not labels.get(SWEEP):
            return None
        return labels[SWEEP], number

    @property
    def id(self) -> str:
        name = task_id(*self.task) if self.task else self.metadata.name
        kind = "" if self.kind in ("Job", "Pod") else f"{self.kind.lower()}/"
        return f"{self.metadata.namespace}/{kind}{name}"

    @property
    def spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = self.document.get("spec", {})
        return spec

    @cached_property
    def template(self) -> Pod:
        """What its pods are like, as far as that is known."""
        if self.members:
            return self.members[-1].pod
        return msgspec.convert(self.spec["template"], Pod) if self.kind == "Job" else Pod()

    @property
    def main_container(self) -> dict[str, Any]:
        """The manifest of a Job's first container. For other kinds, it is empty."""
        return self.spec["template"]["spec"]["containers"][0] if self.kind == "Job" else {}

    @property
    def keys(self) -> dict[str, str]:
        return self.metadata.keys | self.template.metadata.keys

    @property
    def held_by(self) -> str | None:
        """Unlike for `keys`, its own value wins over its pods'."""
        return held_by(self.template.metadata.keys | self.metadata.keys)

    @property
    def cancelled_by(self) -> str | None:
        return cancelled_by(self.metadata.keys)

    @property
    def was_made_by_run(self) -> bool:
        return USER in self.metadata.annotations and AT_LIMIT in self.metadata.annotations

    @property
    def is_ours(self) -> bool:
        """Whether Giveway schedules it. An admission policy may say so only on its pods."""
        is_marked = not self.metadata.annotations.keys().isdisjoint((ATTEMPTS, ENDED, SUSPENDED))
        if not self.members and (self.kind != "Job" or is_marked):
            return True
        pods = [member.pod for member in self.members] or [self.template]
        return any(pod.spec.scheduler_name == SCHEDULER_NAME for pod in pods)

    @property
    def is_endless(self) -> bool:
        return self.kind in _ENDLESS_KINDS

    @property
    def pods_at_once(self) -> int:
        if self.kind != "Job":
            return max(len(self.attempts.get(self.last_attempt, ())), 1)
        parallelism: int = self.spec.get("parallelism", 1)
        return min(parallelism, self.spec.get("completions") or parallelism)

    @cached_property
    def attempts(self) -> dict[int, list[MemberPod]]:
        """The pods that have started, by their attempt. An attempt whose pods are gone has none."""
        started = [member for member in self.members if member.pod.spec.node_name]
        if self.kind == "Pod":
            return {1: started} if started else {}
        noted = self._noted_attempt
        attempts: dict[int, list[MemberPod]] = {}
        number = 0
        for member in sorted(started, key=lambda each: (each.started_at, each.rank or 0)):
            if not attempts or _comes_after(member, attempts[number]):
                number = max(number + 1, member.attempt)
                if member.started_at > noted.started_by:
                    number = max(number, noted.number + 1)
            attempts.setdefault(number, []).append(member)
        return attempts

    @property
    def last_attempt(self) -> int:
        return max([self._noted_attempt.number, *self.attempts])

    def attempts_note(self) -> dict[str, str]:
        """Return the annotation that keeps its count of attempts, for when its pods are to go."""
        if not self.last_attempt or self.kind == "Pod":
            return {}
        starts = (each.started_at for each in self.attempts.get(self.last_attempt, ()))
        started_by = max(starts, default=self._noted_attempt.started_by)
        return {ATTEMPTS: AttemptsNote(self.last_attempt, started_by).encode()}

    @cached_property
    def _noted_attempt(self) -> AttemptsNote:
        annotations = self.metadata.annotations
        noted = AttemptsNote.read(annotations)
        ending = ending_of(annotations)
        return (
            max(noted, AttemptsNote(ending.attempts, ending.at))
            if ending and ending.attempts
            else noted
        )


def _comes_after(member: MemberPod, previous: list[MemberPod]) -> bool:
    """Say whether a pod begins a new attempt, and is not one more pod of the previous one."""
    if member.started_at == previous[-1].started_at:
        return False
    if any(each.ended_at is None or each.ended_at > member.started_at for each in previous):
        return False
    # A pod that was kept from before a rerun has no controller.
    return any(
        each.pod.status.phase != "Succeeded" or each.is_gone or not each.pod.metadata.controller
        for each in previous
    )
