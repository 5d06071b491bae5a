"""This module copies a job's output to a file that its submitter has named.

A supervisor may be root, and must stay responsive. So each file is opened and written by a child
process, which has only the submitter's rights, and may block for as long as it likes.
"""

import contextlib
import errno
import os
import select
import signal
import time
from collections.abc import Callable

from giveway._supervisor import tree
from giveway._supervisor.launch import Launch, become_submitter

_CHUNK = 1 << 16
_MAX_PENDING = 16 << 20
_OPEN_TIMEOUT = 30.0
_WRITE_TIMEOUT = 10.0
_OPENED = b"\n"


class OutputFile:
    """An OutputFile is the supervisor's end of the process that appends to one file."""

    def __init__(self, path: str, launch: Launch, warn: Callable[[str], None]) -> None:
        """`warn` puts a line in the run's log."""
        self._path = path
        self._warn = warn
        self._pending = bytearray()
        self._progress_at = 0.0
        """When the writer last took something, or had nothing to take."""
        self._lost = 0
        self._has_writer = True
        data, self._data = os.pipe()
        self._complaints, complaints = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                _keep_only(data, complaints)
                _append_input_to(path, launch)
            finally:
                os._exit(0)
        tree.helpers.add(self._pid)
        os.close(data)
        os.close(complaints)
        os.set_blocking(self._data, False)

    def await_opening(self) -> str | None:
        """Wait until the file is open. If it cannot be opened, return why."""
        if select.select([self._complaints], [], [], _OPEN_TIMEOUT)[0]:
            answer = os.read(self._complaints, _CHUNK)
        else:
            answer = b"its file system does not answer"
        if answer == _OPENED:
            return None
        self._end_writer()
        cause = os.fsdecode(answer) or "the process that opens it died"
        return f"cannot write the job's output to {self._path}: {cause}. Name another file."

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._progress_at = time.monotonic()
        if self._has_writer and (len(self._pending) < _MAX_PENDING or self.time_to_wait()):
            self._pending += data
        else:
            self._lost += len(data)

    def time_to_wait(self) -> float:
        """Return for how many more seconds the job is to wait for this file, if it is far behind.

        A slow file slows the job, as it would in a shell. One that takes nothing loses output.
        """
        if len(self._pending) < _MAX_PENDING:
            return 0.0
        return max(0.0, self._progress_at + _WRITE_TIMEOUT - time.monotonic())

    def readers(self) -> list[int]:
        return [self._complaints] if self._has_writer else []

    def writers(self) -> list[int]:
        return [self._data] if self._pending else []

    def pump(self, readable: list[int], writable: list[int]) -> None:
        """Move data through the descriptors that select has found ready."""
        if self._data in writable:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                del self._pending[: os.write(self._data, self._pending[:_CHUNK])]
                self._progress_at = time.monotonic()
        if self._complaints in readable:
            if cause := os.fsdecode(os.read(self._complaints, _CHUNK)):
                self._warn(f"{self._path} lacks some of the job's output: {cause}.")
            else:
                self._end_writer()
                if self._pid in tree.helpers:  # It is exiting, so this does not take long.
                    tree.helpers.remove(os.waitpid(self._pid, 0)[0])

    def finish(self) -> None:
        """Give the writer a limited time for the rest, since the run keeps its GPUs meanwhile."""
        deadline = time.monotonic() + _WRITE_TIMEOUT
        while self._has_writer and (timeout := deadline - time.monotonic()) > 0:
            if not self._pending and self._data >= 0:
                os.close(self._data)
                self._data = -1
            readable, writable, _ = select.select(self.readers(), self.writers(), [], timeout)
            self.pump(readable, writable)
        if self._has_writer or self._lost:
            self._warn(f"{self._path} lacks some of the job's output: it stopped taking any.")
        if self._has_writer:
            self._end_writer()  # It is not waited for, as it may be stuck in the kernel.

    def _end_writer(self) -> None:
        if self._pid in tree.helpers:  # Otherwise it has been collected, and its id is not ours.
            os.kill(self._pid, signal.SIGKILL)
        self._has_writer = False
        self._lost += len(self._pending)
        self._pending.clear()


def _keep_only(data: int, complaints: int) -> None:
    """Make these the standard input and output, and close all that is the supervisor's."""
    os.dup2(data, 0)
    os.dup2(complaints, 1)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 1:
            with contextlib.suppress(OSError):
                os.close(number)


def _append_input_to(path: str, launch: Launch) -> None:
    """Be the writer. It answers _OPENED, and later gives the cause of its first failure."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # At a shutdown, the job's last words count.
    try:
        become_submitter(launch)
        os.umask(launch.umask)
        file = _open(os.path.join(launch.folder, path))
    except OSError as error:
        is_unread_pipe = error.errno == errno.ENXIO
        _complain("nothing reads from it" if is_unread_pipe else error.strerror)
        return
    os.write(1, _OPENED)
    has_failed = False
    while data := os.read(0, _CHUNK):
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError as error:
            if not has_failed:
                _complain(error.strerror)
            has_failed = True
    try:
        os.close(file)
    except OSError as error:  # A network file system may tell of a full disk only now.
        if not has_failed:
            _complain(error.strerror)


def _open(path: str) -> int:
    with contextlib.suppress(FileExistsError):  # Opening gives the better message.
        os.makedirs(os.path.dirname(path))
    # Without O_NONBLOCK, opening a named pipe would wait for a reader.
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
    os.set_blocking(file, True)
    return file


def _complain(cause: str | None) -> None:
    os.write(1, os.fsencode(cause or "an unknown error"))
