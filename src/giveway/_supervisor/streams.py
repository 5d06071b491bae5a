"""A job's output: pipes for a batch job, a terminal for an interactive one."""

import contextlib
import fcntl
import os
import select
import termios
import time

from giveway._protocol import frames
from giveway._protocol.output_log import OutputWriter
from giveway._protocol.run_files import RunFiles
from giveway._supervisor.launch import Launch

_CHUNK = 1 << 16
_ATTACH_WITHIN = 30.0
_SLOWEST_LAST_WORDS = 5.0


class Pipes:
    def __init__(self, files: RunFiles, launch: Launch) -> None:
        self._log = OutputWriter(files, launch.most_output, launch.hand_over)
        self._channels: dict[int, int] = {}
        self.hung_up = False
        self.child_ends = self._open_ends(launch)
        for fd in self._channels:
            os.set_blocking(fd, False)

    def _open_ends(self, launch: Launch) -> tuple[int, int, int]:
        (out, child_out), (err, child_err) = os.pipe(), os.pipe()
        self._channels = {out: frames.STDOUT, err: frames.STDERR}
        if launch.identity:
            # Or the job could not open /dev/stdout.
            for fd in (child_out, child_err):
                os.fchown(fd, launch.identity[0], launch.identity[1])
        return os.open(os.devnull, os.O_RDONLY), child_out, child_err

    def await_client(self, control: int) -> None:
        """A batch job needs none."""

    def readers(self) -> list[int]:
        return list(self._channels)

    def writers(self) -> list[int]:
        return []

    def pump(self, readable: list[int], writable: list[int]) -> None:
        for fd in readable:
            if fd in self._channels:
                self._read(fd)

    def announce(self, text: str) -> None:
        """Only a person at a terminal needs telling."""

    def finish(self) -> None:
        # Bounded, since a process outside the job may have been handed a pipe.
        for fd in list(self._channels):
            for _ in range(1024):
                if not self._read(fd):
                    break

    def _read(self, fd: int) -> bytes:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:  # How a terminal says that its other end has closed.
            data = b""
        if data:
            self._log.write(self._channels[fd], data)
        else:
            del self._channels[fd]
        return data


class Terminal(Pipes):
    """The supervisor holds the terminal, so that a shell outlives a restart of the server."""

    def __init__(self, files: RunFiles, launch: Launch) -> None:
        from giveway._protocol import sockets  # Slow to import, and batch jobs never need it.

        super().__init__(files, launch)
        self._listener = sockets.listen(files.terminal, 0o600)
        launch.hand_over(files.terminal)
        self._client = -1
        self._typed = frames.FrameReader()
        self._to_job = self._to_client = b""

    def _open_ends(self, launch: Launch) -> tuple[int, int, int]:
        self._master, child = os.openpty()
        self._channels = {self._master: frames.STDOUT}
        if launch.identity:
            os.fchown(child, launch.identity[0], -1)
        return child, child, child

    def await_client(self, control: int) -> None:
        """Wait for the client and its window size, unless the job is told to stop first."""
        with self._listener as listener:
            ready = select.select([listener.fileno(), control], [], [], _ATTACH_WITHIN)[0]
            if listener.fileno() not in ready:
                self.hung_up = not ready
                return
            self._client = listener.accept()[0].detach()
        os.set_blocking(self._client, False)
        self.pump(select.select([self._client], [], [], 1.0)[0], [])

    def readers(self) -> list[int]:
        """Neither side is read while the other is behind, so neither can stall the supervisor."""
        job = super().readers() if len(self._to_client) < _CHUNK else []
        return job + [self._client] * (self._client >= 0 and len(self._to_job) < _CHUNK)

    def writers(self) -> list[int]:
        job = [self._master] * bool(self._to_job and self._channels)
        return job + [self._client] * bool(self._to_client)

    def pump(self, readable: list[int], writable: list[int]) -> None:
        super().pump(readable, writable)
        if self._master in writable:
            with contextlib.suppress(OSError):
                self._to_job = self._to_job[os.write(self._master, self._to_job) :]
        try:
            if self._client in writable:
                self._to_client = self._to_client[os.write(self._client, self._to_client) :]
            if self._client in readable:
                self._take_keys(os.read(self._client, _CHUNK))
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up()

    def announce(self, text: str) -> None:
        if self._client >= 0:
            self._to_client += f"\r\n[giveway: {text}]\r\n".encode()

    def finish(self) -> None:
        super().finish()
        give_up = time.monotonic() + _SLOWEST_LAST_WORDS
        while self._to_client and (left := give_up - time.monotonic()) > 0:
            self.pump([], select.select([], [self._client], [], left)[1])

    def _read(self, fd: int) -> bytes:
        data = super()._read(fd)
        if self._client >= 0:
            self._to_client += data
        return data

    def _take_keys(self, data: bytes) -> None:
        if not data:
            self._hang_up()
        for channel, payload in self._typed.feed(data):
            if channel == frames.WINDOW_SIZE:
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, payload[:8].ljust(8, b"\0"))
            else:
                self._to_job += payload

    def _hang_up(self) -> None:
        os.close(self._client)
        self._client, self._to_client, self.hung_up = -1, b"", True
