"""These are the job store's records, as the rest of the code sees them."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from giveway._model.events import Stopping
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason, StopReason
from giveway._model.resources import Placement, Task


class JobState(StrEnum):
    """This is a job's state, as users see it. The first three are live, and the rest are final."""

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
    """This is all that the server keeps of one job. `job_rows` converts it to and from a row."""

    id: str
    serial: int
    """Its position in the order of submission."""
    token: str | None = None
    """The client's key for the submission, which makes a repeated one harmless."""
    name: str | None = None
    uid: int | None = None
    """The Unix user who submitted it."""
    spec: Job
    launch: dict[str, Any] = {}
    """What only the driver needs, such as the command and its folder."""
    environment: Any = None
    """It may hold secrets, so it is erased when the job ends."""
    state: JobState = JobState.WAITING
    reason: AnyReason | None = None
    """The reason of the latest decision about it."""
    progress: JobProgress
    ended_at: float | None = None
    exit_code: int | None = None
    """That of its last run, unless that was interrupted."""


class RunRecord(Struct, kw_only=True):
    """This is one attempt of a job."""

    job_id: str
    attempt: int
    placement: Placement
    devices: list[str]
    """The UUIDs of its devices, which outlast the numbers in `placement`."""
    protected: bool
    starving: bool = field(name="overdue")
    """Whether the job was starving when it started."""
    started_at: float
    stopping: Stopping | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    interrupted: bool | None = None
    """Whether it was cut short. It is None until the run ends."""

    @property
    def task(self) -> Task:
        """A job on one machine has a single task."""
        return self.placement[0].task

    @property
    def stop_reason(self) -> StopReason | None:
        return self.stopping.reason if self.stopping else None

    @property
    def duration(self) -> float:
        """How many seconds it ran for. It is 0 until the run ends."""
        return 0.0 if self.ended_at is None else self.ended_at - self.started_at


class WholeJob(Struct):
    """This is a job with all its runs. A copy is kept outside the store, in case that is lost."""

    job: JobRecord
    runs: list[RunRecord]


class DecisionRecord(Struct, kw_only=True):
    """This is one of the engine's decisions, as `giveway why` lists it."""

    at: float
    job_id: str
    action: str
    reason: AnyReason


class KeyValue(Struct):
    """This is a value that belongs to the server as a whole, such as its list of drained GPUs."""

    name: str
    value: Any


Record = JobRecord | RunRecord | DecisionRecord | KeyValue
