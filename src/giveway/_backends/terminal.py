"""Joining this terminal to an interactive job's."""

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

_STDIN, _STDOUT = 0, 1
_END_OF_INPUT = b"\x04"
_CHUNK = 1 << 16


def attach(path: str) -> bool:
    """Relay until the job ends. False if its terminal is not there."""
    try:
        connection = sockets.connect(path)
    except OSError:
        return False
    with connection, _raw_mode(), _resizes() as resized:
        connection.setblocking(False)
        _relay(connection, resized)
    return True


def _relay(connection: socket.socket, resized: int) -> None:
    outgoing, typing = _window_size(), True
    while True:
        readers = [connection.fileno(), resized] + [_STDIN] * (typing and len(outgoing) < _CHUNK)
        readable, writable, _ = select.select(readers, [connection] * bool(outgoing), [])
        if resized in readable:
            os.read(resized, _CHUNK)
            outgoing += _window_size()
        if _STDIN in readable:
            typing = bool(keys := _read_keys())
            outgoing += frames.frame(frames.STDIN, keys or _END_OF_INPUT)
        if writable:
            try:
                outgoing = outgoing[connection.send(outgoing) :]
            except ConnectionError:
                outgoing, typing = b"", False
        if connection.fileno() in readable:
            try:
                shown = connection.recv(_CHUNK)
            except ConnectionError:
                return
            if not shown:
                return
            while shown:
                shown = shown[os.write(_STDOUT, shown) :]


def _read_keys() -> bytes:
    try:
        return os.read(_STDIN, _CHUNK)
    except OSError:
        return b""


def _window_size() -> bytes:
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
    """A descriptor that is readable once the window has changed size."""
    reader, writer = os.pipe()
    before = signal.signal(signal.SIGWINCH, lambda *_: os.write(writer, b"!"))
    try:
        yield reader
    finally:
        signal.signal(signal.SIGWINCH, before)
        os.close(reader)
        os.close(writer)
