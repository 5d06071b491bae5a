"""This module looks at owners themselves, for what lasts while they have no pods.

That is how each has ended, whether it is to be ended or to go on again, and whether it is a task
that keeps its turn in a sweep.
"""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies, Fate
from giveway._drivers.kubernetes.sync.gating.gates import FailedDependency
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._drivers.kubernetes.sync.sweeps import Sweeps
from giveway._kube.client.informer import InformerCache, ObjectKey
from giveway._kube.objects.batch import BatchJob
from giveway._kube.objects.meta import Object, OwnerReference
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.ending import Ending, ending_of
from giveway._kube.stored.suspension_mark import SUSPENDED, marked_owner
from giveway._kube.translate.steering import (
    Awaited,
    awaited_in,
    cancelled_by,
    parse_awaited,
    place_in_sweep,
)
from giveway._kube.translate.suspension import SUSPENDABLE, Owner, is_outermost
from giveway._model.reasons import Cancelled, DependencyFailed


class EndingChange(NamedTuple):
    """An owner is to be ended, or with None to go on, if it still has the keys that were seen."""

    owner: Owner
    ending: Ending | None
    seen: dict[str, str]


class OwnerReview:
    """Each step looks only at the owners that have changed, or whose pods or dependencies have."""

    def __init__(
        self,
        informers: InformerCache,
        pods: PodCache,
        restarts: RestartHistory,
        dependencies: Dependencies,
        sweeps: Sweeps,
        signer: Signer | None,
    ) -> None:
        self._informers = informers
        self._pods = pods
        self._restarts = restarts
        self._dependencies = dependencies
        self._sweeps = sweeps
        self._signer = signer
        self._due: dict[ObjectKey, None] = {}
        self._follow_pods: set[ObjectKey] = set()
        """The owners for which it matters what their pods do."""

    def note_changes(self, changes: Iterable[ObjectKey]) -> None:
        self._due.update((key, None) for key in changes if key[0] in SUSPENDABLE)

    def note_pod(self, info: PodInfo) -> None:
        if self._follow_pods and info.owner and info.owner.key in self._follow_pods:
            self._due[info.owner.key] = None

    def before_jobs(self) -> None:
        """Bring the Jobs' fates up to date, and have the groups that wait for them built again."""
        for key in self._due:
            found = self._informers.get(*key)
            last = found or self._informers.gone.get(key)
            if isinstance(last, BatchJob):
                on_nodes = any(map(_is_on_a_node, self._pods_of(last)))
                self._dependencies.note_job(last, has_pods_on_nodes=on_nodes, is_deleted=not found)
            self._dependencies.watch(key, key[1], _named_by(found) if found else ())
        for watcher in self._dependencies.take_affected():
            if isinstance(watcher, PodGroup):
                self._pods.mark_dirty(watcher)
            elif isinstance(watcher, tuple):
                self._due[watcher] = None

    def after_jobs(self, groups: Sequence[PodGroup], now: float) -> list[EndingChange]:
        for group in groups:
            waiting = [info for info in group.pods if info.steering.awaited and info.is_pending]
            named = dict.fromkeys(chain.from_iterable(info.steering.awaited for info in waiting))
            namespace = waiting[0].pod.metadata.namespace if waiting else ""
            self._dependencies.watch(group, namespace, named)
            for info in waiting:
                if info.owner and isinstance(info.group_not_schedulable, FailedDependency):
                    self._due[info.owner.key] = None
        changes = [self._review(key, now) for key in self._due]
        self._due = {}
        self._dependencies.forget_unwatched()
        return list(filter(None, changes))

    def _review(self, key: ObjectKey, now: float) -> EndingChange | None:
        self._follow_pods.discard(key)
        found = self._informers.get(*key)
        if found is None or _has_finished(found) or not is_outermost(found):
            self._sweeps.note_between_pods(key, None)
            return None
        keys = found.metadata.keys
        ending = ending_of(found.metadata.annotations)
        task = place_in_sweep(keys)
        if task or ending or cancelled_by(keys):
            self._follow_pods.add(key)
        if ending:
            self._restarts.note_ended(found.metadata.uid)
        self._sweeps.note_between_pods(key, task if task and self._keeps_turn(found) else None)

        wanted = self._wanted_ending(found, ending, now)
        owner = self._as_owner(key, found) if wanted != ending else None
        return EndingChange(owner, wanted, keys) if owner else None

    def _keeps_turn(self, task: Object) -> bool:
        pods = self._pods_of(task)
        if any(info.is_live and info.job_id and not _is_stopping(info) for info in pods):
            return False
        if any(map(_is_on_a_node, pods)):
            return True
        is_suspended = isinstance(task, BatchJob) and task.spec.suspend
        is_paused_by_user = is_suspended and SUSPENDED not in task.metadata.annotations
        return not is_paused_by_user and self._restarts.keeps_place_of(task.metadata.uid)

    def _wanted_ending(self, found: Object, ending: Ending | None, now: float) -> Ending | None:
        reason = ending.reason if ending else None
        pods = [info for info in self._pods_of(found) if info.is_live]
        if user := cancelled_by(found.metadata.keys):
            # Its running pods are first given notice. One that has timed out stays so.
            still_runs = any(info.managed and info.node for info in pods)
            is_due = not still_runs and (reason is None or isinstance(reason, DependencyFailed))
            if not is_due:
                return ending
            return Ending(Cancelled(user), now, self._restarts.attempts_of(found.metadata.uid))
        if isinstance(reason, Cancelled):
            return None
        if isinstance(reason, DependencyFailed):
            namespace = found.metadata.namespace
            fates = {self._dependencies.fate(namespace, each) for each in _cause_of(ending)}
            return None if fates & {Fate.LIVE, Fate.SUCCEEDED} else ending
        for info in pods if ending is None else ():
            if isinstance(info.group_not_schedulable, FailedDependency):
                return Ending(info.group_not_schedulable.cause, now)
        return ending

    def _as_owner(self, key: ObjectKey, found: Object) -> Owner | None:
        """Objects are cached without their version, which a pod or our mark has to tell."""
        metadata = found.metadata
        if pods := self._pods_of(found):
            return pods[0].owner
        if isinstance(found, BatchJob):
            reference = OwnerReference("Job", metadata.name, metadata.uid, "batch/v1")
            return Owner(key[0], metadata.namespace, reference)
        return marked_owner(key[0], found, self._signer) if self._signer else None

    def _pods_of(self, owner: Object) -> list[PodInfo]:
        return list(self._pods.by_owner.get(owner.metadata.uid, ()))


def _named_by(owner: Object) -> Iterable[Awaited]:
    if _has_finished(owner):
        return ()
    metadata = owner.metadata
    return dict.fromkeys((*awaited_in(metadata.keys), *_cause_of(ending_of(metadata.annotations))))


def _cause_of(ending: Ending | None) -> tuple[Awaited, ...]:
    if ending and isinstance(ending.reason, DependencyFailed):
        with contextlib.suppress(ValueError):  # Anyone can edit the annotation.
            return parse_awaited(ending.reason.job)
    return ()


def _has_finished(owner: Object) -> bool:
    return isinstance(owner, BatchJob) and owner.status.has_finished


def _is_on_a_node(info: PodInfo) -> bool:
    return bool(info.node) and not info.pod.has_ended


def _is_stopping(info: PodInfo) -> bool:
    return info.record is not None and info.record.stopping is not None
