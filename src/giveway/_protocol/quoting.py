"""This module makes untrusted text safe to show, in a message or in a spreadsheet."""

_MAX_LINE_LENGTH = 600


def quoted(text: str) -> str:
    """Return a user's value in quotes, escaped and shortened."""
    return repr(text if len(text) <= 63 else f"{text[:60]}...")


def one_line(message: str) -> str:
    """Return a message as one printable line.

    A long one loses its middle, since the start says where the fault is and the end what to do.
    """
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in _elide(message))
    return _elide(escaped)


def with_full_stop(text: str) -> str:
    """End a sentence of another's, unless it has its end, as a question does."""
    return text if text.endswith((".", "?")) else f"{text}."


def spreadsheet_cell(cell: object) -> object:
    """Keep a spreadsheet from running text that starts like a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def _elide(text: str) -> str:
    half = _MAX_LINE_LENGTH // 2 - 2
    return text if len(text) <= _MAX_LINE_LENGTH else f"{text[:half]}...{text[-half:]}"
