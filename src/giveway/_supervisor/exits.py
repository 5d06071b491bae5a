"""This module learns how a process ended, though it is not the supervisor's own child."""

import contextlib
import fcntl
import os
import sys

from giveway._supervisor.tree import Process

# These describe the PIDFD_GET_INFO request of linux/pidfd.h, and its struct.
_GET_INFO = 0xC040FF0B
_INFO_SIZE = 64
_INFO_EXIT = 1 << 3
_MASK = slice(0, 8)
_EXIT_CODE = slice(60, 64)


class ExitWatch:
    """An ExitWatch follows one process until it has ended."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.wait_status: int | None = None
        """How it ended. Before Linux 6.15, this stays None if its parent collected it first."""
        self._has_ended = False
        self._pidfd: int | None = None
        with contextlib.suppress(AttributeError, OSError):  # An old kernel or Python has none.
            self._pidfd = os.pidfd_open(process.pid)

    def has_ended(self) -> bool:
        if self._has_ended:
            return True
        now = self.process.again()
        if now and now.wait_status is None:
            return False
        self._has_ended = True
        if self.wait_status is None:
            self.wait_status = now.wait_status if now else self._ask_the_kernel()
        if self._pidfd is not None:
            os.close(self._pidfd)
        return True

    def _ask_the_kernel(self) -> int | None:
        if self._pidfd is None:
            return None
        info = bytearray(_INFO_SIZE)
        info[_MASK] = _INFO_EXIT.to_bytes(8, sys.byteorder)
        try:
            fcntl.ioctl(self._pidfd, _GET_INFO, info)
        except OSError:
            return None
        if not int.from_bytes(info[_MASK], sys.byteorder) & _INFO_EXIT:
            return None
        return int.from_bytes(info[_EXIT_CODE], sys.byteorder)
