"""A run's output is stored as frames in two files, of which the older is dropped to make room.

Each file after the first opens with its offset in the whole log, so a reader knows what it missed.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Callable, Iterator

from giveway._protocol import frames
from giveway._protocol.run_files import RunFiles, read_json

_OFFSET = struct.Struct("!Q")
_OFFSET_FRAME_SIZE = len(frames.frame(frames.OFFSET, _OFFSET.pack(0)))
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class OutputWriter:
    """An OutputWriter appends to a run's log, and rotates it to keep it within `max_bytes`."""

    def __init__(self, files: RunFiles, max_bytes: int, chown: Callable[[str], None]) -> None:
        """`chown` gives each new file to the job's user."""
        self._files = files
        self._max_file_size = max_bytes // 2
        self._chown = chown
        self._fd = os.open(files.output, _APPEND, 0o600)
        self._file_offset = 0
        self._file_size = 0
        self._lost = 0
        """How many bytes could not be written, and are not yet owned up to in the log."""
        self._cause = ""
        chown(files.output)

    @property
    def is_empty(self) -> bool:
        return not self._file_size

    def write(self, channel: int, data: bytes) -> None:
        """Append one frame. On a full disk it is dropped, and the job and the log carry on."""
        try:
            self._append(frames.frame(channel, data))
        except OSError as error:
            self._lost += len(data)
            self._cause = error.strerror or ""

    def note_losses(self) -> None:
        """Have the log say what it lacks, though nothing more is written to it."""
        with contextlib.suppress(OSError):
            self._append(b"")

    def _append(self, framed: bytes) -> None:
        if self._lost:
            note = f"\ngiveway: {self._lost:,} bytes of output were lost here: {self._cause}\n"
            framed = frames.frame(frames.STDERR, note.encode()) + framed
        was_removed = not os.fstat(self._fd).st_nlink
        if was_removed or self._file_size + len(framed) > self._max_file_size:
            self._rotate()
        if os.write(self._fd, framed) < len(framed):
            os.ftruncate(self._fd, self._file_size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._file_size += len(framed)
        self._lost = 0

    def _rotate(self) -> None:
        files = self._files
        offset = self._file_offset + self._file_size
        files.restore_folder()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(files.older_output)
        partial = f"{files.output}.partial"
        new_fd = os.open(partial, _APPEND | os.O_TRUNC, 0o600)
        try:
            os.write(new_fd, frames.frame(frames.OFFSET, _OFFSET.pack(offset)))
            self._chown(partial)
            with contextlib.suppress(FileNotFoundError):
                os.replace(files.output, files.older_output)
            os.replace(partial, files.output)
        except BaseException:
            os.close(new_fd)
            raise
        old_fd = self._fd
        self._fd = new_fd
        self._file_offset = offset
        self._file_size = _OFFSET_FRAME_SIZE
        os.close(old_fd)


class OutputReader:
    """An OutputReader follows a run's log across its rotations."""

    def __init__(self, files: RunFiles, on_gap: Callable[[int], None]) -> None:
        """`on_gap` is given the number of bytes that were dropped before they were read."""
        self._files = files
        self._on_gap = on_gap
        self._offset = 0
        self._frames = frames.FrameReader()

    def was_removed(self) -> bool:
        """Return whether a run that has ended lacks its log, and may have printed something."""
        if os.path.exists(self._files.output):
            return False
        with contextlib.suppress(PermissionError):
            if ended := read_json(self._files.ended):
                return bool(ended.get("printed"))
        return True

    def read(self) -> Iterator[tuple[int, bytes]]:
        """Yield the channel and payload of each frame that was added since the last call."""
        with contextlib.ExitStack() as cleanup:
            fds = []
            # The newer comes first, so a rotation meanwhile only makes us open one file twice.
            for path in (self._files.output, self._files.older_output):
                # The supervisor may not have given it to this user yet.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    fd = os.open(path, os.O_RDONLY)
                    cleanup.callback(os.close, fd)
                    fds.append(fd)
            for file_offset, fd in sorted((_read_offset(fd), fd) for fd in fds):
                yield from self._read_file(file_offset, fd)

    def _read_file(self, file_offset: int, fd: int) -> Iterator[tuple[int, bytes]]:
        if file_offset > self._offset:
            self._on_gap(file_offset - self._offset)
            self._offset = file_offset
            self._frames = frames.FrameReader()
        while data := os.pread(fd, 1 << 20, self._offset - file_offset):
            self._offset += len(data)
            for channel, payload in self._frames.feed(data):
                if channel != frames.OFFSET:
                    yield channel, payload


def _read_offset(fd: int) -> int:
    for channel, payload in frames.FrameReader().feed(os.pread(fd, _OFFSET_FRAME_SIZE, 0)):
        if channel == frames.OFFSET:
            return int(_OFFSET.unpack(payload)[0])
    return 0
