"""Every process that descends from the supervisor, wherever it has moved."""

import contextlib
import ctypes
import os
import signal

_PR_SET_CHILD_SUBREAPER = 36
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ash", "ksh"})


def adopt_orphans() -> None:
    """Without this, workers that start a session of their own would be lost to init."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(name))
    return children


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)


def _family() -> list[int]:
    children = _children_by_parent()
    family = list(children.get(os.getpid(), ()))
    for pid in family:
        family += children.pop(pid, ())
    return family


def signal_all(number: int) -> None:
    for pid in _family():
        _send(pid, number)


def can_any_survive(number: int) -> bool:
    return any(_in_mask(pid, number, b"SigCgt:", b"SigIgn:", b"SigBlk:") for pid in _family())


def signal_leaders(number: int, told: set[int]) -> None:
    """Signal the processes that should decide how to save, each once, and add them to `told`.

    Those are the supervisor's children and, through any shell, the shell's. Their workers are
    left alone: a data loader or a `tee` that died now would break the save.
    """
    children = _children_by_parent()
    leaders = [pid for pid in children.get(os.getpid(), ()) if pid not in told]
    for pid in leaders:
        if _is_shell(pid):
            leaders += [child for child in children.pop(pid, ()) if child not in told]
    told.update(leaders)
    for pid in [pid for pid in leaders if not _only_reads_a_pipe(pid, number)]:
        _send(pid, number)


def _is_shell(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    except OSError:
        return False


def _only_reads_a_pipe(pid: int, number: int) -> bool:
    """Whether a process is downstream in a pipeline, and has no handler for the signal."""
    try:
        piped = os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    except OSError:
        return False
    return piped and not _in_mask(pid, number, b"SigCgt:")


def _in_mask(pid: int, number: int, *names: bytes) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            masks = [int(line.split()[1], 16) for line in file if line.startswith(names)]
    except OSError:
        return False
    return any(mask >> (number - 1) & 1 for mask in masks)
