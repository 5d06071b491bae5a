"""Text files as editors and spreadsheets save them."""

import codecs
import unicodedata


def decode_text(content: bytes) -> str:
    """Accents are composed, so that a name is one name however its file was typed."""
    return unicodedata.normalize("NFC", _decode(content))


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
