"""This module tells whether a job's script has changed since the job was submitted.

A job runs its script as that is when it starts, which may be days after its submission.
"""

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence

_SUFFIXES = (".py", ".sh", ".bash", ".sbatch", ".slurm", ".R", ".jl", ".ipynb")
_LARGEST_SCRIPT = 1 << 20
_MOST_SCRIPTS = 8


def fingerprints(command: Sequence[str], folder: str) -> dict[str, int]:
    """Return a checksum for each script that a command names, by its path."""
    named = [word for word in command if word.endswith(_SUFFIXES)]
    named += [command[0]] if "/" in command[0] else []
    paths = (os.path.normpath(os.path.join(folder, word)) for word in named[:_MOST_SCRIPTS])
    return {path: checksum for path in paths if (checksum := _checksum(path)) is not None}


def changed_scripts(submitted: Mapping[str, int]) -> Iterator[str]:
    """Yield the paths whose files no longer have these checksums."""
    return (path for path, checksum in submitted.items() if _checksum(path) != checksum)


def _checksum(path: str) -> int | None:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_SCRIPT:
            return None
        with open(path, "rb") as file:
            return zlib.crc32(file.read())
    except (OSError, ValueError):
        return None
