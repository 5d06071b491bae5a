"""These are the job store's records, as the rest of the code sees them."""

from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, field

from giveway._model.events import Stopping
from giveway._model.gates import Gate
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason, Exited, Reason, RunLost, StopReason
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


class Cancellation(Struct):
    """These tasks were cancelled for one reason, the last of them at this time."""

    numbers: str
    reason: AnyReason
    at: float


class SweepRecord(Struct, kw_only=True, omit_defaults=True):
    """This says which tasks a sweep has. Sets of them are written as in `1-40,50`."""

    numbers: str
    each: list[tuple[str, list[str]]] = []
    """The names that `--each` gave, with their values."""
    at_once: int | None = None
    started_at: float | None = None
    """When the first of its tasks started, since it was submitted or reopened."""
    cancelled_early: list[Cancellation] = []
    """The tasks that were cancelled before they had records."""


class JobRecord(Struct, kw_only=True):
    """This is all that the server keeps of one job, sweep or task. `job_rows` makes it a row."""

    id: str
    serial: int
    """Its position in the order of submission. A task has its sweep's."""
    task: int | None = None
    """Its number, if it is a task."""
    sweep: SweepRecord | None = None
    """With this, it is a whole sweep. That never runs itself, so it is waiting until it ends."""
    token: str | None = None
    """The client's key for the submission, which makes a repeated one harmless."""
    name: str | None = None
    uid: int | None = None
    """The Unix user who submitted it."""
    spec: Job
    launch: dict[str, Any] = {}
    """What only the driver needs, such as the command and its folder."""
    environment: Any = None
    """It may hold secrets, so only the job itself is ever given it."""
    gate: Gate | None = None
    """What keeps it out of the queue, or will once its run has ended."""
    state: JobState = JobState.WAITING
    reason: AnyReason | None = None
    """The reason of the latest decision about it."""
    progress: JobProgress
    ended_at: float | None = None
    exit_code: int | None = None
    """That of its last run, unless that was interrupted."""

    @property
    def values(self) -> dict[str, str]:
        """What `--each` gave it, if it is a task."""
        values: dict[str, str] = self.launch.get("values", {})
        return values

    @property
    def promoted_from(self) -> str | None:
        """The tier that it had before its deadline got it promoted, if it has been."""
        tier: str | None = self.launch.get("promoted_from")
        return tier


class EndedJob(Struct):
    """This is as much of an ended job's record as a list of jobs needs."""

    name: str | None
    spec: Job
    sweep: SweepRecord | None
    state: JobState
    reason: AnyReason | None
    ended_at: float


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
    peak_memory: int | None = None
    """The most MiB that it used, if that is known."""
    lost: float | None = None
    """The seconds of its work that the next run has to do again, if that is known."""

    @property
    def task(self) -> Task:
        """A job on one machine has a single task."""
        return self.placement[0].task

    @property
    def stop_reason(self) -> StopReason | None:
        return self.stopping.reason if self.stopping else None

    @property
    def end_reason(self) -> Reason | None:
        if self.ended_at is None:
            return None
        return (self.stop_reason or RunLost()) if self.interrupted else Exited(self.exit_code)

    @property
    def duration(self) -> float:
        """How many seconds it ran for. It is 0 until the run ends."""
        return 0.0 if self.ended_at is None else self.ended_at - self.started_at


class RunTotals(NamedTuple):
    """These sum up a job's runs, in seconds and MiB."""

    ran: float = 0.0
    lost: float | None = None
    peak_memory: int | None = None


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
