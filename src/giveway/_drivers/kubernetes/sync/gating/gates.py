"""This module works out the engine's gate for waiting pods, from what they and their owners say.

The engine sees pods come and go, and not the Jobs that others run after. So a gate names only what
has yet to end, and is sent again as that changes.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies, Fate
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.batch import JOBS
from giveway._kube.stored.restart_record import RestartRecord
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.steering import NO_STEERING, Awaited, Steering
from giveway._model.gates import Gate
from giveway._model.reasons import DependencyFailed

_MISSING = (
    "it is to run after {}, but there is no such Job or sweep in its namespace, or some of its "
    "tasks do not exist. Make it, or correct the name."
)
_CIRCLE = "it is to run after {}, which cannot start before it has ended. Take one of them out."


class FailedDependency(NotSchedulable):
    """A pod was to run after something that has ended without success."""

    def __init__(self, awaited: Awaited) -> None:
        self.cause = DependencyFailed(str(awaited))
        super().__init__(PendingReason.DEPENDENCY_FAILED, f"{self.cause.describe(0)}.")


class CircularDependency(NotSchedulable):
    """A pod is to run after something that waits for it."""

    def __init__(self, awaited: Awaited) -> None:
        super().__init__(PendingReason.INVALID, _CIRCLE.format(awaited))


class _Unmet(NamedTuple):
    """This is what a job still waits for, with the first of that which has failed or is missing."""

    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    failed: Awaited | None = None
    missing: Awaited | None = None


_NOTHING_UNMET = _Unmet()


class Gates:
    """This gives each waiting job its gate, and notes on its pods whether they are behind one."""

    def __init__(self, informers: InformerCache, pods: PodCache, dependencies: Dependencies):
        self._informers = informers
        self._pods = pods
        self._dependencies = dependencies
        self._unmet_in_step: dict[Hashable, _Unmet] = {}
        self._started_in_step: dict[str, bool] = {}
        """A sweep's tasks wait for the same, and a Job's pods ask the same of their Job."""

    def begin_step(self) -> None:
        self._unmet_in_step.clear()
        self._started_in_step.clear()

    def gate_of(
        self, pods: Sequence[PodInfo], restart: RestartRecord | None, now: float
    ) -> Gate | None:
        """Return None for a job that has its place in the queue. An open gate makes it a newcomer.

        Raise NotSchedulable if it waits for something that no gate can stand for.
        """
        stated = [info.steering for info in pods if info.steering != NO_STEERING]
        if stated:
            try:
                gate = self._stated_gate(pods, restart)
            except NotSchedulable:
                _put_behind_gate(pods)
                raise
            if not gate.is_open(now):
                _put_behind_gate(pods)
                return gate
        if any(info.queued_at is not None for info in pods):
            return None
        if any(info.was_gated for info in pods):
            return Gate()
        if restart:
            return Gate() if restart.is_newcomer else None
        has_waits = any(each.awaited or each.begin is not None or each.task for each in stated)
        return Gate() if has_waits else None

    def _stated_gate(self, pods: Sequence[PodInfo], restart: RestartRecord | None) -> Gate:
        """What any pod of a gang waits for, the whole gang does."""
        stated = list(dict.fromkeys(info.steering for info in pods))
        namespace = pods[0].pod.metadata.namespace
        unmet = self._unmet(namespace, stated)
        if unmet != _NOTHING_UNMET and self._has_started(pods[0], restart):
            unmet = _NOTHING_UNMET  # What it ran after has been run again, or deleted, since.
        if unmet.failed:
            raise FailedDependency(unmet.failed)
        if unmet.missing:
            raise NotSchedulable(PendingReason.DEPENDENCY_MISSING, _MISSING.format(unmet.missing))
        owner = pods[0].owner
        job_name = owner.reference.name if owner and owner.kind is JOBS else ""
        if unmet != _NOTHING_UNMET and (back := self._dependencies.leads_back(namespace, job_name)):
            raise CircularDependency(back)
        return Gate(
            after=unmet.after,
            after_any=unmet.after_any,
            not_before=max((each.begin for each in stated if each.begin is not None), default=None),
            held_by=next((each.held_by for each in stated if each.held_by), None),
        )

    def _unmet(self, namespace: str, stated: Sequence[Steering]) -> _Unmet:
        key = namespace, tuple((each.after, each.after_any) for each in stated)
        if (unmet := self._unmet_in_step.get(key)) is None:
            unmet = self._unmet_in_step[key] = self._look_up(namespace, stated)
        return unmet

    def _look_up(self, namespace: str, stated: Sequence[Steering]) -> _Unmet:
        named = dict.fromkeys(each for steering in stated for each in steering.awaited)
        fates = {each: self._dependencies.fate(namespace, each) for each in named}
        after = {
            each: None
            for steering in stated
            for each in steering.after
            if fates[each] is not Fate.SUCCEEDED
        }
        after_any = {
            each: None
            for steering in stated
            for each in steering.after_any
            if fates[each] not in (Fate.SUCCEEDED, Fate.FAILED)
        }
        failed = (each for each in after if fates[each] in (Fate.FAILED, Fate.FAILING))
        missing = (each for each in (*after, *after_any) if fates[each] is Fate.MISSING)
        return _Unmet(
            tuple(map(str, after)),
            tuple(map(str, after_any)),
            next(failed, None),
            next(missing, None),
        )

    def _has_started(self, info: PodInfo, restart: RestartRecord | None) -> bool:
        if restart and restart.progress.attempts:
            return True
        if info.owner is None:
            return False
        job = self._informers.get(*info.owner.key) if info.owner.kind is JOBS else None
        if job and (job.status.succeeded or job.status.failed):
            return True
        uid = info.owner.uid
        if uid not in self._started_in_step:
            self._started_in_step[uid] = any(
                each.record for each in self._pods.by_owner.get(uid, ())
            )
        return self._started_in_step[uid]


def _put_behind_gate(pods: Sequence[PodInfo]) -> None:
    for info in pods:
        info.was_gated = True
        info.queued_at = None
