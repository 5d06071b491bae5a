"""The list of a checkpoint's files, by which it is known to be whole."""

import json
import os
import zlib

NAME = "giveway-checkpoint.json"
_FORMAT = 1
_CHUNK = 1 << 22


class NewerFormat(Exception):
    """A later release wrote it, so it is not damaged, and must not be passed over."""


def seal(folder: str) -> None:
    """List what has been written, and see that all of it is on the disk."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            files[os.path.relpath(path, folder)] = _measure(path)
            sync(path)
        sync(parent)
    if not files:
        raise ValueError("nothing was written to its folder")
    with open(os.path.join(folder, NAME), "w", encoding="ascii") as file:
        json.dump({"format": _FORMAT, "files": files}, file)
    sync(file.name)
    sync(folder)


def damage(folder: str) -> str | None:
    """What is wrong with a checkpoint. Trouble in reading it, such as a lack of rights, raises."""
    try:
        with open(os.path.join(folder, NAME), "rb") as file:
            manifest = json.load(file)
        if manifest["format"] > _FORMAT:
            raise NewerFormat
        files = dict(manifest["files"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return f"{NAME} is missing or unreadable"
    for name, expected in files.items():
        try:
            if _measure(os.path.join(folder, name)) != expected:
                return f"{name} is not as it was written"
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return f"{name} is missing"
    return None


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _measure(path: str) -> list[int]:
    """Its size and CRC-32."""
    size = crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return [size, crc]
