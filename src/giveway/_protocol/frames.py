"""Bytes tagged with their channel: a run's output file, and keystrokes to its terminal."""

import struct

STDIN, STDOUT, STDERR, WINDOW_SIZE, PLACE = range(5)

_HEADER = struct.Struct("!BI")


def frame(channel: int, data: bytes) -> bytes:
    return _HEADER.pack(channel, len(data)) + data


class FrameReader:
    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """The frames that are now whole."""
        data, frames, at = self._pending + data, [], 0
        while len(data) - at >= _HEADER.size:
            channel, size = _HEADER.unpack_from(data, at)
            end = at + _HEADER.size + size
            if end > len(data):
                break
            frames.append((channel, data[end - size : end]))
            at = end
        self._pending = data[at:]
        return frames
