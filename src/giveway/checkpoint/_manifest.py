"""A manifest lists a checkpoint's files, each with its size and CRC-32.

It is written last, and so shows that the checkpoint is whole. The ranks share the reading.
"""

import errno
import json
import os
import stat
import zlib
from typing import Any

from giveway._protocol.quoting import one_line
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._ranks import CollectiveError, Ranks

NAME = "giveway-checkpoint.json"
NOT_SHARED = "the ranks do not all see the same files there. Give them one shared folder"

_FORMAT = 1
_CHUNK = 1 << 22
_MAX_MANIFEST_BYTES = 256 << 20
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def write(folder: str, ranks: Ranks) -> None:
    """Sync all that the ranks have written to a folder, and then write its manifest."""
    ranks.barrier()
    # Over NFS, a rank may not see at once what another has written.
    seen_by: dict[str, list[int]] = {}
    for rank, names in enumerate(ranks.run_on_all(lambda: _names_in(folder))):
        for name in names:
            seen_by.setdefault(name, []).append(rank)
    if not seen_by:
        raise CollectiveError("nothing was written to its folder")
    # The ranks that can see a file take turns at such files.
    own_names = [
        name
        for index, (name, readers) in enumerate(seen_by.items())
        if readers[index % len(readers)] == ranks.rank
    ]
    shares = ranks.run_on_all(
        lambda: {name: _sync_and_checksum(f"{folder}/{name}") for name in own_names}
    )
    files = {name: checksum for share in shares for name, checksum in share.items()}
    ranks.run_on_first(lambda: _write_file(folder, files))


def _names_in(folder: str) -> list[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted({os.path.relpath(path, folder) for path in paths} - {NAME})


def _write_file(folder: str, files: dict[str, list[int]]) -> None:
    with open(os.path.join(folder, NAME), "w", encoding="ascii") as file:
        json.dump({"format": _FORMAT, "files": files}, file)
    sync(file.name)
    for parent, _, _ in os.walk(folder):
        sync(parent)


def find_damage(folder: str, ranks: Ranks) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is whole.

    Trouble in reading it, such as a lack of rights, is not damage, and raises CheckpointError.
    """
    own_share = slice(ranks.rank, None, ranks.size)
    try:
        by_rank = ranks.run_on_all(lambda: _check_files(folder, own_share))
        if by_rank[0] or not any(by_rank):
            return by_rank[0]
        # Rank 0 is the one that would set it aside, so it has to see the damage for itself.
        if confirmed := ranks.run_on_first(lambda: _check_files(folder, slice(None))):
            return confirmed
        raise CollectiveError(NOT_SHARED)
    except CollectiveError as error:
        raise CheckpointError(f"cannot read {folder}: {error}.") from error


def _check_files(folder: str, share: slice) -> str | None:
    try:
        manifest = _read_file(os.path.join(folder, NAME))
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


def _regular_file_size(path: str) -> int | None:
    """Return None for a pipe or a device, whose reading may never end."""
    status = os.stat(path)
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _read_file(path: str) -> Any:
    size = _regular_file_size(path)
    if size is None or size > _MAX_MANIFEST_BYTES:
        raise ValueError("this cannot be a manifest")
    with open(path, "rb") as file:
        return json.load(file)


def _is_as_written(folder: str, name: str, expected: Any) -> bool:
    if os.path.isabs(name) or os.pardir in name.split(os.sep) or not isinstance(expected, list):
        return False
    path = os.path.join(folder, name)
    size = _regular_file_size(path)
    # The size is compared first, so that a file of the wrong size is never read.
    return size is not None and [size] == expected[:1] and _checksum(path) == expected


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot.
            raise
    finally:
        os.close(descriptor)


def _sync_and_checksum(path: str) -> list[int]:
    sync(path)
    return _checksum(path)


def _checksum(path: str) -> list[int]:
    """Return a file's size and CRC-32."""
    size = 0
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return [size, crc]
