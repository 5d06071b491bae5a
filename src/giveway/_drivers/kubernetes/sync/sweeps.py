"""This module tells the engine of sweeps, which on Kubernetes are only a label on their tasks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import sweep_id_of
from giveway._kube.client.informer import ObjectKey
from giveway._kube.translate.steering import SweepTask
from giveway._model.events import Event, JobRemoved, JobUpdated, Submitted, SweepChanged
from giveway._model.gates import Sweep
from giveway._model.job import Job
from giveway._protocol.task_numbers import TaskNumbers

T = TypeVar("T")


class _Member(NamedTuple):
    """This is one of the engine's jobs that is a task."""

    sweep_id: str
    number: int
    at_once: int | None
    tier: str


@dataclass
class _Tasks:
    """These count the jobs of one sweep, and say what the engine was last told of it."""

    example: Job | None = None
    numbers: Counter[int] = field(default_factory=Counter)
    at_once: Counter[int | None] = field(default_factory=Counter)
    tiers: Counter[str] = field(default_factory=Counter)
    between_pods: dict[ObjectKey, int] = field(default_factory=dict)
    sent: tuple[Sweep, str] | None = None

    def count(self, member: _Member, change: int) -> None:
        _count(self.numbers, member.number, change)
        _count(self.at_once, member.at_once, change)
        _count(self.tiers, member.tier, change)

    def as_sweep(self) -> Sweep:
        """Where its tasks differ, as while they are being edited, the lowest limit holds."""
        return Sweep(
            _NONE_UNCREATED,
            at_once=min(filter(None, self.at_once), default=None),
            between_runs=len(set(self.between_pods.values()).difference(self.numbers)),
            is_only_a_label=True,
        )


_NONE_UNCREATED = TaskNumbers()


class Sweeps:
    """The engine knows a sweep for as long as any of its tasks is a job."""

    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._sweeps: dict[str, _Tasks] = {}
        self._between_pods: dict[ObjectKey, str] = {}
        self._changed: dict[str, None] = {}

    def note_jobs(self, old_ids: Iterable[str], desired: Mapping[str, PodJob]) -> None:
        for job_id in old_ids if self._members else ():
            if member := self._members.pop(job_id, None):
                self._tasks_of(member.sweep_id).count(member, -1)
        for job_id, new in desired.items():
            if new.task and new.job.sweep_id:
                member = _Member(new.job.sweep_id, new.task.number, new.task.at_once, new.job.tier)
                self._members[job_id] = member
                tasks = self._tasks_of(member.sweep_id)
                tasks.count(member, +1)
                tasks.example = new.job

    def note_between_pods(self, owner: ObjectKey, task: SweepTask | None) -> None:
        """Say whether a task keeps its turn even with no job, as between a stop and its return."""
        if sweep_id := self._between_pods.pop(owner, None):
            del self._tasks_of(sweep_id).between_pods[owner]
        if task:
            sweep_id = self._between_pods[owner] = sweep_id_of(owner[1], task)
            self._tasks_of(sweep_id).between_pods[owner] = task.number

    def take_events(self) -> tuple[list[Event], list[Event]]:
        """Return what has to come before the events about jobs, and what after them."""
        before: list[Event] = []
        after: list[Event] = []
        for sweep_id in self._changed:
            tasks = self._sweeps[sweep_id]
            if not tasks.numbers or tasks.example is None:
                after += [JobRemoved(sweep_id)] if tasks.sent else []
                tasks.sent = None
                if not tasks.between_pods:
                    del self._sweeps[sweep_id]
                continue
            sweep = tasks.as_sweep()
            [(tier, _)] = tasks.tiers.most_common(1)
            if tasks.sent is None:
                before.append(Submitted(_job_of(sweep_id, tasks.example, tier), sweep=sweep))
            else:
                before += [SweepChanged(sweep_id, sweep)] if sweep != tasks.sent[0] else []
                before += [JobUpdated(sweep_id, tier, None)] if tier != tasks.sent[1] else []
            tasks.sent = sweep, tier
        self._changed = {}
        return before, after

    def _tasks_of(self, sweep_id: str) -> _Tasks:
        self._changed[sweep_id] = None
        if sweep_id not in self._sweeps:
            self._sweeps[sweep_id] = _Tasks()
        return self._sweeps[sweep_id]


def in_order_of_tasks(desired: dict[str, PodJob]) -> dict[str, PodJob]:
    """Sort the tasks among these jobs by number, which is the order in which they get turns."""
    if not any(new.task for new in desired.values()):
        return desired
    return dict(sorted(desired.items(), key=lambda job: job[1].task.number if job[1].task else -1))


def _job_of(sweep_id: str, example: Job, tier: str) -> Job:
    return replace(
        example,
        id=sweep_id,
        tier=tier,
        sweep_id=None,
        owner_key=None,
        deadline=None,
        escalate_to=None,
    )


def _count(counter: Counter[T], key: T, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
