"""What a driver tells the engine."""

from msgspec import Struct

from giveway._model.job import History, Job
from giveway._model.reasons import StopReason
from giveway._model.resources import Node, Placement
from giveway._model.saving import Saving


class NodeChanged(Struct, frozen=True):
    """A node appeared, or its cards, CPUs, memory or labels changed."""

    node: Node


class NodeRemoved(Struct, frozen=True):
    """No job may be holding any of it."""

    name: str


class BudgetChanged(Struct, frozen=True):
    """How many more disruptions a budget allows. None removes it."""

    name: str
    allowed: int | None


class Submitted(Struct, frozen=True):
    """This, like Adopted, replaces whatever the engine knew of a job with the same id."""

    job: Job
    history: History = History()


class Stopping(Struct, frozen=True):
    reason: StopReason
    deadline: float


class Adopted(Struct, frozen=True):
    """A job is running already. An `outside` one counts, but is not ours to stop.

    The engine numbers the cards of a spot that names none.
    """

    job: Job
    placement: Placement
    started_at: float
    history: History = History()
    protected: bool = False
    overdue: bool = False
    stopping: Stopping | None = None
    outside: bool = False


class Amended(Struct, frozen=True):
    job_id: str
    tier: str
    time_limit: float | None


class CancelRequested(Struct, frozen=True):
    job_id: str
    by: str


class StopRequested(Struct, frozen=True):
    """A running job is to be given notice for a reason of the driver's."""

    job_id: str
    reason: StopReason


class Withdrawn(Struct, frozen=True):
    """The job has left, in whatever phase, and the driver needs no decision on that."""

    job_id: str


class Saved(Struct, frozen=True):
    job_id: str
    at: float
    since_notice: bool = False


class SavingSeen(Struct, frozen=True):
    """It holds until the job is Submitted or Adopted again."""

    job_id: str
    saving: Saving


class Gone(Struct, frozen=True):
    """Nothing of a run is left. It was `interrupted` unless it ended by itself."""

    job_id: str
    interrupted: bool = False


class Measured(Struct, frozen=True):
    """The busiest that any of a job's GPUs was in a span, in per cent. Unknown is no event."""

    job_id: str
    since: float
    until: float
    peak: float


class Snoozed(Struct, frozen=True):
    job_id: str
    until: float


Hours = dict[str, dict[str, float]]
"""GPU-hours, by team and model."""


class Spent(Struct, frozen=True):
    """What teams have held in this month."""

    hours: Hours


class Memory(Struct, frozen=True):
    """What the engine has learned over time, for a driver to store and to hand back."""

    at: float
    past_surplus: dict[str, dict[str, float]] = {}
    past_use: dict[str, dict[str, float]] = {}
    passed_since: dict[str, float] = {}
    shrinks: dict[str, tuple[float, int]] = {}
    reclaims: list[float] = []
    spent: Hours = {}


JobEvent = (
    Amended
    | CancelRequested
    | StopRequested
    | Withdrawn
    | Saved
    | SavingSeen
    | Measured
    | Snoozed
    | Gone
)
Event = NodeChanged | NodeRemoved | BudgetChanged | Submitted | Adopted | Spent | Memory | JobEvent
