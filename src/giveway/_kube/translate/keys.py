"""The labels and annotations by which users speak to Giveway."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted

T = TypeVar("T")

SCHEDULER_NAME = "giveway"
PREFIX = "giveway.dev/"
LONGEST_VALUE = 100
_USERS_KEYS = (
    *("tier", "team", "user", "checkpoint", "grace", "time-limit", "interactive", "serving"),
    *("gang", "gang-size", "shared-gpus", "isolated", "gpu-memory", "gpu-model", "mig"),
    *("topology-required", "topology-preferred", "snooze-until"),
)
_OUR_KEYS = ("record", "notice", "attempt", "report-to")


def read_key(keys: Mapping[str, str], name: str, parse: Callable[[str], T], default: T) -> T:
    text = keys.get(PREFIX + name)
    if text is None:
        return default
    try:
        if len(text) > LONGEST_VALUE or not text.isprintable():
            raise ValueError(f"{quoted(text)} is too long, or not printable.")
        return parse(text)
    except (ValueError, UserError) as error:
        raise NotSchedulable(PendingReason.INVALID, f"{PREFIX}{name}: {error}") from None


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{quoted(text)} is neither true nor false.")
    return text.lower() == "true"


def parse_time(text: str) -> float:
    try:
        parsed = datetime.fromisoformat(text)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{quoted(text)} is not a time. Write it like 2030-01-31T09:00:00Z."
        ) from None


def misspelt(keys: Mapping[str, str]) -> list[str]:
    names = (key.removeprefix(PREFIX) for key in keys if key.startswith(PREFIX))
    return [
        f"{PREFIX}{name} means nothing to Giveway. {suggest(name, _USERS_KEYS)}"
        for name in names
        if name not in _USERS_KEYS and name not in _OUR_KEYS
    ][:3]
