"""This module starts `giveway` as a real process, without the second that its imports take.

Each process is forked by `tests.warm_parent`, and has its own arguments, environment, folder,
user, streams and signals. A test of start-up itself asks for a `cold` start.
"""

import contextlib
import functools
import os
import pickle
import pwd
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GIVEWAY = [sys.executable, "-P", "-m", "giveway"]
"""The command that starts Giveway cold."""

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "SSL_")
"""The prefixes of the variables that come too late for a Python that has started."""
_PARENT_ENVIRONMENT = dict(os.environ)


def start_giveway(words, *, env=None, user=None, cold=False, patch="", **options):
    """Return a running `giveway`. The options are those of `Popen`, and its pipes are of text.

    `patch` is Python code that the process runs after its imports, and before the command.
    """
    words = [os.fsdecode(word) for word in words]
    env = dict(os.environ if env is None else env)
    if not cold and _read_at_start(env) == _read_at_start(_PARENT_ENVIRONMENT):
        return ForkedProcess(words, env, user, patch, **options)
    assert not user, "another user may be unable to read this Python's files"
    assert not patch, "only a fork can be patched"
    return start_program([*GIVEWAY, *words], env=env, **options)


def start_program(command, **options):
    return subprocess.Popen(command, text=True, errors="surrogateescape", **options)


def finish(process, input=None):
    """Wait for a process to end, and return what `subprocess.run` would."""
    with process:
        try:
            stdout, stderr = process.communicate(input)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class ForkedProcess:
    """A ForkedProcess is a child of the warm parent, with the interface of `subprocess.Popen`."""

    def __init__(
        self, words, env, user, patch, cwd=None, umask=-1, stdin=None, stdout=None, stderr=None
    ):
        self.args = ["giveway", *words]
        self.returncode = None
        self._channel, its_channel = socket.socketpair()
        with its_channel, contextlib.ExitStack() as child_ends:
            self.stdin, reads = _connect(0, stdin, child_ends)
            self.stdout, writes = _connect(1, stdout, child_ends)
            if stderr == subprocess.STDOUT:
                stderr = writes
            self.stderr, complains = _connect(2, stderr, child_ends)
            descriptors = [its_channel.fileno(), reads, writes, complains]
            socket.send_fds(_warm_parent(), [b"."], descriptors)
        account = pwd.getpwnam(user) if user else None
        folder = os.path.abspath(cwd or ".")
        self._channel.sendall(pickle.dumps((words, env, folder, umask, account, patch)))
        self.pid = self._read_number()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self.wait()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(timeout=0)

    def wait(self, timeout=None):
        if self.returncode is None:
            exits = select.poll()
            exits.register(self._channel, select.POLLIN)
            if not exits.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._read_number()
            self._channel.close()
        return self.returncode

    def communicate(self, input=None):
        threads = ThreadPoolExecutor()
        reads = [threads.submit(_read_all, pipe) for pipe in (self.stdout, self.stderr)]
        threads.shutdown(wait=False)
        if self.stdin:
            with contextlib.suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input or "")
        self.wait()
        return tuple(read.result() for read in reads)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        line = b""
        while not line.endswith(b"\n"):
            byte = self._channel.recv(1)
            assert byte, "the warm parent has died. Its error is in the first test that failed"
            line += byte
        return int(line)


@functools.cache
def _warm_parent():
    """Return the socket of this process's warm parent, which exits when it is closed."""
    ours, theirs = socket.socketpair()
    program = [sys.executable, "-P", Path(__file__).with_name("warm_parent.py")]
    with theirs:
        streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        os.posix_spawn(sys.executable, program, _PARENT_ENVIRONMENT, file_actions=streams)
    return ours


def _connect(number, target, child_ends):
    """Return our end of a standard stream, if it is a pipe, and the child's descriptor."""
    if target is None:
        return None, number
    ours = None
    if target == subprocess.PIPE:
        reading, writing = os.pipe()
        if number == 0:
            ours = os.fdopen(writing, "w", errors="surrogateescape")
            theirs = reading
        else:
            ours = os.fdopen(reading, "r", errors="surrogateescape")
            theirs = writing
    elif target == subprocess.DEVNULL:
        theirs = os.open(os.devnull, os.O_RDWR)
    else:
        theirs = os.dup(target if isinstance(target, int) else target.fileno())
    child_ends.callback(os.close, theirs)
    return ours, theirs


def _read_all(pipe):
    if pipe is None:
        return None
    with pipe:
        return pipe.read()


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}
