"""This module opens Unix sockets at paths of any length, and says who is at the other end."""

import os
import socket
import struct
from collections.abc import Callable


def _call_with_short_path(function: Callable[[str], None], path: str) -> None:
    # An address holds 107 bytes at most, and a folder's descriptor is a short name for it.
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        function(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        _call_with_short_path(connection.connect, path)
    except OSError:
        connection.close()
        raise
    return connection


def listen(path: str, mode: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    umask = os.umask(0o777 & ~mode)
    try:
        _call_with_short_path(listener.bind, path)
    finally:
        os.umask(umask)
    listener.listen(socket.SOMAXCONN)
    return listener


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """Return the process, user and group ids of the other end, as the kernel vouches for them."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, gid = struct.unpack("iII", packed)
    return pid, uid, gid
