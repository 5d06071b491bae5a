"""This module carries a job's input and output: pipes for a batch job, or else a terminal."""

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
from giveway._supervisor.output_files import OutputFile

_CHUNK = 1 << 16
_ATTACH_TIMEOUT = 30.0
_FLUSH_TIMEOUT = 5.0


class Pipes:
    """These are a batch job's stdout and stderr, which go to the run's log and to any files."""

    def __init__(self, files: RunFiles, launch: Launch) -> None:
        self.log = OutputWriter(files, launch.most_output, launch.give_to_submitter)
        self._channels: dict[int, int] = {}
        """The log's channel for each descriptor that is still open."""
        self.hung_up = False
        """Whether an interactive job's client has left, or never came."""
        self.child_ends = self._open_ends(launch)
        """The job's stdin, stdout and stderr."""
        for fd in self._channels:
            os.set_blocking(fd, False)
        paths = {frames.STDOUT: launch.output, frames.STDERR: launch.error_output or launch.output}
        by_path = {path: OutputFile(path, launch, self._warn) for path in {*paths.values()} if path}
        self._files = list(by_path.values())
        self._file_of = {channel: by_path[path] for channel, path in paths.items() if path}

    def _open_ends(self, launch: Launch) -> tuple[int, int, int]:
        out, child_out = os.pipe()
        err, child_err = os.pipe()
        self._channels = {out: frames.STDOUT, err: frames.STDERR}
        for fd in (child_out, child_err):
            launch.give_to_submitter(fd)  # Otherwise the job could not open /dev/stdout.
        return os.open(os.devnull, os.O_RDONLY), child_out, child_err

    def await_client(self, control: int) -> None:
        """Do nothing, since a batch job has no client."""

    def await_files(self) -> str | None:
        """Wait until the submitter's files are open. If one cannot be opened, return why."""
        refusals = [file.await_opening() for file in self._files]
        refusal = next(filter(None, refusals), None)
        if refusal:
            self._file_of.clear()
        return refusal

    def time_to_wait(self) -> float:
        """Return for how long the job's output is left unread, so that a file can catch up."""
        return max((file.time_to_wait() for file in self._files), default=0.0)

    def readers(self) -> list[int]:
        fds = [] if self.time_to_wait() else list(self._channels)
        return fds + [fd for file in self._files for fd in file.readers()]

    def writers(self) -> list[int]:
        return [fd for file in self._files for fd in file.writers()]

    def pump(self, readable: list[int], writable: list[int]) -> None:
        """Move data through the descriptors that select has found ready."""
        for fd in readable:
            if fd in self._channels:
                self._read(fd)
        for file in self._files:
            file.pump(readable, writable)

    def announce(self, text: str) -> None:
        """Do nothing, since only a person at a terminal needs telling."""

    def finish(self) -> None:
        """Copy what is left in the pipes."""
        # This is bounded, since a process outside the job may have been handed a pipe.
        for fd in list(self._channels):
            for _ in range(1024):
                if not self._read(fd):
                    break
        for file in self._files:
            file.finish()

    def _warn(self, text: str) -> None:
        self.log.write(frames.STDERR, os.fsencode(f"giveway: warning: {text}\n"))
        self.announce(text)

    def _read(self, fd: int) -> bytes:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:  # This is how a terminal says that its other end has closed.
            data = b""
        if data:
            self.log.write(self._channels[fd], data)
            if file := self._file_of.get(self._channels[fd]):
                file.write(data)
        else:
            del self._channels[fd]
        return data


class Terminal(Pipes):
    """This is an interactive job's terminal, which is relayed to one client over a socket.

    The supervisor holds it, so that a shell outlives a restart of the server.
    """

    def __init__(self, files: RunFiles, launch: Launch) -> None:
        from giveway._protocol import sockets  # Slow to import, and batch jobs never need it.

        super().__init__(files, launch)
        self._listener = sockets.listen(files.terminal, 0o600)
        launch.give_to_submitter(files.terminal)
        self._client = -1
        """The descriptor of the client's connection, or -1 while there is none."""
        self._client_frames = frames.FrameReader()
        self._to_job = b""
        self._to_client = b""

    def _open_ends(self, launch: Launch) -> tuple[int, int, int]:
        self._master, child = os.openpty()
        self._channels = {self._master: frames.STDOUT}
        if launch.identity:
            uid, _, _ = launch.identity
            os.fchown(child, uid, -1)
        return child, child, child

    def await_client(self, control: int) -> None:
        """Wait for the client and its window size, unless the job is told to stop first."""
        with self._listener as listener:
            ready, _, _ = select.select([listener.fileno(), control], [], [], _ATTACH_TIMEOUT)
            if listener.fileno() not in ready:
                self.hung_up = not ready
                return
            connection, _ = listener.accept()
            self._client = connection.detach()
        os.set_blocking(self._client, False)
        readable, _, _ = select.select([self._client], [], [], 1.0)
        self.pump(readable, [])

    def readers(self) -> list[int]:
        # Neither side is read while the other is behind, so neither can stall the supervisor.
        fds = []
        if len(self._to_client) < _CHUNK:
            fds += super().readers()
        if self._client >= 0 and len(self._to_job) < _CHUNK:
            fds.append(self._client)
        return fds

    def writers(self) -> list[int]:
        fds = super().writers()
        if self._to_job and self._channels:
            fds.append(self._master)
        if self._to_client:
            fds.append(self._client)
        return fds

    def pump(self, readable: list[int], writable: list[int]) -> None:
        super().pump(readable, writable)
        if self._master in writable:
            with contextlib.suppress(OSError):
                written = os.write(self._master, self._to_job)
                self._to_job = self._to_job[written:]
        try:
            if self._client in writable:
                written = os.write(self._client, self._to_client)
                self._to_client = self._to_client[written:]
            if self._client in readable:
                self._handle_client_input(os.read(self._client, _CHUNK))
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up()

    def announce(self, text: str) -> None:
        if self._client >= 0:
            self._to_client += os.fsencode(f"\r\n[giveway: {text}]\r\n")

    def finish(self) -> None:
        super().finish()
        deadline = time.monotonic() + _FLUSH_TIMEOUT
        while self._to_client:
            timeout = deadline - time.monotonic()
            if timeout <= 0:
                break
            _, writable, _ = select.select([], [self._client], [], timeout)
            self.pump([], writable)

    def _read(self, fd: int) -> bytes:
        data = super()._read(fd)
        if self._client >= 0:
            self._to_client += data
        return data

    def _handle_client_input(self, data: bytes) -> None:
        if not data:
            self._hang_up()
        for channel, payload in self._client_frames.feed(data):
            if channel == frames.WINDOW_SIZE:
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, payload[:8].ljust(8, b"\0"))
            else:
                self._to_job += payload

    def _hang_up(self) -> None:
        os.close(self._client)
        self._client = -1
        self._to_client = b""
        self.hung_up = True
