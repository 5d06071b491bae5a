"""This module checks that a state folder is safe, and locks it so that only one server uses it."""

import fcntl
import os
import stat
import time
from pathlib import Path

from giveway._protocol.errors import UserError
from giveway._protocol.home import Home

_RETRY_EVERY = 0.02
_RENEW_WITHIN = 0.5
"""A client holds the lock for a moment, to see whether a server does."""


class AlreadyServing(UserError):
    """Another server holds the lock on the state folder."""

    def __init__(self, home: Home) -> None:
        super().__init__(f"a server is already running in {home.path}. 'giveway stop' stops it.")


class HomeLock:
    """This is a server's hold on its state folder."""

    def __init__(self, home: Home, timeout: float) -> None:
        self._home = home
        self._folder = os.open(home.path, os.O_PATH)
        self._lock = _acquire_lock(home, timeout)

    def is_intact(self) -> bool:
        return _is_at(self._lock, self._home.lock)

    def has_its_folder(self) -> bool:
        return _is_at(self._folder, self._home.path)

    def renew(self) -> None:
        """Lock a new file in place of one that was removed. Another server may have been first."""
        lock = _acquire_lock(self._home, _RENEW_WITHIN)
        os.close(self._lock)
        self._lock = lock


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def lock_state_folder(home: Home, *, shared: bool, timeout: float) -> HomeLock:
    """Create or check the folder, and lock it for as long as this process lives."""
    try:
        os.umask(0o022)  # Any parent folders that are created must let other users through.
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.umask(0o077)
        check_ownership(home)
        mode = stat.S_IMODE(home.path.stat().st_mode) & ~(stat.S_IWGRP | stat.S_IWOTH)
        lock = HomeLock(home, timeout)
        if shared:
            home.path.chmod(mode | stat.S_IXGRP | stat.S_IXOTH)
            home.shared_marker.touch()
        else:
            home.path.chmod(mode)
            home.shared_marker.unlink(missing_ok=True)
        home.socket.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot keep state in {home.path}: {error.strerror}. "
            "Set GIVEWAY_HOME to a folder that you can write to."
        ) from None
    return lock


def check_ownership(home: Home) -> None:
    """Refuse another's folder, since whoever can write to it can run anything as anyone."""
    folder = home.path.stat()
    is_ours = folder.st_uid == os.geteuid()
    if not is_ours and home.is_shared:
        raise UserError("this machine has a shared server, which root runs. Use 'giveway run'.")
    # The sticky bit marks a folder that is meant for everyone, such as /tmp.
    if not is_ours or folder.st_mode & stat.S_ISVTX:
        raise UserError(
            f"{home.path} belongs to another user, or is shared with others. "
            "Set GIVEWAY_HOME to a new folder, or one of your own."
        )
    for path in (home.database, home.jobs, home.lock, home.options, home.accepted_policy):
        if os.path.lexists(path) and path.lstat().st_uid != os.geteuid():
            raise UserError(f"{path} belongs to another user. Remove it, or move GIVEWAY_HOME.")


def _acquire_lock(home: Home, timeout: float) -> int:
    lock = os.open(home.lock, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(lock)
                raise AlreadyServing(home) from None
            time.sleep(_RETRY_EVERY)
