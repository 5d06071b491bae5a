"""What the engine tells a driver. Every decision names its reason."""

from msgspec import Struct

from giveway._model.job import Outcome
from giveway._model.reasons import Admitted, Idle, Reason, StopReason
from giveway._model.resources import Placement


class Start(Struct, frozen=True):
    job_id: str
    reason: Admitted
    attempt: int
    placement: Placement


class Protect(Struct, frozen=True):
    """A running job has come within its team's cap."""

    job_id: str
    reason: Admitted


class Wait(Struct, frozen=True):
    """Sent when a job joins the queue, and when the first of its like waits for a new cause."""

    job_id: str
    reason: Reason


class Flag(Struct, frozen=True):
    """A running job is idle. Sent again when that turns into a warning that it will be stopped."""

    job_id: str
    reason: Idle


class GiveNotice(Struct, frozen=True):
    """Sent again if the deadline is brought forward."""

    job_id: str
    reason: StopReason
    deadline: float


class Reprieve(Struct, frozen=True):
    """The notice is withdrawn, and the job runs on."""

    job_id: str
    reason: Admitted


class Stop(Struct, frozen=True):
    job_id: str
    reason: StopReason


class Requeue(Struct, frozen=True):
    job_id: str
    reason: Reason


class Close(Struct, frozen=True):
    job_id: str
    reason: Reason
    outcome: Outcome


Decision = Start | Protect | Wait | Flag | GiveNotice | Reprieve | Stop | Requeue | Close

ACTIONS: dict[type, str] = {
    Start: "start",
    Protect: "protect",
    Wait: "wait",
    Flag: "flag",
    GiveNotice: "notice",
    Reprieve: "reprieve",
    Stop: "stop",
    Requeue: "requeue",
    Close: "close",
}
