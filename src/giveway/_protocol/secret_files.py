"""This module reads a token, key or certificate from a file that may have no end."""

import errno
from pathlib import Path

_LARGEST_SECRET = 1 << 20


def read_secret(path: Path | str) -> bytes:
    """A token, key or certificate. Raises OSError."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST_SECRET + 1)
    if len(content) > _LARGEST_SECRET:
        raise OSError(errno.EFBIG, "larger than 1 MiB", str(path))
    return content
