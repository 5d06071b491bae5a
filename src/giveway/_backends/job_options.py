"""This module reads a job's options as people write them, for the command line and for Python.

Each function raises ValueError, with a message for the user.
"""

import os
import re
import signal

from giveway._backends.job_spec import Volume
from giveway._protocol.quoting import quoted

MOST_NODES = 10_000

_MAX_CPUS = 10**6
_MOST_JOBS_IN_A_RANGE = 50_000


def parse_gpus(text: str) -> dict[str, int]:
    """Return the fields of a JobSpec for `4`, `2-8`, `0.25` or `2x0.25`."""
    count = r"([0-9]{1,7})"
    if match := re.fullmatch(rf"{count}(?:\.0*)?(?:-{count})?", text):
        minimum, maximum = match.groups()
        if maximum:
            return {"gpus": int(minimum), "max_gpus": int(maximum)}
        return {"gpus": int(minimum)}
    if match := re.fullmatch(rf"(?:{count}x)?0?\.([0-9]+)", text):
        gpus = int(match[1] or 1)
        # The share is rounded down to thousandths, so that three thirds fit one GPU.
        share = int(match[2][:3].ljust(3, "0"))
        if gpus and share:
            return {"gpus": gpus, "gpu_share": share}
    raise ValueError(
        f"'{text}' is not a whole number of GPUs. For a share of a card write 0.25, from 0.001 up; "
        "for a share of each of two, 2x0.25; for a minimum and a maximum, 2-8"
    )


def parse_models(text: str) -> list[str]:
    return [name.strip() for name in text.replace("|", ",").split(",")]


def parse_cpus(text: str) -> int:
    """Return thousandths of a CPU."""
    try:
        if 0 <= float(text) <= _MAX_CPUS:
            return round(float(text) * 1000)
    except ValueError:
        pass
    raise ValueError(f"'{text}' is not a number of CPUs, such as 4 or 0.5")


def parse_signal(text: str) -> int | None:
    name = text.upper().removeprefix("SIG")
    if name == "NONE":
        return None
    for catchable in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
        if name in (catchable.name.removeprefix("SIG"), str(catchable.value)):
            return catchable.value
    raise ValueError(f"'{text}' is not a signal that a job can catch, such as USR1")


def parse_variable(text: str) -> tuple[str, str]:
    """Return the name and the value of `NAME=VALUE`. A name alone has its value in this process."""
    name, has_value, value = text.partition("=")
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{quoted(name)} cannot be the name of a variable. Write NAME=VALUE")
    if name.startswith("GIVEWAY_") or name == "CUDA_VISIBLE_DEVICES":
        raise ValueError(f"{name} is for Giveway to set. Choose another name")
    if not has_value and name not in os.environ:
        raise ValueError(f"{name} is not set here. Write {name}=VALUE")
    return name, value if has_value else os.environ[name]


def parse_volume(text: str) -> Volume:
    """Read `CLAIM`, `CLAIM:/PATH`, or either with `:ro` after it."""
    match = re.fullmatch(r"([a-z0-9](?:[-.a-z0-9]{0,251}[a-z0-9])?)(?::(/[^:]+))?(:ro)?", text)
    if not match:
        raise ValueError(
            f"{quoted(text)} is not a PersistentVolumeClaim's name with a path in the pod. "
            "Write it like work, work:/work or data:/data:ro"
        )
    return Volume(match[1], match[2] or f"/mnt/{match[1]}", bool(match[3]))


def parse_namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise ValueError(f"'{text}' is not the name of a namespace")
    return text


def parse_array(text: str) -> tuple[str, int | None]:
    """Return the tasks' numbers and the cap of `1-40`, `1-40%4` or `0-90:10,95`."""
    from giveway._protocol.task_numbers import TaskNumbers

    numbers, has_cap, cap = text.partition("%")
    if not TaskNumbers.parse(numbers):
        raise ValueError(f"{quoted(text)} names no task. Write it like 1-40, or 1-40%4")
    if has_cap and not re.fullmatch("0*[1-9][0-9]{0,8}", cap.strip()):
        raise ValueError(f"in {quoted(text)}, % must be followed by how many run at once, from 1")
    return numbers, int(cap) if has_cap else None


def parse_each(text: str) -> tuple[str, list[str]]:
    r"""Return the name and the values of `lr=0.1,0.01`. A comma in a value is written `\,`."""
    name, has_values, listed = text.partition("=")
    if not has_values:
        raise ValueError(f"{quoted(text)} has no values. Write it like lr=0.1,0.01")
    values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
    if "" in values:
        raise ValueError(f"{quoted(text)} has an empty value. Write it like lr=0.1,0.01")
    return name, values


def parse_job_ids(text: str) -> list[str]:
    """Return the ids in `7`, `7,8` or `7-12`. Tasks, as in `7.3-10` or `7.1,4`, stay one id."""
    parts = [part.strip() for part in text.split(",")]
    if "." in parts[0] and not any("." in part for part in parts[1:]):
        return [",".join(parts)]
    ids: list[str] = []
    for part in parts:
        if match := re.fullmatch("([0-9]{1,18})-([0-9]{1,18})", part):
            numbers = range(int(match[1]), int(match[2]) + 1)
            if not 0 < len(numbers) <= _MOST_JOBS_IN_A_RANGE - len(ids):
                raise ValueError(f"{quoted(text)} must name 1 to {_MOST_JOBS_IN_A_RANGE:,} jobs")
            ids += map(str, numbers)
        else:
            ids.append(part)
    return ids


def parse_dependency(text: str) -> list[str]:
    """Return the ids in one `--after`. Scripts build these, so `7.1,8` is not guessed at."""
    ids = parse_job_ids(text)
    if "" in ids:
        raise ValueError(f"{quoted(text)} lacks a job's id. Was that job's submission refused?")
    if "," in ids[0]:
        sweep, _, _ = ids[0].partition(".")
        raise ValueError(
            f"in {quoted(text)}, what follows a comma could be a job, or a task of sweep {sweep}. "
            "Give the option once for each"
        )
    return ids
