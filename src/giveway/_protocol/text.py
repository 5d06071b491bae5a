"""This module decodes text files in the encodings that editors and spreadsheets save."""

import codecs
import unicodedata

GZIP = b"\x1f\x8b"
OR_WINDOWS = "giveway-cp1252"
"""The handler of errors by which a byte that is not UTF-8 is read as Windows wrote it."""


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error(OR_WINDOWS, _as_windows)


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:4]]
    if zeros in ([False, True] * 2, [True, False] * 2):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8-sig"


def composed(text: str) -> str:
    """Normalise text, so that a name with accents is one name however it was typed."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def decode_text(content: bytes) -> str:
    return composed(content.decode(encoding_of(content), errors=OR_WINDOWS))
