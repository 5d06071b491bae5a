"""This module turns keyword options into a JobSpec. They mean what `giveway run`'s options do."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from giveway._backends import job_options
from giveway._backends.job_spec import JobSpec
from giveway._protocol.dates import parse_begin, parse_moment
from giveway._protocol.errors import suggest
from giveway._protocol.units import LONGEST_DURATION, parse_duration, parse_memory, unit_remark
from giveway.jobs._errors import JobError
from giveway.jobs._job import Job
from giveway.jobs._scheduler import Where, remark

FilePath = str | os.PathLike[str]
Command = Sequence[FilePath | float] | FilePath
Duration = str | float | timedelta
Jobs = Job | str | int | Iterable[Job | str | int]

_MOST_AT_ONCE = 10**9
_MOST_RETRIES = 1000


class Options(Where, total=False):
    """These are the options of any job. None means the default."""

    gpus: float | str | None
    gpu_memory: str | None
    gpu_model: str | Sequence[str] | None
    isolated: bool | None
    mig: str | None
    cpus: float | None
    memory: str | None
    tier: str | None
    team: str | None
    name: str | None
    checkpoint: Duration | None
    checkpoint_dir: FilePath | None
    signal: str | int | None
    grace: Duration | None
    time_limit: Duration | None
    deadline: str | datetime | timedelta | None
    escalate: str | None
    requeue: bool | None
    requeue_at_limit: bool | None
    retries: int | None
    serving: bool | None
    after: Jobs
    after_any: Jobs
    begin: str | datetime | timedelta | None
    output: FilePath | None
    on_exit: Command | None
    at_once: int | None
    env: Mapping[str, FilePath | float] | None
    image: str | None
    nodes: int | None
    volume: str | Sequence[str] | None
    pod_template: FilePath | None
    job_namespace: str | None


class CommandOptions(Options, total=False):
    """A command can also be a sweep."""

    array: str | Iterable[int] | None
    each: Mapping[str, Iterable[FilePath | float]] | None


def spec_of(command: Sequence[str], options: Mapping[str, object]) -> JobSpec:
    """Check what can be checked without the scheduler, and raise JobError for a bad option."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name in Where.__annotations__:
            continue
        if name not in _READERS:
            known = [*_READERS, *Where.__annotations__]
            advice = "Use at_once." if name == "max_workers" else suggest(name, known)
            raise JobError(f"there is no option '{name}'. {advice}")
        if value is None and name not in ("after", "after_any"):
            continue
        try:
            read = _READERS[name](value)
        except (ValueError, OverflowError) as error:
            raise JobError(f"{name}: {str(error).rstrip('.')}.") from None
        for field, content in (read if isinstance(read, dict) else {name: read}).items():
            if fields.setdefault(field, content) != content:
                raise JobError("array has a cap after its %, and at_once is another. Drop one.")
    if "signal" in fields and fields.get("checkpoint") != "on-notice":
        raise JobError('signal is for jobs that save on notice. Add checkpoint="on-notice".')
    return JobSpec(command, **fields)


def words_of(command: object) -> list[str]:
    """Return a command as text. Raise ValueError if it is none."""
    if isinstance(command, str | os.PathLike):
        program = _word(command)
        if len(program.split()) > 1 and not os.path.exists(program):
            raise ValueError('no shell splits it, so write it as a list: ["python", "train.py"]')
        return [program]
    if not isinstance(command, Sequence):
        raise _wrong_type(command, "a list of words")
    words = [_word(each) for each in _listed(command)]
    if not words:
        raise ValueError("it is empty")
    return words


def _wrong_type(value: object, wanted: str) -> ValueError:
    given = "None" if value is None else f"of type {type(value).__name__}"
    return ValueError(f"it must be {wanted}, not {given}")


def _listed(values: object) -> list[object]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise _wrong_type(values, "a list")
    return list(values)


def _word(value: object) -> str:
    """Return text, a path or a number as it would be typed."""
    if not isinstance(value, str | os.PathLike | numbers.Real):
        raise _wrong_type(value, "text, a path or a number")
    word = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in word:
        raise ValueError("it has a NUL character, which no command can take")
    return word


def _text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise _wrong_type(value, "text")
    if not (text := _word(value)):
        raise ValueError("it is empty")
    return text


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type(value, "True or False")
    return value


