"""This module keeps the files through which a function goes to its job, and its result comes back.

They are pickles, and loading a pickle runs code. So they stay in the user's own folder, where the
server never looks, and a file that anyone else could have written is refused.
"""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from giveway.jobs._errors import JobError

# A waiting job's command outlasts an upgrade, so this module's name must not change.
_WORKER = ["-P", "-m", "giveway.jobs._worker"]
_OTHERS_CAN_WRITE = stat.S_IWGRP | stat.S_IWOTH


class CallFolder:
    """A CallFolder holds one call, and the outcome of each attempt at it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.call = path / "call"

    @classmethod
    def create(cls, prefix: str) -> Self:
        root = _root()
        for folder in (root.parent, root):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(Path(tempfile.mkdtemp(prefix=prefix, dir=root)))

    @classmethod
    def of_command(cls, command: Sequence[str]) -> Self | None:
        """Return the folder of the call that a job's command runs, if it runs one."""
        return cls(Path(command[-1])) if list(command[1:-1]) == _WORKER else None

    @classmethod
    def older_than(cls, seconds: float, prefix: str) -> list[Self]:
        """Return this user's folders in which nothing has been written for so long."""
        old = []
        for path in _root().glob(f"{prefix}*"):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                if path.lstat().st_mtime < time.time() - seconds:
                    old.append(cls(path))
        return old

    @property
    def command(self) -> list[str]:
        return [sys.executable, *_WORKER, str(self.path)]

    def outcome(self, job_id: str, attempt: int) -> Path:
        """Each attempt has its own file, so that one which is killed leaves no older outcome."""
        return self.path / f"outcome-{job_id}-{attempt}"

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    # Machines often share their home folders, and each knows only which of its own jobs are left.
    return Path(state, "giveway-calls", os.uname().nodename).absolute()


@contextlib.contextmanager
def write_private(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that only this user can read. It appears at `path` whole, or not at all."""
    descriptor, partial = tempfile.mkstemp(prefix="partial-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            # On a file system that has no owners, this fails now and not after the job's wait.
            _check_private(path, os.fstat(descriptor))
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def open_private(path: Path) -> BinaryIO:
    """Open a file that nobody but this user can have written, or put there."""
    # The checks are made on what has been opened, so nothing can be swapped in after them.
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check_private(path.parent, os.fstat(folder))
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
    finally:
        os.close(folder)
    try:
        _check_private(path, os.fstat(descriptor))
        return open(descriptor, "rb")
    except BaseException:
        os.close(descriptor)
        raise


def _check_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        problem = f"belongs to user id {status.st_uid}"
    elif status.st_mode & _OTHERS_CAN_WRITE:
        problem = "can be written by other users"
    else:
        return
    raise JobError(f"{path} {problem}, so it is not trusted: loading a pickle can run any code.")
