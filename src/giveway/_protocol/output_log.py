"""A run's output on disk: frames in two files, of which the older is dropped to make room.

Each file after the first opens with its place in the whole, so that a reader knows what it missed.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator

from giveway._protocol import frames
from giveway._protocol.run_files import RunFiles

_PLACE = struct.Struct("!Q")
_OPENING = len(frames.frame(frames.PLACE, _PLACE.pack(0)))
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class OutputWriter:
    def __init__(self, files: RunFiles, most_bytes: int, hand_over: Callable[[str], None]) -> None:
        self._files, self._room, self._hand_over = files, most_bytes // 2, hand_over
        self._log = os.open(files.output, _APPEND, 0o600)
        self._place = self._size = 0
        hand_over(files.output)

    def write(self, channel: int, data: bytes) -> None:
        """A full disk costs the job some output, but not its life, nor the rest of its log."""
        framed = frames.frame(channel, data)
        with contextlib.suppress(OSError):
            if self._size + len(framed) > self._room:
                self._begin_another_file()
            if os.write(self._log, framed) == len(framed):
                self._size += len(framed)
            else:
                os.ftruncate(self._log, self._size)

    def _begin_another_file(self) -> None:
        files, place = self._files, self._place + self._size
        with contextlib.suppress(FileNotFoundError):
            os.unlink(files.older_output)
        partial = f"{files.output}.partial"
        log = os.open(partial, _APPEND | os.O_TRUNC, 0o600)
        try:
            os.write(log, frames.frame(frames.PLACE, _PLACE.pack(place)))
            self._hand_over(partial)
            os.replace(files.output, files.older_output)
            os.replace(partial, files.output)
            log, self._log, self._place, self._size = self._log, log, place, _OPENING
        finally:
            os.close(log)


class OutputReader:
    def __init__(self, files: RunFiles, on_gap: Callable[[int], None]) -> None:
        """`on_gap` is given the number of bytes that were dropped before they were read."""
        self._files, self._on_gap = files, on_gap
        self._place, self._frames = 0, frames.FrameReader()

    def read(self) -> Iterator[tuple[int, bytes]]:
        """What has been added since the last call, by channel."""
        with contextlib.ExitStack() as cleanup:
            logs = []
            # The newer first: if the writer moves on meanwhile, it is only opened twice.
            for path in (self._files.output, self._files.older_output):
                # Its supervisor may not have handed it over yet.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    logs.append(os.open(path, os.O_RDONLY))
                    cleanup.callback(os.close, logs[-1])
            for place, log in sorted((_place_of(log), log) for log in logs):
                yield from self._read_file(place, log)

    def _read_file(self, place: int, log: int) -> Iterator[tuple[int, bytes]]:
        if place > self._place:
            self._on_gap(place - self._place)
            self._place, self._frames = place, frames.FrameReader()
        while data := os.pread(log, 1 << 20, self._place - place):
            self._place += len(data)
            yield from (each for each in self._frames.feed(data) if each[0] != frames.PLACE)


def _place_of(log: int) -> int:
    for channel, payload in frames.FrameReader().feed(os.pread(log, _OPENING, 0)):
        if channel == frames.PLACE:
            return int(_PLACE.unpack(payload)[0])
    return 0
