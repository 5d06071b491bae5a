"""This module turns the bytes of a user's file into text: it unpacks them, and decodes them."""

import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

import chardet
from xopen import xopen

CHUNK = 1 << 20
# A few names are too little to tell one code page from another, so only Windows' usual one is here.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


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


def encoding_of(content: bytes) -> str:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    # It names none for what is not text, which the readers then refuse.
    return found["encoding"] or "utf-8"


def composed(text: str) -> str:
    """Normalise text, so that a name with accents is one name however it was typed."""
    return unicodedata.normalize("NFC", text)


def decode_text(content: bytes) -> str:
    return composed(content.decode(encoding_of(content), errors="replace"))
