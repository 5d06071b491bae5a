"""This module finds and signals the supervisor's descendants, whatever session they are in."""

import contextlib
import ctypes
import os
import signal

_PR_SET_CHILD_SUBREAPER = 36
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ash", "ksh"})


def adopt_orphans() -> None:
    """Become a subreaper. Otherwise a worker whose parent dies would be lost to init."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                _, _, fields_after_name = file.read().rpartition(b")")
                parent = int(fields_after_name.split()[1])
                children.setdefault(parent, []).append(int(name))
    return children


def _send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)
        os.kill(pid, signal.SIGCONT)  # A stopped process would not act on the signal.


def _descendants() -> list[int]:
    children = _children_by_parent()
    descendants = list(children.get(os.getpid(), ()))
    for pid in descendants:  # The list grows as it is walked.
        descendants += children.pop(pid, ())
    return descendants


def signal_all(signum: int) -> None:
    for pid in _descendants():
        _send(pid, signum)


def can_any_survive(signum: int) -> bool:
    """Return whether any descendant catches, ignores or blocks a signal."""
    return any(_in_mask(pid, signum, b"SigCgt:", b"SigIgn:", b"SigBlk:") for pid in _descendants())


def signal_leaders(signum: int, signalled: set[int]) -> None:
    """Signal the processes that decide how to save, each once, and add them to `signalled`.

    Those are the supervisor's children and, through any shell, the shell's. Their workers are
    left alone: a data loader or a `tee` that died now would break the save.
    """
    children = _children_by_parent()
    leaders = [pid for pid in children.get(os.getpid(), ()) if pid not in signalled]
    for pid in leaders:
        if _is_shell(pid):
            leaders += [child for child in children.pop(pid, ()) if child not in signalled]
    signalled.update(leaders)
    for pid in [pid for pid in leaders if not _only_reads_a_pipe(pid, signum)]:
        _send(pid, signum)


def _is_shell(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    except OSError:
        return False


def _only_reads_a_pipe(pid: int, signum: int) -> bool:
    """Return whether a process is downstream in a pipeline, and has no handler for the signal."""
    try:
        piped = os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    except OSError:
        return False
    return piped and not _in_mask(pid, signum, b"SigCgt:")


def _in_mask(pid: int, signum: int, *names: bytes) -> bool:
    """Return whether a signal is in any of the named masks of /proc/PID/status."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            masks = [int(line.split()[1], 16) for line in file if line.startswith(names)]
    except OSError:
        return False
    return any(mask >> (signum - 1) & 1 for mask in masks)
