"""This module makes a file for a secret that has to be handed over by descriptor or by path."""

import contextlib
import tempfile
from typing import IO

_IN_MEMORY = "/dev/shm"


def memory_file(content: bytes) -> IO[bytes]:
    """Return an open file that has no name, and is in memory if possible."""
    # conda's Pythons lack os.memfd_create.
    try:
        return _temporary_file(content, _IN_MEMORY)
    except OSError:  # It is missing, or data loaders have filled it.
        return _temporary_file(content, None)


def _temporary_file(content: bytes, folder: str | None) -> IO[bytes]:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
        file.write(content)
        file.seek(0)
        on_failure.pop_all()
    return file
