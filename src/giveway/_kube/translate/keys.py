"""This module reads the `giveway.dev/` keys, which users set as labels or as annotations."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._protocol.dates import parse_moment
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted

T = TypeVar("T")

Keys = Mapping[str, str]
"""The labels and annotations of a pod together, usually with those of its owners."""

SCHEDULER_NAME = "giveway"
PREFIX = "giveway.dev/"
MAX_VALUE_LENGTH = 100
KAI_COUNT = "gpu-fraction-num-devices"
KAI_CONTAINER = "gpu-fraction-container-name"
"""These two of KAI's keys are read only without the prefix."""

_PODS_KEYS = (
    "tier",
    "team",
    "user",
    "name",
    "values",
    "named-checkpoint-dir",
    "checkpoint",
    "grace",
    "time-limit",
    "deadline",
    "escalate",
    "interactive",
    "serving",
    "gang",
    "gang-size",
    "shared-gpus",
    "isolated",
    "gpu-fraction",
    "gpu-memory",
    "gpu-model",
    "mig",
    "topology-required",
    "topology-preferred",
    "snooze-until",
)
_OWNERS_KEYS = (
    "sweep",
    "task",
    "tasks",
    "at-once",
    "after",
    "after-any",
    "begin",
    "hold",
    "cancel",
    "requeue",
    "at-limit",
    "at-preemption",
    "at-reclaim",
    "new-tier",
    "new-time-limit",
    "new-deadline",
    "new-escalate",
)
"""For these, unlike the others, an owner's value overrides its pod's."""
_USERS_KEYS = _PODS_KEYS + _OWNERS_KEYS
_SCHEDULERS_KEYS = (
    "record",
    "attempts",
    "notice",
    "attempt",
    "report-to",
    "deadline-note",
    "suspended",
    "ended",
    "queued",
)
_MAX_WARNINGS = 3


def read_key(
    keys: Keys,
    name: str,
    parse: Callable[[str], T],
    default: T,
    longest: int = MAX_VALUE_LENGTH,
    prefix: str = PREFIX,
) -> T:
    """Parse the key `giveway.dev/NAME`. A bad value raises NotSchedulable."""
    text = keys.get(prefix + name)
    if text is None:
        return default
    try:
        if len(text) > longest or not text.isprintable():
            raise ValueError(f"{quoted(text)} is too long, or not printable.")
        return parse(text)
    except (ValueError, UserError) as error:
        raise NotSchedulable(PendingReason.INVALID, f"{prefix}{name}: {error}") from None


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{quoted(text)} is neither true nor false.")
    return text.lower() == "true"


def number_in(text: str, most: int) -> int | None:
    """Return the whole number that a value is, unless it is none or is too large."""
    is_number = text.isascii() and text.isdigit() and len(text) <= len(str(most))
    return int(text) if is_number and int(text) <= most else None


def parse_time(text: str) -> float:
    """Parse a time in ISO 8601. One with no zone is in UTC."""
    try:
        time = datetime.fromisoformat(text)
        if not time.tzinfo:
            time = time.replace(tzinfo=UTC)
        return time.timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{quoted(text)} is not a time. Write it like 2030-01-31T09:00:00Z."
        ) from None


def parse_date(text: str) -> float:
    """Parse a whole date, with its time of day and its zone. It may be in the past."""
    return parse_moment(text, is_stored=True, needs_time=True).at


def unknown_key_warnings(keys: Keys) -> list[str]:
    names = (key.removeprefix(PREFIX) for key in keys if key.startswith(PREFIX))
    unknown = [name for name in names if name not in _USERS_KEYS and name not in _SCHEDULERS_KEYS]
    return [
        f"{PREFIX}{name} means nothing to Giveway. {_hint(name)}"
        for name in unknown[:_MAX_WARNINGS]
    ]


def _hint(name: str) -> str:
    if name in (KAI_COUNT, KAI_CONTAINER):
        return f"Write {name}, with no prefix."
    return suggest(name, _USERS_KEYS)


def overridden_key_warnings(of_owners: Keys, own: Keys) -> list[str]:
    """Warn of each key to which a pod and its owner give different values."""
    stated = (key for key in of_owners if key in own and key.startswith(PREFIX))
    differing = [key for key in stated if own[key] != of_owners[key]]
    return [
        f"{key} is {quoted(of_owners[key])} on the pod's owner, but {quoted(own[key])} on the pod, "
        "which wins. Set it in one place."
        for key in differing
        if key.removeprefix(PREFIX) in _PODS_KEYS and key != f"{PREFIX}snooze-until"
    ]
