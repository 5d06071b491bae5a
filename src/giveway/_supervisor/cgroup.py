"""This module is the supervisor's use of the control group that the server has made for it."""

import contextlib
import os


def join(group: str) -> None:
    """Move this process into the group. Its descendants are then born there."""
    with open(f"{group}/cgroup.procs", "wb", buffering=0) as file:
        file.write(b"0")


def memory_in_use(group: str) -> int | None:
    """Return the group's bytes, without the cache of files. None if its memory is not counted."""
    counts = _read_counts(f"{group}/memory.stat")
    return counts[b"anon"] + counts[b"shmem"] if counts else None


def ran_out_of_memory(group: str) -> bool:
    """Return whether a process was killed at the group's own limit, and not at the machine's."""
    counts = _read_counts(f"{group}/memory.events")
    return bool(counts.get(b"oom") and counts.get(b"oom_kill"))


def remove(group: str) -> None:
    with contextlib.suppress(OSError):  # The server tries again.
        os.rmdir(group)


def _read_counts(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb") as file:
            return {name: int(count) for name, count in map(bytes.split, file)}
    except OSError:
        return {}
