"""This module parses the values of sbatch's options. Each parser raises ValueError."""

import math
import re
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from giveway._backends.job_options import parse_array, parse_signal
from giveway._protocol.quoting import quoted
from giveway._protocol.units import LONGEST_DURATION
from giveway._slurm.gres import parse_gres

_NUMBER = "([0-9]{1,12})"
_MIB = {"": 1, "k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_DEFAULT_SIGNAL_LEAD = 60


def count(text: str) -> int:
    if not re.fullmatch(_NUMBER, text) or not int(text):
        raise ValueError("it is not a whole number above 0")
    return int(text)


def memory(text: str) -> int:
    """Return MiB, which is also the unit of a bare number."""
    match = re.fullmatch(rf"{_NUMBER}(?:([kmgt])(?:i?b)?)?", text.lower())
    if not match:
        raise ValueError("it is not a whole amount of memory, such as 500M or 16G")
    return math.ceil(int(match[1]) * _MIB[match[2] or ""])


def time_limit(text: str) -> int | None:
    """Return seconds, rounded up to a minute as Slurm does, or None for no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    match = re.fullmatch(rf"(?:{_NUMBER}-)?{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?", text)
    if not match:
        raise ValueError(
            "it is not a time. Write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, "
            "as in 90, 1:30:00 or 2-12"
        )
    days, *fields = match.groups()
    units = (3600, 60, 1) if days or all(fields) else (60, 1, 0)
    seconds = int(days or 0) * 86400
    seconds += sum(int(field or 0) * unit for field, unit in zip(fields, units, strict=True))
    if seconds > LONGEST_DURATION:
        raise ValueError("it is more than 100 years")
    return math.ceil(seconds / 60) * 60 or None


def begin(text: str, now: datetime) -> float:
    """Return a Unix time. `now` is in local time, as the text is."""
    text = text.lower().strip()
    if match := re.fullmatch(rf"now(?: *\+{_NUMBER} *(?:({'|'.join(_SECONDS)})s?)?)?", text):
        delay = int(match[1] or 0) * _SECONDS[match[2] or "second"]
        if delay > LONGEST_DURATION:
            raise ValueError("it is more than 100 years away")
        return now.timestamp() + delay
    clock_pattern = rf"{'|'.join(_NAMED_HOURS)}|[0-9]{{1,2}}(?::[0-9]{{2}}){{1,2}} ?(?:[ap]m)?"
    clock_text = re.search(clock_pattern, text)
    day_text = re.sub(rf"[-t ]?(?:{clock_pattern})", "", text, count=1).strip(" -")
    try:
        clock = _time_of_day(clock_text[0]) if clock_text else time()
        if clock_text and not day_text:
            moment = datetime.combine(now, clock)
            return (moment if moment > now else moment + timedelta(days=1)).timestamp()
        return datetime.combine(_day(day_text, clock, now), clock).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            "it is not a time, such as 16:00, now+1hour, tomorrow or 2030-01-20T12:30"
        ) from None


def _time_of_day(text: str) -> time:
    if text in _NAMED_HOURS:
        return time(_NAMED_HOURS[text])
    hour, minute, second, *_ = *map(int, re.findall("[0-9]+", text)), 0
    if text.endswith("m"):
        if hour > 12:
            raise ValueError
        hour = hour % 12 + (12 if text.endswith("pm") else 0)
    return time(hour, minute, second)


def _day(text: str, clock: time, now: datetime) -> date:
    if text in ("today", "tomorrow"):
        return now.date() + timedelta(days=text == "tomorrow")
    if re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        return date.fromisoformat(text)
    match = re.fullmatch("([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?", text)
    if not match:
        raise ValueError
    month, day = int(match[1]), int(match[2])
    if match[3]:
        return date(2000 + int(match[3]), month, day)
    has_passed = (month, day, clock) <= (now.month, now.day, now.time())
    return date(now.year + has_passed, month, day)


def array(text: str) -> tuple[str, int | None]:
    """Return the tasks' numbers, and how many may run at once. Slurm takes %0 for no cap."""
    return parse_array(re.sub(r"[][]|%0+$", "", text))


class Dependencies(NamedTuple):
    """These are the ids of the jobs that must have succeeded, and of those that must have ended."""

    after: list[str]
    after_any: list[str]


def dependencies(text: str) -> Dependencies:
    if "?" in text:
        raise ValueError("Giveway waits for all of the jobs, and has no ? for any one of them")
    found = Dependencies([], [])
    for term in filter(None, text.split(",")):
        kind, *jobs = (f"afterany:{term}" if term[0].isdecimal() else term).split(":")
        if kind.lower() not in ("afterok", "afterany"):
            raise ValueError(f"Giveway has afterok and afterany, but not {quoted(kind)}")
        for job in jobs or [""]:
            match = re.fullmatch(rf"{_NUMBER}(?:[_.]{_NUMBER}|_\*)?", job)
            if not match:
                raise ValueError(f"{quoted(job)} is not a job's id. Pass the id with --after")
            job_id = ".".join(filter(None, match.groups()))
            (found.after if kind.lower() == "afterok" else found.after_any).append(job_id)
    return found


class EarlySignal(NamedTuple):
    """This is a signal that a job wants some seconds before its time is up."""

    number: int
    lead: int


def early_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:[BR]{1,2}:)?(\w+)(?:@([0-9]{1,5}))?", text.upper())
    number = parse_signal(match[1]) if match else None
    if not (match and number):
        raise ValueError("it is not of the form USR1 or B:USR1@120")
    return EarlySignal(number, int(match[2] or _DEFAULT_SIGNAL_LEAD))


class Gpus(NamedTuple):
    """This is a number of GPUs, with their type if one is named."""

    number: int
    type: str | None


def gpus(text: str) -> Gpus:
    """Parse `[TYPE:]NUMBER`."""
    if "," in text:
        raise ValueError("a job cannot ask for GPUs of several types")
    gpu_type, _, number = text.rpartition(":")
    if not re.fullmatch(_NUMBER, number):
        raise ValueError("it is not a number of GPUs, such as 2 or a100:2")
    return Gpus(int(number), gpu_type or None)


class GenericResources(NamedTuple):
    """These are the GPUs in a --gres, and the names of anything else in it."""

    gpus: Gpus | None
    others: list[str]


def generic_resources(text: str) -> GenericResources:
    """Parse a list of `NAME[:TYPE][:NUMBER]`."""
    wanted = []
    others = []
    for entry in parse_gres(text):
        if entry.name.lower() in ("shard", "mps"):
            raise ValueError("Giveway shares GPUs in its own way. Pass a share, as in --gpus 0.25")
        if not re.fullmatch(r"[\w.-]+", entry.name) or entry.detail or "=" in entry.text:
            raise ValueError("it is not of the form gpu:2 or gpu:a100:2")
        if entry.is_gpu:
            wanted.append(f"{entry.type}:{1 if entry.amount is None else entry.amount}")
        elif entry.name.lower() != "none":
            others.append(entry.name)
    return GenericResources(gpus(",".join(wanted)) if wanted else None, others)


def fewest_nodes(text: str) -> int:
    match = re.fullmatch(rf"{_NUMBER}(?:[-,:][0-9]+)*", text)
    if not match:
        raise ValueError("it is not a number of nodes")
    return int(match[1])


def exported(text: str) -> list[str]:
    """Return the entries of an --export. A value may have commas within quotes."""
    return re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
