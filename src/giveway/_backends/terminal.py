"""This module joins this process's terminal to that of an interactive job on this machine."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import termios
import tty
from collections.abc import Iterator

from giveway._protocol import frames, sockets

_STDIN = 0
_STDOUT = 1
_END_OF_INPUT = b"\x04"
_CHUNK = 1 << 16


def attach(path: str) -> bool:
    """Relay to the socket at `path` until the job ends. Return False if nothing listens there."""
    try:
        connection = sockets.connect(path)
    except OSError:
        return False
    with connection, _raw_mode(), _resizes() as resized:
        connection.setblocking(False)
        _relay(connection, resized)
    return True


def _relay(connection: socket.socket, resized: int) -> None:
    """Send keys and window sizes to the job, and show its output, until it hangs up."""
    outgoing = _window_size_frame()
    is_input_open = True
    while True:
        readers = [connection.fileno(), resized]
        if is_input_open and len(outgoing) < _CHUNK:
            readers.append(_STDIN)
        writers = [connection] if outgoing else []
        readable, writable, _ = select.select(readers, writers, [])
        if resized in readable:
            os.read(resized, _CHUNK)
            outgoing += _window_size_frame()
        if _STDIN in readable:
            keys = _read_keys()
            is_input_open = bool(keys)
            outgoing += frames.frame(frames.STDIN, keys or _END_OF_INPUT)
        if writable:
            try:
                sent = connection.send(outgoing)
                outgoing = outgoing[sent:]
            except ConnectionError:
                outgoing = b""
                is_input_open = False
        if connection.fileno() in readable and not _show_output(connection):
            return


def _show_output(connection: socket.socket) -> bool:
    """Copy some of the job's output to this terminal. Return False if the job has hung up."""
    try:
        output = connection.recv(_CHUNK)
    except ConnectionError:
        return False
    if not output:
        return False
    while output:
        written = os.write(_STDOUT, output)
        output = output[written:]
    return True


def _read_keys() -> bytes:
    try:
        return os.read(_STDIN, _CHUNK)
    except OSError:
        return b""


def _window_size_frame() -> bytes:
    size = fcntl.ioctl(_STDIN, termios.TIOCGWINSZ, bytes(8)) if os.isatty(_STDIN) else bytes(8)
    return frames.frame(frames.WINDOW_SIZE, size)


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    if not os.isatty(_STDIN):
        yield
        return
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _resizes() -> Iterator[int]:
    """Yield a descriptor that is readable once the window has changed size."""
    reader, writer = os.pipe()
    before = signal.signal(signal.SIGWINCH, lambda *_: os.write(writer, b"!"))
    try:
        yield reader
    finally:
        signal.signal(signal.SIGWINCH, before)
        os.close(reader)
        os.close(writer)
