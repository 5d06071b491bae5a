"""This module defines the one error that users see without a traceback."""

from collections.abc import Iterable

# These exit codes are EX_TEMPFAIL and EX_NOPERM of sysexits.h.
TRY_AGAIN = 75
NOT_ALLOWED = 77


class UserError(Exception):
    """This is an error that the user can fix. Its message says where it is, and what to do."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else all of them."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[close[0]]}'?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "None is defined."
