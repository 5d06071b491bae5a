"""Kubernetes has no state for work that was cancelled or ran out of time, and may be resumed.

So the scheduler suspends its owner, and says in an annotation there how it has ended.
"""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from giveway._kube.translate.controls import cancelled_by
from giveway._kube.translate.keys import PREFIX
from giveway._model.job import Outcome
from giveway._model.reasons import Cancelled, DependencyFailed, TimeLimitReached

ENDED = f"{PREFIX}ended"


class Ending(Struct, frozen=True):
    """This says why and when the scheduler ended a workload. Removing it resumes the workload.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    reason: Cancelled | DependencyFailed | TimeLimitReached
    at: float

    @property
    def outcome(self) -> Outcome:
        return Outcome.TIMED_OUT if isinstance(self.reason, TimeLimitReached) else Outcome.CANCELLED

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
