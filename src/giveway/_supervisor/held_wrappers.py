"""This module keeps a script from going on when its training has given way.

In `python train.py | tee log; rm -r scratch`, the shell cannot tell giving way from finishing.
"""

import os
import signal

from giveway._supervisor import programs
from giveway._supervisor.exits import ExitWatch
from giveway._supervisor.tree import Process, read_tree

_LONGEST_PID = 10


class HeldWrappers:
    """These are the shells and the like above a process that polls for notice, while paused."""

    def __init__(self, watcher: Process, ancestors: list[Process]) -> None:
        self.watcher = ExitWatch(watcher)
        self._ancestors = ancestors
        for process in filter(programs.can_be_paused, ancestors):
            process.send(signal.SIGSTOP)

    def release(self) -> None:
        # `script` and `su` pause themselves when their shell is paused.
        for process in self._ancestors:
            process.send(signal.SIGCONT)


def hold_wrappers(watching_file: str) -> HeldWrappers | None:
    """Pause the wrappers of the process that the file names, if it names one of the job's."""
    try:
        with open(
            os.open(watching_file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"
        ) as file:
            pid = int(file.read(_LONGEST_PID) or b"")
    except (OSError, ValueError):
        return None
    processes = read_tree().descendants()
    watcher = next((process for process in processes if process.pid == pid), None)
    if watcher is None or watcher.wait_status is not None:
        return None
    return HeldWrappers(watcher, [each for each in processes if watcher in each.descendants()])
