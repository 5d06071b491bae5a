"""What pods report of their checkpoints, and what that comes to for a job."""

from collections.abc import Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._model.checkpoints import CheckpointStats, NoticeOutcome, worst
from giveway._model.events import Saved
from giveway._protocol.save_report import SaveReport


def with_report(member: PodInfo, report: SaveReport, now: float) -> BindingRecord:
    record = member.sealed
    at = max(now - report.ago, record.started_at)
    return replace(
        record,
        reports=True,
        saving=record.saving.with_save(at, report.seconds),
        saved_on_notice=record.saved_on_notice or ends_its_grace(member, report, now),
    )


def ends_its_grace(member: PodInfo, report: SaveReport, now: float) -> bool:
    since_notice = member.sealed.stopping is not None and now - report.ago >= member.noticed_at
    return since_notice and not report.continues


def _savers(members: Sequence[PodInfo]) -> list[BindingRecord]:
    """The pods that have to have saved for the job to have. A launcher need not."""
    savers = [member for member in members if member.part.devices or member.sealed.reports]
    return [member.sealed for member in savers or members]


def saving_of(members: Sequence[PodInfo]) -> CheckpointStats:
    savings = [record.saving for record in _savers(members)]
    if len(savings) == 1:
        return savings[0]
    times = [saving.at for saving in savings if saving.at is not None]
    return CheckpointStats(
        min(times) if len(times) == len(savings) else None,
        max((saving.took for saving in savings if saving.took is not None), default=None),
        worst(saving.at_notice for saving in savings),
    )


def last_save(job_id: str, members: Sequence[PodInfo], saving: CheckpointStats) -> Saved | None:
    """Of this run."""
    if saving.at is None or saving.at < min(member.sealed.started_at for member in members):
        return None
    return Saved(job_id, saving.at, all(record.saved_on_notice for record in _savers(members)))


def outcome_of_notice(member: PodInfo, before: Pod | None) -> NoticeOutcome | None:
    """None unless a pod that claims to save on notice has just been stopped."""
    record, pod = member.record, member.pod
    if not record or not record.stopping or not record.traits.checkpointing.on_notice:
        return None
    if not before or before.has_ended or not (member.gone or pod.has_ended):
        return None
    if record.saved_on_notice:
        return NoticeOutcome.SAVED
    if pod.status.phase == "Succeeded" and not member.is_leaving:
        return None
    if record.reports:
        return NoticeOutcome.UNSAVED
    return NoticeOutcome.UNREPORTED if member.part.devices or not record.core else None