def _whole_number(value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong_type(value, "a whole number")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{value} is not from {minimum} to {maximum:,}")
    return int(value)


def _seconds(value: object) -> float:
    if isinstance(value, str):
        if doubt := unit_remark(value):
            remark(f"warning: {doubt}")
        return parse_duration(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real | timedelta):
        raise _wrong_type(value, 'text such as "2h", a number of seconds or a timedelta')
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not 0 <= seconds <= LONGEST_DURATION:
        raise ValueError(f"{seconds:g} is not from 0 seconds to 100 years")
    return seconds


def _positive(amount: float) -> float:
    if not amount:
        raise ValueError("it must be more than 0")
    return amount


def _checkpoint(value: object) -> str:
    if isinstance(value, str) and not unit_remark(value):
        return value
    return f"{_positive(_seconds(value)):f}s"


def _models(value: object) -> list[str]:
    names = [value] if isinstance(value, str) else _listed(value)
    return [model for name in names for model in job_options.parse_models(_text(name))]


def _job_ids(value: object) -> list[str]:
    ids = []
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    for job in _listed(value) if is_many else [value]:
        # None is refused, since it may be the `job` of a future that has none yet.
        if isinstance(job, bool) or not isinstance(job, Job | str | int):
            raise _wrong_type(job, "a Job, a job's id, or a list of those")
        ids += [job.id] if isinstance(job, Job) else job_options.parse_dependency(str(job))
    return ids


def _begin(value: object) -> float:
    if isinstance(value, str):
        return parse_begin(value)
    if isinstance(value, timedelta):
        return datetime.now().timestamp() + _seconds(value)
    if isinstance(value, datetime):
        return value.timestamp()
    raise _wrong_type(value, 'text such as "22:00", a datetime or a timedelta')


def _deadline(value: object) -> float:
    if isinstance(value, str):
        moment = parse_moment(value, needs_time=True, refuse_past=True)
        if moment.remark:
            remark(moment.remark)
        return moment.at
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise ValueError("this datetime has no time zone. For the local one, add .astimezone()")
    return _begin(value)


def _array(value: object) -> dict[str, object]:
    if isinstance(value, range) and value and value.step > 0:
        text = f"{value.start}-{value[-1]}:{value.step}"
    elif isinstance(value, str):
        text = value
    elif isinstance(value, Iterable):
        text = ",".join(map(_word, _listed(value)))
    else:
        raise _wrong_type(value, 'text such as "1-40", a range or a list of numbers')
    tasks, cap = job_options.parse_array(text)
    return {"array": tasks, "at_once": cap} if cap else {"array": tasks}


def _each(value: object) -> list[tuple[str, list[str]]]:
    if not isinstance(value, Mapping):
        raise _wrong_type(value, 'a dict such as {"lr": [0.1, 0.01]}')
    axes = []
    for name, values in value.items():
        try:
            axes.append((_text(name), [_word(each) for each in _listed(values)]))
        except ValueError as error:
            raise ValueError(f"for {name!r}, {error}") from None
    if not (axes and all(values for _, values in axes)):
        raise ValueError("it needs at least one name, and a value for every name")
    return axes


def _env(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise _wrong_type(value, 'a dict such as {"NCCL_DEBUG": "INFO"}')
    if odd := [name for name in map(_text, value) if "=" in name]:
        raise ValueError(f"{odd[0]!r} cannot be the name of a variable")
    texts = (f"{name}={_word(each)}" for name, each in value.items())
    return {"env": dict(map(job_options.parse_variable, texts))}


def _volumes(value: object) -> dict[str, object]:
    texts = [value] if isinstance(value, str) else _listed(value)
    return {"volumes": tuple(job_options.parse_volume(_text(text)) for text in texts)}


_READERS: dict[str, Callable[[object], object]] = {
    "gpus": lambda value: job_options.parse_gpus(_word(value)),
    "gpu_memory": lambda value: _positive(parse_memory(_word(value))),
    "gpu_model": lambda value: {"gpu_models": _models(value)},
    "isolated": _flag,
    "mig": _text,
    "cpus": lambda value: {"cpu": job_options.parse_cpus(_word(value))},
    "memory": lambda value: parse_memory(_word(value)),
    "tier": _text,
    "team": _text,
    "name": _text,
    "checkpoint": _checkpoint,
    "checkpoint_dir": _text,
    "signal": lambda value: job_options.parse_signal(_word(value)),
    "grace": _seconds,
    "time_limit": lambda value: _positive(_seconds(value)),
    "deadline": _deadline,
    "escalate": _text,
    "requeue": _flag,
    "requeue_at_limit": _flag,
    "retries": lambda value: _whole_number(value, 0, _MOST_RETRIES),
    "serving": _flag,
    "after": _job_ids,
    "after_any": _job_ids,
    "begin": _begin,
    "output": _text,
    "on_exit": words_of,
    "at_once": lambda value: _whole_number(value, 1, _MOST_AT_ONCE),
    "array": _array,
    "each": _each,
    "env": _env,
    "image": _text,
    "nodes": lambda value: _whole_number(value, 1, job_options.MOST_NODES),
    "volume": _volumes,
    "pod_template": lambda value: os.path.abspath(os.path.expanduser(_text(value))),
    "job_namespace": lambda value: job_options.parse_namespace(_text(value)),
}
"""Each reader returns the JobSpec's field of the same name, or else a dict of its fields."""
