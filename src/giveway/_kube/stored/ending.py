"""Kubernetes has no state for work that has been stopped for good, unless it is resumed.

So the scheduler suspends its owner, and says in an annotation there how it has ended.
"""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.steering import cancelled_by
from giveway._model.job import Outcome
from giveway._model.reasons import (
    Cancelled,
    Cleared,
    DependencyFailed,
    Preempted,
    Reclaimed,
    TimeLimitReached,
)

ENDED = f"{PREFIX}ended"

_OUTCOMES = {
    Cancelled: Outcome.CANCELLED,
    DependencyFailed: Outcome.CANCELLED,
    TimeLimitReached: Outcome.TIMED_OUT,
    Preempted: Outcome.PREEMPTED,
    Cleared: Outcome.PREEMPTED,
    Reclaimed: Outcome.RECLAIMED,
}


class Ending(Struct, frozen=True):
    """This says why and when the scheduler ended a workload. Removing it resumes the workload.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    reason: Cancelled | DependencyFailed | TimeLimitReached | Preempted | Cleared | Reclaimed
    at: float
    attempts: int = 0
    """How many times it had started, as far as its stopped pods had passed that on."""

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES[type(self.reason)]

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def is_to_stay_suspended(annotations: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Say whether an owner has ended, or will have as soon as its pods have stopped."""
    return bool(ending_of(annotations) or cancelled_by({**annotations, **labels}))


def ending_of(annotations: Mapping[str, str]) -> Ending | None:
    """Return how an owner has ended. One whose annotation cannot be read has not."""
    if ENDED not in annotations:
        return None
    try:
        return msgspec.json.decode(annotations[ENDED], type=Ending)
    except (msgspec.MsgspecError, RecursionError):
        return None
