"""Taking sole charge of a state folder."""

import fcntl
import os
import stat
import time

from giveway._protocol.errors import UserError
from giveway._protocol.home import Home

_LOOK_AGAIN_EVERY = 0.02


class AlreadyServing(UserError):
    def __init__(self, home: Home) -> None:
        super().__init__(f"a server is already running in {home.path}. 'giveway stop' stops it.")


def occupy(home: Home, *, shared: bool, patience: float) -> None:
    """Make the folder safe and lock it, for as long as this process lives."""
    try:
        os.umask(0o022)
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.umask(0o077)
        mode = _safe_mode(home)
        _lock(home, patience)
        home.path.chmod(mode | 0o011 if shared else mode)
        if shared:
            home.shared_marker.touch()
        else:
            home.shared_marker.unlink(missing_ok=True)
        home.socket.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot keep state in {home.path}: {error.strerror}. "
            "Set GIVEWAY_HOME to a folder that you can write to."
        ) from None


def _safe_mode(home: Home) -> int:
    """Whoever can write to the folder can have the server run anything as anyone."""
    found = home.path.stat()
    if found.st_uid != os.geteuid() and home.is_shared:
        raise UserError("this machine has a shared server, which root runs. Use 'giveway run'.")
    if found.st_uid != os.geteuid() or found.st_mode & stat.S_ISVTX:
        raise UserError(
            f"{home.path} is not yours alone. Set GIVEWAY_HOME to a new folder, or one of your own."
        )
    for path in (home.database, home.jobs, home.lock, home.options, home.accepted_policy):
        if os.path.lexists(path) and path.lstat().st_uid != os.geteuid():
            raise UserError(f"{path} belongs to another user. Remove it, or move GIVEWAY_HOME.")
    return stat.S_IMODE(found.st_mode) & ~0o022


def _lock(home: Home, patience: float) -> None:
    lock = os.open(home.lock, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    give_up = time.monotonic() + patience
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > give_up:
                raise AlreadyServing(home) from None
            time.sleep(_LOOK_AGAIN_EVERY)
