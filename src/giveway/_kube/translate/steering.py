"""This module reads and writes the keys by which a user steers work: delays, stops or changes it.

They belong on a workload's owner, such as its Job, since its pods are made anew after each stop.
"""

import contextlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from giveway._kube.translate.keys import MAX_VALUE_LENGTH, PREFIX, Keys, parse_date, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._protocol.quoting import quoted
from giveway._protocol.task_numbers import TaskNumbers

SWEEP = f"{PREFIX}sweep"
TASK = f"{PREFIX}task"
TASKS = f"{PREFIX}tasks"
AT_ONCE = f"{PREFIX}at-once"
AFTER = f"{PREFIX}after"
AFTER_ANY = f"{PREFIX}after-any"
BEGIN = f"{PREFIX}begin"
HOLD = f"{PREFIX}hold"
CANCEL = f"{PREFIX}cancel"
REQUEUE = f"{PREFIX}requeue"
AT_LIMIT = f"{PREFIX}at-limit"
AT_PREEMPTION = f"{PREFIX}at-preemption"
AT_RECLAIM = f"{PREFIX}at-reclaim"
NEW_TIER = f"{PREFIX}new-tier"
NEW_TIME_LIMIT = f"{PREFIX}new-time-limit"
NEW_DEADLINE = f"{PREFIX}new-deadline"
NEW_ESCALATE = f"{PREFIX}new-escalate"

NONE = "none"
"""As a new deadline or a new tier to escalate to, this takes the old one away."""
NOT_ASKED = "false"
"""As an owner's hold or cancel, this lifts one that its pods have."""
END = "end"
"""As the value of an `at-` key, this has such a stop end the workload, until it is resumed."""
REQUEUE_AT_LIMIT = "requeue"
MOST_AWAITED = 1000

_KEYS = frozenset(
    {SWEEP, TASK, TASKS, AT_ONCE, AFTER, AFTER_ANY, BEGIN, HOLD, CANCEL, REQUEUE}
    | {AT_LIMIT, AT_PREEMPTION, AT_RECLAIM}
)
_CHANGES = (NEW_TIER, NEW_TIME_LIMIT, NEW_DEADLINE, NEW_ESCALATE)
_LONGEST_LIST = 64_000
_SOMEONE = "its owner"
_NAME = re.compile(r"[a-z0-9A-Z]([-\w.]{0,61}[a-z0-9A-Z])?", re.ASCII)
_NUMBERS = re.compile(r"[0-9]{1,7}(?:[-:,][0-9]{1,7})*")


class Awaited(NamedTuple):
    """This names what a workload runs after, in its namespace: a Job, a sweep, or some tasks."""

    name: str
    tasks: str = ""
    """The tasks' numbers, as in `3-10`."""

    def __str__(self) -> str:
        return f"{self.name}.{self.tasks}" if self.tasks else self.name


class SweepTask(NamedTuple):
    """This says which task of which sweep a Job is."""

    sweep: str
    number: int
    at_once: int | None = None


class Steering(Struct, frozen=True, kw_only=True):
    """This is what a workload waits for, and what its users have asked to be done with it."""

    after: tuple[Awaited, ...] = ()
    after_any: tuple[Awaited, ...] = ()
    begin: float | None = None
    task: SweepTask | None = None
    held_by: str | None = None
    cancelled_by: str | None = None
    requeue_request: str | None = None
    """Each new value asks once for the pods that are running to be queued again."""
    at_limit: str | None = None
    ends_at_preemption: bool = False
    ends_at_reclaim: bool = False

    @property
    def awaited(self) -> tuple[Awaited, ...]:
        return self.after + self.after_any


NO_STEERING = Steering()


def steering_of(keys: Keys) -> Steering:
    """Read all of these keys. A bad value raises NotSchedulable."""
    if _KEYS.isdisjoint(keys):
        return NO_STEERING
    tasks_of(keys)
    return Steering(
        after=_read_awaited(keys, "after"),
        after_any=_read_awaited(keys, "after-any"),
        begin=read_key(keys, "begin", parse_date, None),
        task=task_of(keys),
        held_by=held_by(keys),
        cancelled_by=cancelled_by(keys),
        requeue_request=read_key(keys, "requeue", str, None),
        at_limit=_read_end_or(keys, "at-limit", REQUEUE_AT_LIMIT),
        ends_at_preemption=_read_end_or(keys, "at-preemption", "requeue") == END,
        ends_at_reclaim=_read_end_or(keys, "at-reclaim", "wait") == END,
    )


def cancelled_by(keys: Keys) -> str | None:
    """No value is refused, since a user has to be able to stop any work."""
    return _user_in(keys, CANCEL)


def held_by(keys: Keys) -> str | None:
    """No value is refused, since whatever it is, the work is not to start."""
    return _user_in(keys, HOLD)


def awaited_in(keys: Keys) -> tuple[Awaited, ...]:
    """Return what these keys wait for, as far as that can be read."""
    awaited: tuple[Awaited, ...] = ()
    for name in ("after", "after-any"):
        with contextlib.suppress(NotSchedulable):
            awaited += _read_awaited(keys, name)
    return awaited


