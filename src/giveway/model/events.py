"""What a driver tells the engine."""

from msgspec import Struct

from giveway.model.job import History, Job
from giveway.model.reasons import StopReason
from giveway.model.resources import Node, Placement


class NodeChanged(Struct, frozen=True):
    """A node appeared, or its cards, CPUs, memory or labels changed."""

    node: Node


class Submitted(Struct, frozen=True):
    job: Job
    history: History = History()


class Stopping(Struct, frozen=True):
    reason: StopReason
    deadline: float


class Adopted(Struct, frozen=True):
    """A job is running already. An `outside` one counts, but is not ours to stop."""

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


class Saved(Struct, frozen=True):
    job_id: str
    at: float
    since_notice: bool = False


class Gone(Struct, frozen=True):
    """Nothing of a run is left. It was `interrupted` unless it ended by itself."""

    job_id: str
    interrupted: bool = False


class Memory(Struct, frozen=True):
    """What the engine has learned over time, for a driver to store and to hand back."""

    at: float
    past_surplus: dict[str, dict[str, float]] = {}
    past_use: dict[str, dict[str, float]] = {}
    passed_since: dict[str, float] = {}


Event = NodeChanged | Submitted | Adopted | Amended | CancelRequested | Saved | Gone | Memory
