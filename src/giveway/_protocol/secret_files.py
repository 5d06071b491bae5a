"""This module reads a token, key or certificate from a file that may have no end."""

import errno
from pathlib import Path

_MAX_SECRET_BYTES = 1 << 20


def read_secret(path: Path | str) -> bytes:
    """Return the file's content. Raise OSError if it is unreadable or too large."""
    with open(path, "rb") as file:
        content = file.read(_MAX_SECRET_BYTES + 1)
    if len(content) > _MAX_SECRET_BYTES:
        raise OSError(errno.EFBIG, "larger than 1 MiB", str(path))
    return content
