"""Decisions are what the engine tells a driver to do. Every decision names its reason."""

from msgspec import Struct

from giveway._model.gates import Gate
from giveway._model.job import Outcome
from giveway._model.reasons import (
    Admitted,
    DeadlineAtRisk,
    DeadlineMissed,
    Escalated,
    Idle,
    Reason,
    StopReason,
)
from giveway._model.resources import Placement


class Start(Struct, frozen=True):
    """The job is to start now, on this placement. Attempts count from 1."""

    job_id: str
    reason: Admitted
    attempt: int
    placement: Placement


class Protect(Struct, frozen=True):
    """A running job is protected from now on, since its team's cap has room for it."""

    job_id: str
    reason: Admitted


class Promote(Struct, frozen=True):
    """The job is of a higher tier from now on. The driver stores `Job.promoted_to(reason.tier)`."""

    job_id: str
    reason: Escalated


class FlagDeadline(Struct, frozen=True):
    """The job's deadline has come into danger, or has passed. A sweep is flagged, not its tasks."""

    job_id: str
    reason: DeadlineAtRisk | DeadlineMissed


class Wait(Struct, frozen=True):
    """The job waits. This is sent when it joins the queue, and when the kind of reason changes.

    Of several jobs that are alike, only the first is told of a change.
    """

    job_id: str
    reason: Reason


class Gated(Struct, frozen=True):
    """The job waits outside the queue. This is sent whenever its gate changes, for storing."""

    job_id: str
    reason: Reason
    gate: Gate


class Enqueue(Struct, frozen=True):
    """The job joins the queue, and ages from now. Its gate has opened, or it is a sweep's new task.

    For a sweep itself, it means that its tasks may join the queue.
    """

    job_id: str
    reason: Reason


class MarkIdle(Struct, frozen=True):
    """A running job is idle. This is sent again when that becomes a warning that it will stop."""

    job_id: str
    reason: Idle


class GiveNotice(Struct, frozen=True):
    """The job is to save and exit by the deadline. This is sent again if that comes forward."""

    job_id: str
    reason: StopReason
    deadline: float


class CancelEviction(Struct, frozen=True):
    """The notice is withdrawn, and the job runs on."""

    job_id: str
    reason: Admitted


class Stop(Struct, frozen=True):
    """The job is to be stopped now. The driver sends RunEnded once nothing of it is left."""

    job_id: str
    reason: StopReason


class Requeue(Struct, frozen=True):
    """The job's run has ended, and the job is back in the queue."""

    job_id: str
    reason: Reason


class Finish(Struct, frozen=True):
    """The job has left the scheduler."""

    job_id: str
    reason: Reason
    outcome: Outcome


Decision = (
    Start
    | Protect
    | Promote
    | FlagDeadline
    | Wait
    | Gated
    | Enqueue
    | MarkIdle
    | GiveNotice
    | CancelEviction
    | Stop
    | Requeue
    | Finish
)

ACTIONS: dict[type, str] = {
    Start: "start",
    Protect: "protect",
    Promote: "promote",
    FlagDeadline: "deadline",
    Wait: "wait",
    Gated: "wait",
    Enqueue: "queue",
    MarkIdle: "flag",
    GiveNotice: "notice",
    CancelEviction: "reprieve",
    Stop: "stop",
    Requeue: "requeue",
    Finish: "close",
}
"""The name under which each decision is stored and shown. These are public."""
