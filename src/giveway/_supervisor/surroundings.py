"""This module reads and sets what a process passes on to its children: priorities and limits.

A server that `giveway run` starts would pass that caller's on to every job. So it sheds them, and
each job is given its own submitter's.
"""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Callable
from functools import partial

# Importing typing would delay the start of every job by some milliseconds.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Surroundings = dict[str, "Any"]
"""The value of each setting, by its name. It is stored with a job, as JSON."""

OPEN_FILES = 65536
"""A server and its jobs may open this many files, if their hard limit allows."""

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE"]
_LIMITS_TO_SHED = ("RLIMIT_AS", "RLIMIT_CPU", "RLIMIT_DATA", "RLIMIT_FSIZE", "RLIMIT_NPROC")

# The C library has no ioprio_set. The number of ioprio_get is the next.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "ppc64le": 273}.get(os.uname().machine)
_IOPRIO_WHO_PROCESS = 1


def surroundings_of(pid: int) -> Surroundings:
    """Return the settings of one of this user's processes, without any that cannot be read."""
    readers: dict[str, Callable[[], object]] = {
        **{name: partial(_get_limit, pid, name) for name in _LIMITS},
        "CPU affinity": lambda: sorted(os.sched_getaffinity(pid)),
        "scheduling policy": lambda: [
            os.sched_getscheduler(pid),
            os.sched_getparam(pid).sched_priority,
        ],
        "nice": lambda: os.getpriority(os.PRIO_PROCESS, pid),
        "ionice": lambda: _call_ioprio(1, pid),
        "oom_score_adj": lambda: _get_oom_score(pid),
    }
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(OSError):
            found[name] = read()
    return found


def enter(wanted: Surroundings) -> list[str]:
    """Give this process the settings. Return the names of those that it is not allowed."""
    own = surroundings_of(os.getpid())
    refused = []
    for name, value in wanted.items():
        if value != own.get(name):
            try:
                _set(name, value)
            except (OSError, ValueError):
                refused.append(name)
    return refused


def shed() -> None:
    """Undo whatever the starter of this process did to hold it back, as far as that is allowed."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    own = surroundings_of(os.getpid())
    enter(
        {
            **{name: [own[name][1]] * 2 for name in _LIMITS_TO_SHED},
            "CPU affinity": list(range(os.sysconf("SC_NPROCESSORS_CONF"))),
            "nice": 0,
            "scheduling policy": [os.SCHED_OTHER, 0],
            "ionice": 0,
            "oom_score_adj": min(0, own.get("oom_score_adj", 0)),
        }
    )


def held_back_in(one: Surroundings, other: Surroundings) -> list[str]:
    """Return the settings in which `one` is behind `other`, of those that may be irreversible."""
    shared = [name for name in one if name in other]
    return [name for name in shared if _freedom(name, one[name]) < _freedom(name, other[name])]


def _freedom(name: str, value: "Any") -> float:
    if name in _LIMITS:
        _, hard = value
        return float("inf") if hard == resource.RLIM_INFINITY else float(hard)
    if name in ("nice", "oom_score_adj"):
        return -float(max(0, value))
    if name == "scheduling policy":
        policy, _ = value
        return -1 if policy == os.SCHED_IDLE else 0
    return 0


def _set(name: str, value: "Any") -> None:
    if name in _LIMITS:
        _set_limit(getattr(resource, name), *value)
    elif name == "CPU affinity":
        os.sched_setaffinity(0, value)
    elif name == "scheduling policy":
        policy, priority = value
        os.sched_setscheduler(0, policy, os.sched_param(priority))
    elif name == "nice":
        os.setpriority(os.PRIO_PROCESS, 0, value)
    elif name == "ionice":
        _call_ioprio(0, 0, value)
    elif name == "oom_score_adj":
        with open("/proc/self/oom_score_adj", "wb") as file:
            file.write(b"%d" % value)


def _get_limit(pid: int, name: str) -> list[int]:
    return list(resource.prlimit(pid, getattr(resource, name)))


def _set_limit(limit: int, soft: int, hard: int) -> None:
    if limit == resource.RLIMIT_NOFILE:
        soft = max(soft, min(hard, OPEN_FILES))  # A shell's usual 1024 is too few for data loaders.
    resource.setrlimit(limit, (soft, hard))


def _get_oom_score(pid: int) -> int:
    with open(f"/proc/{pid}/oom_score_adj", "rb") as file:
        return int(file.read())


def _call_ioprio(offset: int, *arguments: int) -> int:
    """Call ioprio_set if `offset` is 0, and ioprio_get if it is 1."""
    if _IOPRIO_SET is None:
        raise OSError("I/O priorities are not known on this kind of processor")
    numbers = map(ctypes.c_long, (_IOPRIO_SET + offset, _IOPRIO_WHO_PROCESS, *arguments))
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*numbers)
    if result < 0:
        raise OSError(ctypes.get_errno(), "cannot read or set the I/O priority")
    return result
