"""This module finds and signals the supervisor's descendants, whatever session they are in."""

import contextlib
import ctypes
import os
import signal

_PR_SET_CHILD_SUBREAPER = 36
_PF_FORKNOEXEC = 0x40

# These are positions in /proc/PID/stat, counted from the field after the name.
_STATE = 0
_PARENT = 1
_FLAGS = 6
_START_TIME = 19
_RESIDENT_PAGES = 21
_WAIT_STATUS = 49

helpers: set[int] = set()
"""The ids of the supervisor's children that are no part of the job, until they are collected."""


class Process:
    """A Process is what /proc said of one process. Making one raises OSError if it has gone."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb") as file:
            start, _, rest = file.read().rpartition(b")")
        fields = rest.split()
        if len(fields) <= _WAIT_STATUS:
            raise ProcessLookupError(pid)
        self.pid = pid
        self.parent = int(fields[_PARENT])
        self.title = os.fsdecode(start.partition(b"(")[2])
        """The short name that `ps` shows, which a process may set for itself."""
        self.is_fork = bool(int(fields[_FLAGS]) & _PF_FORKNOEXEC)
        """Whether it is a copy of its parent, which has not run another program."""
        self.started = int(fields[_START_TIME])
        """This tells it from a later process with the same id."""
        self.memory = int(fields[_RESIDENT_PAGES]) * os.sysconf("SC_PAGE_SIZE")
        self.wait_status = int(fields[_WAIT_STATUS]) if fields[_STATE] in b"ZX" else None
        """How it ended, if it has, and its parent has yet to collect it."""
        self.children: list[Process] = []

    def again(self) -> "Process | None":
        """Return the process as it is now, without its children, or None if it has gone."""
        try:
            now = Process(self.pid)
        except OSError:
            return None
        return now if now.started == self.started else None

    def descendants(self) -> "list[Process]":
        found = list(self.children)
        for process in found:  # The list grows as it is walked.
            found += process.children
        return found

    def send(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(self.pid, signum)
            if signum != signal.SIGSTOP:
                os.kill(self.pid, signal.SIGCONT)  # A stopped process would not act on the signal.

    def executable(self) -> str:
        return os.path.basename(self._link("exe")).removesuffix(" (deleted)")

    def program(self) -> str:
        """Return the name of its command or, for Python and Perl, of their script or module."""
        words = os.fsdecode(self._read("cmdline")).split("\0")
        if os.path.basename(words[0]).startswith(("python", "perl")):
            words = [word for word in words[1:] if not word.startswith("-")] or words
        return os.path.basename(words[0])

    def proportional_memory(self) -> int:
        """Return its resident bytes, with each shared page divided among those that share it."""
        for line in self._read("smaps_rollup").splitlines():
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) << 10
        return 0

    def reads_a_pipe(self) -> bool:
        return self._link("fd/0").startswith("pipe:")

    def catches(self, signum: int) -> bool:
        return self._has_in_mask(b"SigCgt:", signum)

    def blocks(self, signum: int) -> bool:
        return self._has_in_mask(b"SigBlk:", signum)

    def ignores(self, signum: int) -> bool:
        return self._has_in_mask(b"SigIgn:", signum)

    def _has_in_mask(self, name: bytes, signum: int) -> bool:
        for line in self._read("status").splitlines():
            if line.startswith(name):
                return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
        return False

    def _read(self, name: str) -> bytes:
        try:
            with open(f"/proc/{self.pid}/{name}", "rb") as file:
                return file.read()
        except OSError:
            return b""

    def _link(self, name: str) -> str:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return ""


def adopt_orphans() -> None:
    """Become a subreaper. Otherwise a worker whose parent dies would be lost to init."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def read_tree() -> Process:
    """Return this process, with the job's processes filled in as its descendants."""
    processes = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and int(name) not in helpers:
            with contextlib.suppress(OSError):
                processes[int(name)] = Process(int(name))
    root = processes.pop(os.getpid())
    for process in processes.values():
        parent = root if process.parent == root.pid else processes.get(process.parent)
        if parent:
            parent.children.append(process)
    return root
