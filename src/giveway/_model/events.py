"""Events are what a driver tells the engine."""

from msgspec import Struct, field

from giveway._model.calendar import DeadlineState
from giveway._model.checkpoints import CheckpointStats
from giveway._model.gates import Gate, Sweep
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import StopReason
from giveway._model.resources import Node, Placement


class NodeChanged(Struct, frozen=True):
    """A node appeared, or its devices, CPUs, memory or labels changed."""

    node: Node


class NodeRemoved(Struct, frozen=True):
    """A node has left the fleet. The driver must have removed the jobs on it first."""

    name: str


class DisruptionBudgetChanged(Struct, frozen=True):
    """A disruption budget now allows so many more disruptions. None removes the budget."""

    name: str
    allowed: int | None


class ClockSet(Struct, frozen=True):
    """The date, in Unix time, is now so many seconds ahead of the engine's clock."""

    ahead: float


class Submitted(Struct, frozen=True):
    """A job joins the queue. This replaces what the engine knew of a job with the same id."""

    job: Job
    progress: JobProgress = JobProgress()
    gate: Gate | None = None
    """What it waits for first. A job with an open gate joins the queue at once, as a newcomer."""
    sweep: Sweep | None = None
    """With this, the job is a whole sweep, which must be described before any of its tasks."""


class Stopping(Struct, frozen=True):
    """This says why a run is under notice, and when its grace ends."""

    reason: StopReason
    deadline: float


class Adopted(Struct, frozen=True):
    """A job is running already. This replaces what the engine knew of a job with the same id."""

    job: Job
    placement: Placement
    """The engine chooses device numbers for a binding that names none."""
    started_at: float
    progress: JobProgress = JobProgress()
    protected: bool = False
    starving: bool = False
    """Whether the job was starving when it started."""
    stopping: Stopping | None = None
    external: bool = False
    """An external job was started by someone else. It counts, but is not ours to stop."""
    gate: Gate | None = None
    """What it will wait for if it is queued again."""


class JobUpdated(Struct, frozen=True):
    """A job's tier or time limit was changed."""

    job_id: str
    tier: str
    time_limit: float | None


class DeadlineChanged(Struct, frozen=True):
    """A job's owner has changed its deadline, or the tier to which it may be promoted."""

    job_id: str
    deadline: float | None
    escalate_to: str | None


class DeadlineForecast(Struct, frozen=True):
    """A driver has looked ahead for a job. That changes what is said of it, and no scheduling."""

    job_id: str
    deadline: float
    """The date that it looked at. If the job has another by now, the forecast is void."""
    danger: str | None
    """A clause on why the job is likely to be late, or None if it is not."""


class GateChanged(Struct, frozen=True):
    """A job was put on hold, or released. It waits for the same jobs as before."""

    job_id: str
    gate: Gate


class SweepChanged(Struct, frozen=True):
    """A sweep's tasks were cancelled or repeated, or the driver has made jobs of some."""

    job_id: str
    sweep: Sweep


class DependencyEnded(Struct, frozen=True):
    """A job that a gate names has ended, and the engine did not see that."""

    dependency: str
    succeeded: bool


class CancelRequested(Struct, frozen=True):
    """The user `by` has cancelled a job, or all that is left of a sweep."""

    job_id: str
    by: str


class StopRequested(Struct, frozen=True):
    """A running job is to be given notice, for a reason of the driver's."""

    job_id: str
    reason: StopReason


class JobRemoved(Struct, frozen=True):
    """A job has left, in whatever phase, and the driver needs no decision on that."""

    job_id: str


class Saved(Struct, frozen=True):
    """A running job has finished a checkpoint. One begun `since_notice` lets it be stopped."""

    job_id: str
    at: float
    since_notice: bool = False


class NoticeUnwatched(Struct, frozen=True):
    """A job is under notice, and has never looked for one."""

    job_id: str


class CheckpointStatsChanged(Struct, frozen=True):
    """There is news of how a job saves."""

    job_id: str
    stats: CheckpointStats


class RunEnded(Struct, frozen=True):
    """Nothing of a job's run is left. It was `interrupted` unless it exited of its own accord."""

    job_id: str
    interrupted: bool = False
    exit_code: int | None = 0
    """None if it is not known, which is no success, and yet no cause for a retry."""


class Measured(Struct, frozen=True):
    """In this span, the busiest of a job's GPUs reached `peak` per cent.

    Nothing is sent for a span in which the job's use is unknown.
    """

    job_id: str
    since: float
    until: float
    peak: float


class Demand(Struct, frozen=True):
    """Jobs in another scheduler's queue want so many thousandths of a GPU, in all."""

    gpus: int
    nodes: frozenset[str]
    models: tuple[str, ...] = ()
    """With none, any would do."""
    team: str | None = None
    user: str | None = None
    """If they wait at a team's limit or a user's, only that one's own jobs are in their way."""


class DemandChanged(Struct, frozen=True):
    """This is all that waits in the queue of the scheduler that starts the jobs, such as Slurm."""

    demands: tuple[Demand, ...]


class Snoozed(Struct, frozen=True):
    """A job's owner asks that it not be reclaimed as idle before this moment."""

    job_id: str
    until: float


Hours = dict[str, dict[str, float]]
"""GPU-hours, by team and model."""


class Spent(Struct, frozen=True):
    """Teams have held these GPU-hours so far in this month."""

    hours: Hours


class PersistentState(Struct, frozen=True):
    """This is what the engine has learned over time. A driver stores it, and hands it back."""

    at: float
    """When it was taken. Past use fades from then on."""
    past_surplus: dict[str, dict[str, float]] = {}
    """Each team's recent mean of borrowed GPUs, by model."""
    past_use: dict[str, dict[str, float]] = {}
    """Each team's recent mean of GPUs, by user."""
    overtaken_since: dict[str, float] = field(default={}, name="passed_since")
    """When each waiting job was first overtaken."""
    shrinks: dict[str, tuple[float, int]] = {}
    """When each elastic job last shrank, and how often it has."""
    reclaims: list[float] = []
    """When idle jobs were reclaimed, in the last hour."""
    spent: Hours = {}
    borrowing_since: dict[str, float] = {}
    """Since when each team that borrows has done so without a break."""
    sweeps_waiting_since: dict[str, float] = {}
    """Since when each sweep has had a task in the queue without a break."""
    deadlines_flagged: dict[str, tuple[float, DeadlineState]] = {}
    """What each job's owner has been told of which deadline, so that it is not said again."""


JobCommand = JobUpdated | DeadlineChanged | GateChanged | SweepChanged | CancelRequested | Snoozed
"""These come from a user."""
JobEvent = (
    JobCommand
    | StopRequested
    | JobRemoved
    | Saved
    | NoticeUnwatched
    | CheckpointStatsChanged
    | Measured
    | DeadlineForecast
    | RunEnded
)
Event = (
    NodeChanged
    | NodeRemoved
    | DisruptionBudgetChanged
    | ClockSet
    | Submitted
    | Adopted
    | DependencyEnded
    | DemandChanged
    | Spent
    | PersistentState
    | JobEvent
)
