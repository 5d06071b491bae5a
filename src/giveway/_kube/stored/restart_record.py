"""The scheduler keeps what a stopped pod leaves to its replacement in the state ConfigMap."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from giveway._kube.stored.deadline_note import DeadlineNote
from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.progress import JobProgress


class RestartRecord(Struct, frozen=True, kw_only=True):
    """This is the age and the progress that a stopped pod or gang passes on."""

    owner_key: str
    """What the stopped pod has in common with its replacement."""
    stopped_at: float
    """Only a pod that was made after this can be its replacement."""
    submitted_at: float
    progress: JobProgress
    reclaimed: bool = False
    """Whether it was stopped for being idle."""
    deadline_note: DeadlineNote | None = None
    is_newcomer: bool = False
    """Whether it has had its turn, so that its replacement joins the back of the queue."""
    owner_uid: str = ""
    """The owner that can be suspended, if the pod has one."""


class StoredRestartRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is the JSON form of a RestartRecord.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    lineage: str
    at: float
    submitted_at: float
    attempts: int
    preemptions: int = 0
    losses: int = 0
    lost_at: float = 0
    saving: CheckpointStats = NO_CHECKPOINTS
    reclaimed: bool = False
    time_run: float = 0
    time_saved: float = 0
    deadline_note: DeadlineNote | None = None
    time_outs: int = 0
    newcomer: bool = False
    owner: str = ""

    @classmethod
    def from_record(cls, record: RestartRecord) -> "StoredRestartRecord":
        return cls(
            lineage=record.owner_key,
            at=record.stopped_at,
            submitted_at=record.submitted_at,
            attempts=record.progress.attempts,
            preemptions=record.progress.preemptions,
            losses=record.progress.failed_nominations,
            lost_at=record.progress.nomination_failed_at,
            saving=record.progress.checkpoints,
            reclaimed=record.reclaimed,
            time_run=record.progress.time_run,
            time_saved=record.progress.time_saved,
            deadline_note=record.deadline_note,
            time_outs=record.progress.time_outs,
            newcomer=record.is_newcomer,
            owner=record.owner_uid,
        )

    def to_record(self) -> RestartRecord:
        progress = JobProgress(
            attempts=self.attempts,
            preemptions=self.preemptions,
            failed_nominations=self.losses,
            nomination_failed_at=self.lost_at,
            time_run=self.time_run,
            time_saved=self.time_saved,
            time_outs=self.time_outs,
            checkpoints=self.saving,
        )
        return RestartRecord(
            owner_key=self.lineage,
            stopped_at=self.at,
            submitted_at=self.submitted_at,
            progress=progress,
            reclaimed=self.reclaimed,
            deadline_note=self.deadline_note,
            is_newcomer=self.newcomer,
            owner_uid=self.owner,
        )


def encode_records(records: Mapping[str, RestartRecord]) -> bytes:
    stored = {key: StoredRestartRecord.from_record(record) for key, record in records.items()}
    return msgspec.json.encode(stored)


def decode_records(text: str) -> dict[str, RestartRecord]:
    stored = msgspec.json.decode(text or "{}", type=dict[str, StoredRestartRecord])
    return {key: record.to_record() for key, record in stored.items()}
