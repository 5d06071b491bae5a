"""This module knows how the Jobs and sweeps have ended that other work runs after.

A Job may be deleted as soon as it ends, so its end is remembered for as long as any work names it.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from giveway._kube.objects.batch import BatchJob
from giveway._kube.stored.ending import ending_of
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.steering import (
    Awaited,
    SweepTask,
    awaited_in,
    place_in_sweep,
    tasks_of,
)
from giveway._protocol.task_numbers import TaskNumbers

_MAX_BYTES = 40_000

_Name = tuple[str, str]
"""A namespace, and the name of a Job or a sweep in it."""
_Stored = dict[str, bool | tuple[str, str, str]]
"""By `NAMESPACE/NAME`: whether a Job succeeded, or a sweep's succeeded, failed and stated tasks."""


class Fate(Enum):
    """This is what has become of a Job, a sweep or some tasks."""

    MISSING = auto()
    LIVE = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    FAILING = auto()
    """Some of a range of tasks have failed, and others have yet to end."""


class _SeenJob(NamedTuple):
    """This is what matters here of one Job."""

    fate: Fate
    created_at: float
    task: SweepTask | None
    awaits: tuple[Awaited, ...]


@dataclass
class _SeenSweep:
    """These are the tasks of one sweep. A task that is run again may have several Jobs."""

    jobs: dict[int, dict[str, _SeenJob]] = field(default_factory=dict)
    live: TaskNumbers = field(default_factory=TaskNumbers)
    succeeded: TaskNumbers = field(default_factory=TaskNumbers)
    failed: TaskNumbers = field(default_factory=TaskNumbers)
    stated: TaskNumbers = field(default_factory=TaskNumbers)
    """The tasks that it says it has, whether or not they exist."""
    live_by_awaits: dict[tuple[Awaited, ...], TaskNumbers] = field(default_factory=dict)

    def set_task(self, number: int, fate: Fate, awaits: tuple[Awaited, ...]) -> None:
        def updated(numbers: TaskNumbers, belongs: bool) -> TaskNumbers:
            return numbers.adding(number) if belongs else numbers.without(number)

        self.live = updated(self.live, fate is Fate.LIVE)
        self.succeeded = updated(self.succeeded, fate is Fate.SUCCEEDED)
        self.failed = updated(self.failed, fate is Fate.FAILED)
        for each, numbers in list(self.live_by_awaits.items()):
            if number in numbers:
                self.live_by_awaits[each] = numbers.without(number)
                if not self.live_by_awaits[each]:
                    del self.live_by_awaits[each]
        if fate is Fate.LIVE and awaits:
            waiting = self.live_by_awaits.get(awaits, TaskNumbers())
            self.live_by_awaits[awaits] = waiting.adding(number)

    def numbers(self, listed: str) -> TaskNumbers:
        if listed:
            return TaskNumbers.parse(listed)
        return (self.stated or self.succeeded | self.failed) | self.live

    def fate(self, listed: str) -> Fate:
        numbers = self.numbers(listed)
        has_failures = bool(numbers & self.failed)
        if numbers & self.live:
            # As on one machine, a sweep fails only at its end, and a range with its first task.
            return Fate.FAILING if listed and has_failures else Fate.LIVE
        if numbers - self.succeeded - self.failed and not has_failures:
            return Fate.MISSING
        return Fate.FAILED if has_failures else Fate.SUCCEEDED


