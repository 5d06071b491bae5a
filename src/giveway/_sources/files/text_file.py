"""This module opens a user's file as text, whatever its compression and encoding."""

import contextlib
import gzip
import io
import os
import stat
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NoReturn, TextIO, cast

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.text import GZIP, OR_WINDOWS, composed, encoding_of

MAX_FILE_BYTES = 4 << 30
MAX_LINES = 5_000_000
# Real exports compress to a tenth or a hundredth, and a decompression bomb to a thousandth.
_MAX_COMPRESSION_RATIO = 250
_ANY_RATIO_UP_TO_BYTES = 32 << 20
_CHUNK = 1 << 20
"""How much is read at a time. It is also the limit on the length of a line."""

_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zX": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


class TextFile(contextlib.AbstractContextManager["TextFile"]):
    """A TextFile is a user's file, which can be read in chunks and any number of times.

    The name `-` stands for standard input. If `content` is given, no file is opened.
    """

    name: str
    """What messages call it."""
    head: str
    """The start of its text, from which readers tell its format."""
    written_at: float
    """When the file was last modified. For a pipe, this is when it was read."""

    def __init__(self, name: str, content: bytes | None = None) -> None:
        self.name = "standard input" if name == "-" else name
        self.written_at = time.time()
        self._open_files = contextlib.ExitStack()
        try:
            self._file = self._open_seekable(name) if content is None else io.BytesIO(content)
            self._is_gzipped = self._file.read(2) == GZIP
            self._size, self._line_count = self._measure()
            start = self._open_bytes().read(_CHUNK)
            self._encoding = encoding_of(start)
            self.head = start.decode(self._encoding, OR_WINDOWS).lstrip()
            binary_format = _BINARY_FORMATS.get(start[:4])
            if binary_format or "\0" in self.head:
                self.fail(f"this is {binary_format or 'not text'}. Unpack it, or save it as text.")
        except BaseException as error:
            self._open_files.close()
            if isinstance(error, gzip.BadGzipFile | EOFError | zlib.error):
                self.fail("this gzip file is damaged or cut short. Copy it again.")
            if isinstance(error, OSError):
                self.fail(f"{error.strerror}. Name a file to read.")
            raise

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        """Raise a UserError that names the file, and the line if one is given."""
        place = f"{self.name}, line {line}" if line else self.name
        raise UserError(f"{place}: {one_line(problem)}") from None

    def lines(self) -> Iterator[str]:
        """Yield the lines from the start. Several passes may be under way at once."""
        if self._line_count > MAX_LINES:
            self.fail(f"it has more than {MAX_LINES:,} lines. Export a shorter period.")
        with self._open_text() as text:
            for number, line in enumerate(iter(partial(text.readline, _CHUNK), ""), start=1):
                if len(line) == _CHUNK:
                    self.fail("the line is longer than 1 MiB. Is this the right file?", number)
                yield composed(line)

    def chunks(self) -> Iterator[str]:
        """Yield the text from the start, with no regard to line breaks."""
        with self._open_text() as text:
            yield from map(composed, iter(partial(text.read, _CHUNK), ""))

    def whole(self, max_mib: int, advice: str) -> str:
        """Return all of the text. If there is more than `max_mib`, fail with the `advice`."""
        if self._size > max_mib << 20:
            self.fail(f"it holds more than {max_mib} MiB, too much to read at once. {advice}")
        return "".join(self.chunks())

    def _open_seekable(self, name: str) -> BinaryIO:
        """Open a regular file. Copy anything else, such as a pipe, to a temporary one."""
        file = sys.stdin.buffer
        if name != "-":
            file = self._open_files.enter_context(open(name, "rb"))  # noqa: SIM115
        status = os.fstat(file.fileno())
        if name != "-" and stat.S_ISREG(status.st_mode):
            self.written_at = status.st_mtime
            self._check_size(status.st_size)
            return file
        copy = self._open_files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while chunk := file.read(_CHUNK):
            copy.write(chunk)
            self._check_size(copy.tell())
        copy.seek(0)
        return copy

    def _measure(self) -> tuple[int, int]:
        """Count its bytes and lines, so that a file over a limit is refused before it is parsed."""
        size = 0
        line_count = 0
        for chunk in iter(partial(self._open_bytes().read, _CHUNK), b""):
            size += len(chunk)
            line_count += chunk.count(b"\n") or chunk.count(b"\r")
            self._check_size(size)
            if size > max(_ANY_RATIO_UP_TO_BYTES, _MAX_COMPRESSION_RATIO * self._file.tell()):
                self.fail(
                    f"it unpacks to more than {_MAX_COMPRESSION_RATIO} times its size. "
                    "If it is the right file, unpack it first."
                )
        return size, line_count

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            self.fail(f"it holds more than {MAX_FILE_BYTES >> 30} GiB. Export less at a time.")

    def _open_bytes(self) -> BinaryIO:
        reader = io.BufferedReader(_Cursor(self._file), 1 << 16)
        return cast(BinaryIO, gzip.GzipFile(fileobj=reader) if self._is_gzipped else reader)

    def _open_text(self) -> TextIO:
        return io.TextIOWrapper(self._open_bytes(), self._encoding, OR_WINDOWS, newline="")


class _Cursor(io.RawIOBase):
    """A cursor reads a shared file from an offset of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._file.seek(self._offset)
        chunk = self._file.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)
