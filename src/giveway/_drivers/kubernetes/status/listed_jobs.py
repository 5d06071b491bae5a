"""This module tells the dashboard of a cluster's jobs, and of pods that cannot be queued yet."""

from collections.abc import Iterator

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, sweep_handle_of
from giveway._engine import JobBrief
from giveway._model.resources import WHOLE
from giveway._model.status import checkpoint_status
from giveway._service.job_source import WAITING, JobDetails, JobSource, ListedJob

_GANGS_WITH_NO_OWNER = ("gang", "podgroup")


class KubernetesJobs(JobSource):
    """A job is a pod or a gang, and its id is made of names that its owner chose."""

    command_flag: str | None = "--kubernetes"
    reuses_ids = True

    def __init__(self, driver: KubernetesDriver) -> None:
        super().__init__(driver.engine, driver.clock, lambda job_id: None)
        self._driver = driver

    def current(self) -> Iterator[ListedJob]:
        yield from super().current()
        groups = {info.group: None for info in self._driver.pods.pending if not info.job_id}
        for group in groups:
            if group and (pods := _unqueued_in(group)):
                yield _unqueued(group, pods)

    def find(self, job_id: str) -> JobDetails | None:
        details = super().find(job_id)
        if details is None:
            return self._find_unqueued(job_id)
        if desired := self._driver.jobs.known.get(job_id):
            details.handle = _handle_of(job_id, list(desired.pods))
            details.is_held = any(info.steering.held_by for info in desired.pods)
            stats = desired.progress.checkpoints
            details.checkpoints = checkpoint_status(desired.job.checkpointing, stats)
        if awaited := self._driver.preparation_of(job_id):
            details.reason = str(awaited)
        return details

    def _listed(self, brief: JobBrief) -> ListedJob:
        job = super()._listed(brief)
        if job.sweep and (desired := self._driver.jobs.known.get(job.id)) and desired.pods:
            job.sweep = sweep_handle_of(desired.pods)
        if self._driver.preparation_of(job.id):
            job.state = WAITING
        return job

    def _find_unqueued(self, job_id: str) -> JobDetails | None:
        info = self._driver.pods.by_id.get(job_id)
        group = info.group if info else self._driver.pods.group_with_id(job_id)
        pods = _unqueued_in(group) if group else []
        if not (group and pods):
            return None
        first = pods[0]
        problem = first.why_not_schedulable(self._clock.now()) or first.group_not_schedulable
        return JobDetails(
            job=_unqueued(group, pods),
            reason=str(problem or "it is being read"),
            handle=_handle_of(group.id, pods),
            is_held=bool(first.steering.held_by),
        )


def _unqueued_in(group: PodGroup) -> list[PodInfo]:
    return [info for info in group.pods if info.is_pending and not info.job_id]


def _unqueued(group: PodGroup, pods: list[PodInfo]) -> ListedJob:
    """List a group's pods that are in no job as if they were one."""
    first = pods[0]
    attributes = first.attributes
    return ListedJob(
        first.pod.id if group.job_ids else group.id,
        WAITING,
        attributes.user if attributes else "",
        attributes.team if attributes else "",
        attributes.tier if attributes else "",
        sum(info.task.devices for info in pods) * WHOLE,
        first.created_at,
        first.created_at,
        sweep=sweep_handle_of(pods),
    )


def _handle_of(job_id: str, pods: list[PodInfo]) -> str:
    """Commands act on a Job rather than on its pod, and cannot find a gang that is only a label."""
    kind, is_gang, _ = job_id.partition("/")[2].partition("/")
    if not pods or (is_gang and kind not in _GANGS_WITH_NO_OWNER):
        return job_id
    pod = pods[0].pod
    owner = pod.metadata.controller
    return f"{pod.metadata.namespace}/{owner.name}" if owner and owner.kind == "Job" else pod.id
