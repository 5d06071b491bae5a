"""This module checks that a state folder is safe, and locks it so that only one server uses it."""

import fcntl
import os
import stat
import time

from giveway._protocol.errors import UserError
from giveway._protocol.home import Home

_RETRY_EVERY = 0.02


class AlreadyServing(UserError):
    """Another server holds the lock on the state folder."""

    def __init__(self, home: Home) -> None:
        super().__init__(f"a server is already running in {home.path}. 'giveway stop' stops it.")


def lock_state_folder(home: Home, *, shared: bool, timeout: float) -> None:
    """Create or check the folder, and lock it for as long as this process lives."""
    try:
        os.umask(0o022)  # Any parent folders that are created must let other users through.
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.umask(0o077)
        _check_ownership(home)
        mode = stat.S_IMODE(home.path.stat().st_mode) & ~(stat.S_IWGRP | stat.S_IWOTH)
        _acquire_lock(home, timeout)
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


def _check_ownership(home: Home) -> None:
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


def _acquire_lock(home: Home, timeout: float) -> None:
    lock = os.open(home.lock, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise AlreadyServing(home) from None
            time.sleep(_RETRY_EVERY)
