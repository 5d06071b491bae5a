"""The list of a checkpoint's files, by which it is known to be whole. Ranks share the reading."""

import errno
import json
import os
import stat
import zlib
from typing import Any

from giveway._protocol.quoting import one_line
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._ranks import FailedTogether, Ranks

NAME = "giveway-checkpoint.json"
NOT_SHARED = "the ranks do not all see the same files there. Give them one shared folder"

_FORMAT = 1
_CHUNK = 1 << 22
_LARGEST = 256 << 20
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def seal(folder: str, ranks: Ranks) -> None:
    """List what has been written, and see that all of it is on the disk."""
    ranks.any(False)
    # Over NFS, a rank may not see at once what another has written.
    seen_by: dict[str, list[int]] = {}
    for rank, names in enumerate(ranks.each(lambda: _names_in(folder))):
        for name in names:
            seen_by.setdefault(name, []).append(rank)
    if not seen_by:
        raise FailedTogether("nothing was written to its folder")
    own = [name for n, (name, by) in enumerate(seen_by.items()) if by[n % len(by)] == ranks.rank]
    shares = ranks.each(lambda: {name: _measure_synced(f"{folder}/{name}") for name in own})
    files = {name: measure for share in shares for name, measure in share.items()}
    ranks.first(lambda: _write(folder, files))


def _names_in(folder: str) -> list[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted({os.path.relpath(path, folder) for path in paths} - {NAME})


def _write(folder: str, files: dict[str, list[int]]) -> None:
    with open(os.path.join(folder, NAME), "w", encoding="ascii") as file:
        json.dump({"format": _FORMAT, "files": files}, file)
    sync(file.name)
    for parent, _, _ in os.walk(folder):
        sync(parent)


def damage(folder: str, ranks: Ranks) -> str | None:
    """What is wrong with a checkpoint. Trouble in reading it, such as a lack of rights, raises."""
    try:
        found = ranks.each(lambda: _damage(folder, slice(ranks.rank, None, ranks.size)))
        if found[0] or not any(found):
            return found[0]
        # It is set aside only on the word of the rank that would do so.
        if confirmed := ranks.first(lambda: _damage(folder, slice(None))):
            return confirmed
        raise FailedTogether(NOT_SHARED)
    except FailedTogether as error:
        raise CheckpointError(f"cannot read {folder}: {error}.") from error


def _damage(folder: str, share: slice) -> str | None:
    try:
        manifest = _read(os.path.join(folder, NAME))
        if manifest["format"] > _FORMAT:
            raise CheckpointError("it needs a later release of Giveway")
        files: list[tuple[str, Any]] = list(manifest["files"].items())
    except (*_MISSING, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        files = []
    if not files:
        return f"{NAME} is missing or unreadable"
    for name, expected in files[share]:
        try:
            if not _is_as_written(folder, name, expected):
                return f"{one_line(name)} is not as it was written"
        except (OSError, ValueError) as error:
            if isinstance(error, (*_MISSING, ValueError)) or error.errno == errno.ENAMETOOLONG:
                return f"{one_line(name)} is missing"
            raise
    return None


def _size_of(path: str) -> int | None:
    """None for a pipe or a device, whose reading may never end."""
    found = os.stat(path)
    return found.st_size if stat.S_ISREG(found.st_mode) else None


def _read(path: str) -> Any:
    if (size := _size_of(path)) is None or size > _LARGEST:
        raise ValueError("no manifest is like this")
    with open(path, "rb") as file:
        return json.load(file)


def _is_as_written(folder: str, name: str, expected: Any) -> bool:
    if os.path.isabs(name) or os.pardir in name.split(os.sep) or not isinstance(expected, list):
        return False
    size = _size_of(path := os.path.join(folder, name))
    return size is not None and [size] == expected[:1] and _measure(path) == expected


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot.
            raise
    finally:
        os.close(descriptor)


def _measure_synced(path: str) -> list[int]:
    sync(path)
    return _measure(path)


def _measure(path: str) -> list[int]:
    """Its size and CRC-32."""
    size = crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return [size, crc]
