"""This module turns what pods report of their checkpoints into the statistics of a job."""

from collections.abc import Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._model.checkpoints import CheckpointStats, NoticeOutcome, worst
from giveway._model.events import Saved
from giveway._protocol.save_report import SaveReport, exit_codes_after_saving


def record_with_report(info: PodInfo, report: SaveReport, now: float) -> BindingRecord:
    """Return the pod's record, brought up to date with a checkpoint that it has reported."""
    record = info.bound_record
    saved_at = max(now - report.ago, record.started_at)
    checkpoints = record.progress.checkpoints.with_save(saved_at, report.seconds)
    return replace(
        record,
        has_reported=True,
        progress=record.progress.with_checkpoints(checkpoints),
        saved_on_notice=record.saved_on_notice or ends_grace(info, report, now),
    )


def ends_grace(info: PodInfo, report: SaveReport, now: float) -> bool:
    """Say whether a pod has saved since its notice, and is ready to be stopped."""
    since_notice = info.bound_record.stopping is not None and now - report.ago >= info.noticed_at
    return since_notice and not report.continues


def checkpoints_of(pods: Sequence[PodInfo]) -> CheckpointStats:
    """Return a job's statistics, which are those of its oldest, slowest and worst pods."""
    stats = [record.progress.checkpoints for record in _records_that_must_save(pods)]
    if len(stats) == 1:
        return stats[0]
    times = [pod_stats.at for pod_stats in stats if pod_stats.at is not None]
    durations = [pod_stats.took for pod_stats in stats if pod_stats.took is not None]
    return CheckpointStats(
        at=min(times) if len(times) == len(stats) else None,
        took=max(durations, default=None),
        at_notice=worst(pod_stats.at_notice for pod_stats in stats),
    )


def last_save(job_id: str, pods: Sequence[PodInfo], stats: CheckpointStats) -> Saved | None:
    """Return a job's last checkpoint, unless that is from an earlier run."""
    if stats.at is None or stats.at < min(info.bound_record.started_at for info in pods):
        return None
    since_notice = all(record.saved_on_notice for record in _records_that_must_save(pods))
    return Saved(job_id, stats.at, since_notice)


def outcome_of_notice(info: PodInfo, before: Pod | None) -> NoticeOutcome | None:
    """Return None unless a pod that says that it saves on notice has just been stopped."""
    record = info.record
    if not record or not record.stopping or not record.attributes.checkpointing.on_notice:
        return None
    if not before or before.has_ended or not (info.deleted or info.pod.has_ended):
        return None
    if record.saved_on_notice:
        return NoticeOutcome.SAVED
    if info.pod.status.phase == "Succeeded" and not info.is_terminating:
        return None
    if record.has_reported or _was_cut_short(info.pod):
        return NoticeOutcome.UNSAVED
    return NoticeOutcome.UNREPORTED if info.uses_gpus or not record.in_core else None


def _was_cut_short(pod: Pod) -> bool:
    """Say whether a container failed, or was killed at the end of its grace."""
    states = [status.state for status in pod.status.container_statuses if status.state]
    return any(
        state.terminated and state.terminated.exit_code not in exit_codes_after_saving()
        for state in states
    )


def _records_that_must_save(pods: Sequence[PodInfo]) -> list[BindingRecord]:
    """Return the records of the pods that save a job's work. A launcher is not one."""
    savers = [info for info in pods if info.uses_gpus or info.bound_record.has_reported]
    return [info.bound_record for info in savers or pods]
