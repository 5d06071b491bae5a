"""This module opens a user's file as text, and holds it to the limits on size."""

import contextlib
import io
import itertools
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NoReturn

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._text import (
    CHUNK,
    OR_WINDOWS,
    DamagedError,
    composed,
    encoding_of,
    unpacked,
    unpacked_chunks,
)

MAX_FILE_BYTES = 4 << 30
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 1 << 20
# Real exports compress to a tenth or a hundredth, and a decompression bomb to a thousandth.
_MAX_COMPRESSION_RATIO = 250
_ANY_RATIO_UP_TO_BYTES = 32 << 20
_CHUNK = 1 << 16
"""How many characters are read at a time."""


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
        self._content = content
        with contextlib.ExitStack() as copies:
            try:
                self._path = self._rereadable(name, copies) if content is None else ""
                self._size, self._line_count, self._encoding = self._measure()
                with self._open_text() as text:
                    self.head = text.read(CHUNK).lstrip()
            except DamagedError as error:
                self.fail(str(error))
            except OSError as error:
                self.fail(f"{error.strerror}. Name a file to read.")
            if "\0" in self.head:
                self.fail(
                    "this is not text. If it is a workbook, a database or a Parquet file, save it "
                    "as CSV. If it is a zip or tar file, unpack it."
                )
            self._copies = copies.pop_all()

    def __exit__(self, *_: object) -> None:
        self._copies.close()

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        """Raise a UserError that names the file, and the line if one is given."""
        place = f"{self.name}, line {line}" if line else self.name
        raise UserError(f"{place}: {one_line(problem)}") from None

    def lines(self) -> Iterator[str]:
        """Return the lines from the start. Several passes may be under way at once."""
        if self._line_count > MAX_LINES:
            self.fail(f"it has more than {MAX_LINES:,} lines. Export a shorter period.")
        return itertools.chain.from_iterable(self._batches_of_lines())

    def chunks(self) -> Iterator[str]:
        """Yield the text from the start, with no regard to line breaks."""
        with self._open_text() as text:
            yield from map(composed, iter(partial(text.read, _CHUNK), ""))

    def whole(self, max_mib: int, advice: str) -> str:
        """Return all of the text. If there is more than `max_mib`, fail with the `advice`."""
        if self._size > max_mib << 20:
            self.fail(f"it holds more than {max_mib} MiB, too much to read at once. {advice}")
        return "".join(self.chunks())

    def _batches_of_lines(self) -> Iterator[list[str]]:
        number = 0
        with self._open_text() as text:
            while batch := text.read(_CHUNK) + text.readline(MAX_LINE_LENGTH):
                # Where two exports were joined, the second still has its byte order mark.
                lines = io.StringIO(composed(batch).replace("\ufeff", ""), newline="").readlines()
                number += len(lines)
                if lines and len(lines[-1]) > MAX_LINE_LENGTH:
                    self.fail("the line is longer than 1 MiB. Is this the right file?", number)
                yield lines

    def _rereadable(self, name: str, copies: contextlib.ExitStack) -> str:
        """Return the path of a regular file. Copy anything else, such as a pipe, to one."""
        if name != "-" and stat.S_ISREG((status := os.stat(name)).st_mode):
            self.written_at = status.st_mtime
            self._check_size(status.st_size)
            return name
        pipe = sys.stdin.buffer if name == "-" else copies.enter_context(open(name, "rb"))  # noqa: SIM115
        copy = copies.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        while chunk := pipe.read(CHUNK):
            copy.write(chunk)
            self._check_size(copy.tell())
        copy.flush()
        return copy.name

    def _measure(self) -> tuple[int, int, str]:
        """Return its bytes, lines and encoding. So a file over a limit is refused unparsed."""
        size = 0
        line_count = 0
        start = b""
        with self._open_bytes() as file:
            for chunk in unpacked_chunks(file):
                size += len(chunk)
                line_count += chunk.count(b"\n") or chunk.count(b"\r")
                self._check_size(size)
                if size > max(_ANY_RATIO_UP_TO_BYTES, _MAX_COMPRESSION_RATIO * file.tell()):
                    self.fail(
                        f"it unpacks to more than {_MAX_COMPRESSION_RATIO} times its size. "
                        "If it is the right file, unpack it first."
                    )
                start = start or chunk
        return size, line_count, encoding_of(start)

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            self.fail(f"it holds more than {MAX_FILE_BYTES >> 30} GiB. Export less at a time.")

    def _open_bytes(self) -> BinaryIO:
        if self._content is not None:
            return io.BytesIO(self._content)
        # By its descriptor, so that the content decides how it is unpacked, and not the name.
        return open(os.open(self._path, os.O_RDONLY), "rb")

    @contextlib.contextmanager
    def _open_text(self) -> Iterator[io.TextIOWrapper]:
        with self._open_bytes() as file:
            yield io.TextIOWrapper(unpacked(file), self._encoding, OR_WINDOWS, newline="")
