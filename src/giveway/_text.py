"""This module turns the bytes of a user's file into text: it unpacks them, and decodes them."""

import codecs
import json
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

from xopen import xopen

CHUNK = 1 << 20
OR_WINDOWS = "giveway-cp1252"
"""The handler of decoding errors by which a byte that is not UTF-8 is read as Windows-1252.

A detector such as chardet names one encoding for a whole file. So a single byte that was pasted
from Windows would garble every accent in a file that is otherwise UTF-8.
"""


class DamagedError(ValueError):
    """A compressed file could not be unpacked."""


def unpacked(file: BinaryIO) -> BinaryIO:
    """Return a file's content, whether it is plain or packed with gzip, bzip2, xz or zstd."""
    return xopen(file, "rb", threads=0)


def unpacked_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's content in pieces, so that the caller can stop at its limit."""
    content = unpacked(file)
    try:
        while chunk := content.read(CHUNK):
            yield chunk
    except Exception as error:  # Each decompressor has an error class of its own.
        if getattr(error, "errno", None):
            raise
        raise DamagedError("this compressed file is damaged or cut short. Copy it again.") from None


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error(OR_WINDOWS, _as_windows)


def encoding_of(start: bytes) -> str:
    """Return UTF-8, UTF-16 or UTF-32. JSON's rule suits any text that begins with plain letters."""
    return json.detect_encoding(start)


def composed(text: str) -> str:
    """Normalise text, so that a name with accents is one name however it was typed."""
    return unicodedata.normalize("NFC", text)


def decode_text(content: bytes) -> str:
    return composed(content.decode(encoding_of(content), OR_WINDOWS))
