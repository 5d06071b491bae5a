"""A frame is some bytes, tagged with their channel.

A run's output file is a series of frames, and so is what a client sends to a job's terminal.
"""

import struct

STDIN = 0
STDOUT = 1
STDERR = 2
WINDOW_SIZE = 3
OFFSET = 4
"""A frame on this channel opens a file of output, and gives its offset in the whole log."""

_HEADER = struct.Struct("!BI")


def frame(channel: int, data: bytes) -> bytes:
    return _HEADER.pack(channel, len(data)) + data


class FrameReader:
    """A FrameReader splits a stream into frames, wherever the stream's chunks are cut."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, chunk: bytes) -> list[tuple[int, bytes]]:
        """Return the channel and payload of each frame that this chunk completes."""
        data = self._pending + chunk
        frames = []
        start = 0
        while len(data) - start >= _HEADER.size:
            channel, size = _HEADER.unpack_from(data, start)
            end = start + _HEADER.size + size
            if end > len(data):
                break
            frames.append((channel, data[end - size : end]))
            start = end
        self._pending = data[start:]
        return frames
