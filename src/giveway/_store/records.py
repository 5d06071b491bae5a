"""Rows of the job store, as the rest of the code sees them."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.events import Stopping
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason
from giveway._model.resources import Placement


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    STOPPING = "stopping"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed-out"
    PREEMPTED = "preempted"
    RECLAIMED = "reclaimed"


LIVE_STATES = (JobState.WAITING, JobState.RUNNING, JobState.STOPPING)


class JobRecord(Struct, kw_only=True):
    """`token` makes a repeated submission harmless. `launch` is the driver's own.

    `environment` may hold secrets, so it is erased when the job ends.
    """

    id: str
    serial: int
    token: str | None = None
    name: str | None = None
    uid: int | None = None
    spec: Job
    launch: dict[str, Any] = {}
    environment: Any = None
    state: JobState = JobState.WAITING
    reason: AnyReason | None = None
    attempts: int = 0
    preemptions: int = 0
    saving: CheckpointStats = NO_CHECKPOINTS
    waiting_since: float
    ended_at: float | None = None
    exit_code: int | None = None

    @property
    def history(self) -> JobProgress:
        return JobProgress(
            attempts=self.attempts, preemptions=self.preemptions, waiting_since=self.waiting_since
        )


class RunRecord(Struct, kw_only=True):
    """`devices` names the cards in a way that outlasts their numbering."""

    job_id: str
    attempt: int
    placement: Placement
    devices: list[str]
    protected: bool
    overdue: bool
    started_at: float
    stopping: Stopping | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    interrupted: bool | None = None


class DecisionRecord(Struct, kw_only=True):
    at: float
    job_id: str
    action: str
    reason: AnyReason


class KeyValue(Struct):
    """Something about the server as a whole, such as its drained cards."""

    name: str
    value: Any


Record = JobRecord | RunRecord | DecisionRecord | KeyValue
