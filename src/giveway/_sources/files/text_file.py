"""A user's file, read in pieces and as often as needed, whatever its packing and encoding."""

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

LARGEST_FILE = 4 << 30
MOST_LINES = 5_000_000
# Real exports pack to a tenth or a hundredth, and a bomb to a thousandth.
_TIGHTEST_PACKING, _ANY_PACKING_UP_TO = 250, 32 << 20
_PIECE = 1 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "packed with bzip2",
    b"\xfd7zX": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
}


class TextFile(contextlib.AbstractContextManager["TextFile"]):
    """`head` is how its text starts. The name `-` stands for standard input."""

    def __init__(self, name: str, content: bytes | None = None) -> None:
        self.name = "standard input" if name == "-" else name
        self.written_at = time.time()
        self._held = contextlib.ExitStack()
        try:
            self._file = self._seekable(name) if content is None else io.BytesIO(content)
            self._is_packed = self._file.read(2) == GZIP
            self._size, self._lines = self._measure()
            start = self._bytes().read(_PIECE)
            self._encoding = encoding_of(start)
            self.head = start.decode(self._encoding, OR_WINDOWS).lstrip()
            if (what := _NOT_TEXT.get(start[:4])) or "\0" in self.head:
                self.fail(f"this is {what or 'not text'}. Unpack it, or save it as text.")
        except BaseException as error:
            self._held.close()
            if isinstance(error, gzip.BadGzipFile | EOFError | zlib.error):
                self.fail("this gzip file is damaged or cut short. Copy it again.")
            if isinstance(error, OSError):
                self.fail(f"{error.strerror}. Name a file to read.")
            raise

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        place = f"{self.name}, line {line}" if line else self.name
        raise UserError(f"{place}: {one_line(problem)}") from None

    def lines(self) -> Iterator[str]:
        """One reading may begin and end within another."""
        if self._lines > MOST_LINES:
            self.fail(f"it has more than {MOST_LINES:,} lines. Export a shorter period.")
        with self._text() as text:
            for number, line in enumerate(iter(partial(text.readline, _PIECE), ""), start=1):
                if len(line) == _PIECE:
                    self.fail("the line is longer than 1 MiB. Is this the right file?", number)
                yield composed(line)

    def pieces(self) -> Iterator[str]:
        with self._text() as text:
            yield from map(composed, iter(partial(text.read, _PIECE), ""))

    def whole(self, most_mib: int, mend: str) -> str:
        if self._size > most_mib << 20:
            self.fail(f"it holds more than {most_mib} MiB, and would be read whole. {mend}")
        return "".join(self.pieces())

    def _seekable(self, name: str) -> BinaryIO:
        file = sys.stdin.buffer if name == "-" else self._held.enter_context(open(name, "rb"))  # noqa: SIM115
        about = os.fstat(file.fileno())
        if name != "-" and stat.S_ISREG(about.st_mode):
            self.written_at = about.st_mtime
            self._check_size(about.st_size)
            return file
        copy = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while piece := file.read(_PIECE):
            copy.write(piece)
            self._check_size(copy.tell())
        copy.seek(0)
        return copy

    def _measure(self) -> tuple[int, int]:
        """Its bytes and lines, so that a file past a limit is refused before it is parsed."""
        size = lines = 0
        for piece in iter(partial(self._bytes().read, _PIECE), b""):
            size, lines = size + len(piece), lines + (piece.count(b"\n") or piece.count(b"\r"))
            self._check_size(size)
            if size > max(_ANY_PACKING_UP_TO, _TIGHTEST_PACKING * self._file.tell()):
                self.fail(
                    f"it unpacks to more than {_TIGHTEST_PACKING} times its size. "
                    "If it is the right file, unpack it first."
                )
        return size, lines

    def _check_size(self, size: int) -> None:
        if size > LARGEST_FILE:
            self.fail(f"it holds more than {LARGEST_FILE >> 30} GiB. Export less at a time.")

    def _bytes(self) -> BinaryIO:
        reader = io.BufferedReader(_Cursor(self._file), 1 << 16)
        return cast(BinaryIO, gzip.GzipFile(fileobj=reader) if self._is_packed else reader)

    def _text(self) -> TextIO:
        return io.TextIOWrapper(self._bytes(), self._encoding, OR_WINDOWS, newline="")


class _Cursor(io.RawIOBase):
    """A place of its own in a file that others read too."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._file.seek(self._at)
        piece = self._file.read(len(buffer))
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)
