"""Outside text in a message, which has to stay one short line that a terminal only shows."""

_LONGEST_LINE = 600


def quoted(text: str) -> str:
    """A user's value, fit to show to others."""
    return repr(text if len(text) <= 63 else f"{text[:60]}...")


def one_line(message: str) -> str:
    """A long one loses its middle, since the place is at the start and the mend at the end."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in _cut(message))
    return _cut(shown)


def _cut(text: str) -> str:
    half = _LONGEST_LINE // 2 - 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]}...{text[-half:]}"