def place_in_sweep(keys: Keys) -> SweepTask | None:
    """Return the task that these keys make of a Job, whatever is wrong with its other keys."""
    with contextlib.suppress(NotSchedulable):
        return task_of({key: keys[key] for key in (SWEEP, TASK) if key in keys})
    return None


def changes_in(keys: Keys) -> dict[str, str]:
    """Return the keys that change a tier, a time limit, a deadline or an escalation."""
    return {key: keys[key] for key in _CHANGES if key in keys}


def with_changes(keys: Keys, changes: Keys) -> Keys:
    """Put each change in place of the key that it changes."""
    if not changes:
        return keys
    changed = dict(keys)
    for key, text in changes.items():
        changed[key.replace("new-", "")] = text
    if changes.get(NEW_DEADLINE) == NONE:
        del changed[f"{PREFIX}deadline"]
    if NONE in (changes.get(NEW_DEADLINE), changes.get(NEW_ESCALATE)):
        changed.pop(f"{PREFIX}escalate", None)
    return changed


def blamed_on_changes(error: NotSchedulable, changes: Keys) -> NotSchedulable:
    """Have an error name the key that the user wrote, if that was a change."""
    key, colon, rest = str(error).partition(":")
    new_key = key.replace(PREFIX, f"{PREFIX}new-")
    return NotSchedulable(error.reason, new_key + colon + rest) if new_key in changes else error


def task_of(keys: Keys) -> SweepTask | None:
    def in_a_sweep(text: str) -> str:
        if SWEEP not in keys or TASK not in keys:
            raise ValueError(f"a task of a sweep needs both {SWEEP} and {TASK}.")
        return text

    sweep = read_key(keys, "sweep", lambda text: _parse_name(in_a_sweep(text)), None)
    number = read_key(keys, "task", lambda text: _parse_task(in_a_sweep(text)), 0)
    at_once = read_key(keys, "at-once", lambda text: _parse_at_once(in_a_sweep(text)), None)
    return SweepTask(sweep, number, at_once) if sweep else None


def tasks_of(keys: Keys) -> TaskNumbers | None:
    """Return the numbers of all the tasks of a task's sweep, if it states them."""
    return read_key(keys, "tasks", TaskNumbers.parse, None, _LONGEST_LIST)


# Each task of a sweep has the same list, which may be long and is read at every change.
@lru_cache(maxsize=64)
def parse_awaited(text: str) -> tuple[Awaited, ...]:
    """Parse ids with spaces or commas between them, as in `prepare, train.1,4-9`."""
    ids: list[list[str]] = []
    for word in text.split():
        in_numbers = False
        for part in filter(None, word.split(",")):
            if in_numbers and _NUMBERS.fullmatch(part):
                ids[-1].append(part)
            else:
                ids.append([part])
                in_numbers = "." in part and bool(_NUMBERS.fullmatch(part.rpartition(".")[2]))
    if len(ids) > MOST_AWAITED:
        raise ValueError(f"it may name {MOST_AWAITED:,} jobs at most. A sweep counts as one.")
    return tuple(dict.fromkeys(_parse_id(",".join(parts)) for parts in ids))


def awaited_text(ids: Iterable[str]) -> str:
    return " ".join(ids)


def date_text(moment: float) -> str:
    """Write a date as Kubernetes does, and as keys such as `begin` take it."""
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def duration_text(seconds: float) -> str:
    """Write a duration for keys such as `time-limit`."""
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def requeue_text(user: str, now: float) -> str:
    """Write a request to requeue. Its time only makes it differ from the last."""
    return f"{user[:70]} {datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def requeued_by(request: str) -> str:
    return request.rpartition(" ")[0] or _SOMEONE


def _read_awaited(keys: Keys, name: str) -> tuple[Awaited, ...]:
    """A list in YAML may be written over several lines."""
    key = PREFIX + name
    in_one_line = {key: " ".join(keys.get(key, "").split())}
    return read_key(in_one_line, name, parse_awaited, (), _LONGEST_LIST)


def _parse_id(text: str) -> Awaited:
    if "/" in text:
        raise ValueError(f"{quoted(text)} has a namespace. A job can wait only within its own.")
    name, _, numbers = text.rpartition(".")
    if name and _NUMBERS.fullmatch(numbers):
        TaskNumbers.parse(numbers)
        return Awaited(_parse_name(name), numbers)
    return Awaited(_parse_name(text))


def _parse_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not the name of a Job or a sweep.")
    return text


def _parse_task(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{quoted(text)} is not a task's number.")
    return TaskNumbers.parse(text).first


def _parse_at_once(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise ValueError(f"{quoted(text)} is not a whole number above 0.")
    return int(text)


def _user_in(keys: Keys, key: str) -> str | None:
    """Read who has asked for something. `true` names nobody, and `false` asks for nothing."""
    text = "".join(filter(str.isprintable, keys.get(key, "")[:MAX_VALUE_LENGTH]))
    if text.lower() in ("", NOT_ASKED):
        return None
    return _SOMEONE if text.lower() == "true" else text


def _read_end_or(keys: Keys, name: str, other: str) -> str | None:
    def parse(text: str) -> str:
        if text not in (END, other):
            raise ValueError(f"{quoted(text)} is neither {END} nor {other}.")
        return text

    return read_key(keys, name, parse, None)
