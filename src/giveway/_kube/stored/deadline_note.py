"""The scheduler notes in an annotation what it has done about a pod's deadline.

A pod that waits has no record, so this is how the next leader learns of its promotion. The note is
not signed, because it can give a pod only the tier that its own `escalate` names. That is checked
against the policy like any other tier, and a bound pod goes by its record alone.
"""

import msgspec
from msgspec import Struct

from giveway._kube.translate.keys import PREFIX
from giveway._model.calendar import DeadlineState

DEADLINE_NOTE = f"{PREFIX}deadline-note"
# A pod's owner can write anything there, and a note is copied into the scheduler's ConfigMaps.
_MAX_LENGTH = 400


class DeadlineNote(Struct, frozen=True, omit_defaults=True):
    """This says what has been done about one deadline. It does not hold for any other.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    deadline: float
    promoted_from: str | None = None
    promoted_to: str | None = None
    flagged: DeadlineState = DeadlineState.ON_TRACK
    """The worst that the pod's owner has been told."""


def encode_note(note: DeadlineNote) -> str:
    return msgspec.json.encode(note).decode()


def decode_note(text: str) -> DeadlineNote | None:
    """Return None for a note that is damaged. At worst, the pod's owner is told again."""
    if len(text) > _MAX_LENGTH:
        return None
    try:
        return msgspec.json.decode(text, type=DeadlineNote)
    except (msgspec.MsgspecError, RecursionError):
        return None