class Dependencies:
    """This follows every Job, and tells each *watcher* when the fate of what it names changes."""

    def __init__(self, stored: str = "") -> None:
        self._jobs: dict[_Name, _SeenJob] = {}
        self._deleted: dict[_Name, Fate] = {}
        self._sweeps: dict[_Name, _SeenSweep] = {}
        self._watchers: dict[_Name, dict[Awaited, dict[Hashable, None]]] = {}
        self._watched_by: dict[Hashable, tuple[str, tuple[Awaited, ...]]] = {}
        self._fates_told: dict[tuple[str, Awaited], Fate] = {}
        self._changed: set[_Name] = set()
        self._to_forget: set[_Name] = set()
        self.version = 0
        """This rises whenever there may be something new to store."""
        for key, value in msgspec.json.decode(stored or "{}", type=_Stored).items():
            namespace, _, name = key.partition("/")
            self._to_forget.add((namespace, name))
            if isinstance(value, bool):
                self._deleted[namespace, name] = Fate.SUCCEEDED if value else Fate.FAILED
            else:
                succeeded, failed, stated = map(TaskNumbers.parse, value)
                sweep = _SeenSweep(succeeded=succeeded, failed=failed, stated=stated)
                self._sweeps[namespace, name] = sweep

    def encode(self) -> str:
        """Return the text to store. If it would be too long, what is gone already comes first."""
        stored: _Stored = {}
        room = _MAX_BYTES
        for name in sorted(self._watchers, key=lambda name: (name in self._jobs, name)):
            fate = self._jobs[name].fate if name in self._jobs else self._deleted.get(name)
            value: bool | tuple[str, str, str]
            if name not in self._jobs and (sweep := self._sweeps.get(name)):
                value = str(sweep.succeeded), str(sweep.failed), str(sweep.stated)
            elif fate in (Fate.SUCCEEDED, Fate.FAILED):
                value = fate is Fate.SUCCEEDED
            else:
                continue
            key = "/".join(name)
            if (size := len(msgspec.json.encode({key: value}))) <= room:
                stored[key] = value
                room -= size
        return msgspec.json.encode(stored).decode()

    # Questions.

    def fate(self, namespace: str, awaited: Awaited) -> Fate:
        if job := self._jobs.get((namespace, str(awaited))):
            return job.fate
        if sweep := self._sweeps.get((namespace, awaited.name)):
            return sweep.fate(awaited.tasks)
        return self._deleted.get((namespace, str(awaited)), Fate.MISSING)

    def leads_back(self, namespace: str, job_name: str) -> Awaited | None:
        """Return what a Job waits for that in turn waits for it, however indirectly."""
        job = self._jobs.get((namespace, job_name))
        if job is None:
            return None
        own_names = [job_name, job.task.sweep] if job.task else [job_name]
        if not any((namespace, name) in self._watchers for name in own_names):
            return None
        seen: set[Awaited] = set()
        for first in job.awaits:
            unread = [first]
            while unread:
                awaited = unread.pop()
                if str(awaited) == job_name or _names_task(awaited, job.task):
                    return first
                if awaited not in seen:
                    seen.add(awaited)
                    unread += self._awaited_by(namespace, awaited)
        return None

    def _awaited_by(self, namespace: str, awaited: Awaited) -> Iterator[Awaited]:
        if job := self._jobs.get((namespace, str(awaited))):
            yield from job.awaits if job.fate is Fate.LIVE else ()
        elif sweep := self._sweeps.get((namespace, awaited.name)):
            numbers = sweep.numbers(awaited.tasks)
            for awaits, tasks in sweep.live_by_awaits.items():
                yield from awaits if tasks & numbers else ()

    # Jobs' changes.

    def note_job(self, job: BatchJob, *, has_pods_on_nodes: bool, is_deleted: bool) -> None:
        """Take in a Job as it is, or as it was last. To be deleted before its end is to fail."""
        name = job.metadata.namespace, job.metadata.name
        seen = _seen(job, has_pods_on_nodes)
        if is_deleted and seen.fate is Fate.LIVE:
            seen = seen._replace(fate=Fate.FAILED)
        before = self._jobs.pop(name, None)
        self._deleted.pop(name, None)
        if is_deleted:
            self._deleted[name] = seen.fate
            self._to_forget.add(name)
        else:
            self._jobs[name] = seen
        if seen == before and not is_deleted:
            return
        self._changed.add(name)
        if before and before.task and (is_deleted or before.task != seen.task):
            self._remove_task(name, before.task, seen.fate if is_deleted else Fate.MISSING)
        if seen.task and not (is_deleted and before):
            sweep = self._sweeps.setdefault((name[0], seen.task.sweep), _SeenSweep())
            sweep.jobs.setdefault(seen.task.number, {})[name[1]] = seen
            with contextlib.suppress(NotSchedulable):
                sweep.stated = tasks_of(job.metadata.keys) or sweep.stated
            self._settle_task(name[0], seen.task)
            if is_deleted:
                self._remove_task(name, seen.task, seen.fate)

    def _remove_task(self, job: _Name, task: SweepTask, last_fate: Fate) -> None:
        name = job[0], task.sweep
        sweep = self._sweeps[name]
        del sweep.jobs[task.number][job[1]]
        if sweep.jobs[task.number]:
            self._settle_task(job[0], task)
        else:
            del sweep.jobs[task.number]
            sweep.set_task(task.number, last_fate, ())
            self._changed.add(name)
            self._to_forget.add(name)

    def _settle_task(self, namespace: str, task: SweepTask) -> None:
        sweep = self._sweeps[namespace, task.sweep]
        jobs = sweep.jobs[task.number].values()
        latest = max(jobs, key=lambda job: (job.fate is Fate.LIVE, job.created_at))
        sweep.set_task(task.number, latest.fate, latest.awaits)
        self._changed.add((namespace, task.sweep))

    # Watchers.

    def watch(self, watcher: Hashable, namespace: str, named: Iterable[Awaited]) -> None:
        """Say what a watcher names from now on."""
        now_named = tuple(named)
        before_in, before = self._watched_by.pop(watcher, ("", ()))
        if now_named:
            self._watched_by[watcher] = namespace, now_named
        if now_named == before:
            return
        self.version += 1
        for awaited, name in _names_of(before_in, before):
            watchers = self._watchers[name]
            del watchers[awaited][watcher]
            if not watchers[awaited]:
                del watchers[awaited]
                self._fates_told.pop((before_in, awaited), None)
            if not watchers:
                del self._watchers[name]
                self._to_forget.add(name)
        for awaited, name in _names_of(namespace, now_named):
            self._watchers.setdefault(name, {}).setdefault(awaited, {})[watcher] = None

    def take_affected(self) -> list[Hashable]:
        """Return the watchers of whatever has had another fate since the last call."""
        affected: dict[Hashable, None] = {}
        for name in self._changed:
            for awaited, watchers in self._watchers.get(name, {}).items():
                self.version += 1
                fate = self.fate(name[0], awaited)
                if self._fates_told.get((name[0], awaited)) is not fate:
                    self._fates_told[name[0], awaited] = fate
                    affected |= watchers
        self._changed.clear()
        return list(affected)

    def forget_unwatched(self) -> None:
        """Call this at the end of a step, once every watcher has said what it names."""
        for name in self._to_forget.difference(self._watchers):
            self._deleted.pop(name, None)
            if name in self._sweeps and not self._sweeps[name].jobs:
                del self._sweeps[name]
        self._to_forget.clear()


def _seen(job: BatchJob, has_pods_on_nodes: bool) -> _SeenJob:
    metadata = job.metadata
    fate = Fate.LIVE
    if job.status.has_finished:
        fate = Fate.SUCCEEDED if job.status.has("Complete") else Fate.FAILED
    elif ending_of(metadata.annotations) and not has_pods_on_nodes:
        fate = Fate.FAILED
    keys = metadata.keys
    return _SeenJob(fate, metadata.created_at, place_in_sweep(keys), awaited_in(keys))


def _names_of(namespace: str, named: Iterable[Awaited]) -> set[tuple[Awaited, _Name]]:
    """A Job's name may have a dot in it, so `a.3` is either that Job or a task of sweep `a`."""
    return {(each, (namespace, name)) for each in named for name in (each.name, str(each))}


def _names_task(awaited: Awaited, task: SweepTask | None) -> bool:
    if task is None or awaited.name != task.sweep:
        return False
    return not awaited.tasks or task.number in TaskNumbers.parse(awaited.tasks)
