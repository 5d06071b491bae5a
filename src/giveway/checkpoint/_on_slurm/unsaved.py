"""This module keeps a job from being requeued while one of its processes has yet to save.

The ranks of a framework's helper agree among themselves. Plain loops, and separate trainings that
run side by side, know nothing of each other. So each leaves a file in one folder until it has
saved. Only an empty folder can be removed, and only once, even on a network file system: whoever
removes it requeues the job.
"""

import contextlib
import errno
import os
import shutil
import socket
from pathlib import Path

from giveway.checkpoint._errors import warn


class Unsaved:
    """These are the processes of one attempt that poll for notice and have not given way."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{socket.gethostname()}-{os.getpid()}"
        self._has_joined = False

    def join(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._own.touch()
            self._has_joined = True
        except OSError as error:
            warn(
                f"cannot write in {self._folder.parent}: {error.strerror}. Set "
                "GIVEWAY_CHECKPOINT_DIR to a folder that all of the job's nodes can write."
            )

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self._own.unlink()

    def claim(self) -> bool | None:
        """Return whether this process is the one to requeue, or None until all have saved."""
        if not self._has_joined:
            return True
        try:
            self._folder.rmdir()
        except OSError as error:
            return None if error.errno == errno.ENOTEMPTY else error.errno != errno.ENOENT
        return True

    def abandon(self) -> None:
        """Stop everyone's wait for a process that will never save."""
        shutil.rmtree(self._folder, ignore_errors=True)
