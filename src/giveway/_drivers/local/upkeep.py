"""This module listens on the server's socket, and puts back what is removed from its folder.

People make room on a disk, and programs tidy old files away, while a server is running.
"""

import asyncio
import contextlib
import logging
import os
import socket

from giveway._drivers.local.api.handler import RequestHandler
from giveway._drivers.local.driver import LocalDriver
from giveway._protocol import sockets
from giveway._protocol.client import LARGEST_REQUEST, PUT_BACK_EVERY
from giveway._protocol.run_files import write_json
from giveway._service.home_lock import AlreadyServing, HomeLock
from giveway._store.database import FileState
from giveway._store.ledger.connection import Ledger

log = logging.getLogger(__name__)

_LEDGER_TIMEOUT = 4.0


class Upkeep:
    """This keeps the socket, the lock and the databases in place, or else ends the server."""

    def __init__(
        self,
        driver: LocalDriver,
        lock: HomeLock,
        handler: RequestHandler,
        remembered: dict[str, object],
        *,
        shared: bool,
    ) -> None:
        self._driver = driver
        self._home = driver.home
        self._lock = lock
        self._handler = handler
        self._remembered = remembered
        self._shared = shared
        self._server: asyncio.Server | None = None
        self._socket_inode: int | None = None
        self.loss: str | None = None
        """Why the state folder is no longer this server's, which must then stop."""

    async def listen(self) -> None:
        self._home.socket.unlink(missing_ok=True)
        listener = sockets.listen(str(self._home.socket), 0o666 if self._shared else 0o600)
        self._socket_inode = self._inode_of_socket()
        if self._server:
            self._server.close()
        self._server = await asyncio.start_unix_server(
            self._handler.serve, sock=listener, limit=LARGEST_REQUEST, backlog=socket.SOMAXCONN
        )

    async def run(self, stopping: asyncio.Event) -> None:
        """Look after the folder until the server is to stop. Then close the socket."""
        while not (stopping.is_set() or self.loss):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), PUT_BACK_EVERY)
            await self._check()
        if self._inode_of_socket() == self._socket_inode:
            with contextlib.suppress(OSError):
                self._home.socket.unlink()
        if self._server:
            self._server.close()

    async def _check(self) -> None:
        try:
            self.loss = await self._put_back()
        except OSError as error:
            problem = f"a file is missing from {self._home.path}, and cannot be put back: {error}."
            if not self._driver.home_problem:
                log.error("%s", problem)
            self._driver.home_problem = problem
        else:
            self._driver.home_problem = None

    async def _put_back(self) -> str | None:
        """Put back what is missing. If the folder is lost to this server, return how."""
        home = self._home
        if not self._lock.has_its_folder():
            return f"{home.path} has been removed or moved"
        if not self._lock.is_intact():
            try:
                self._lock.renew()
            except AlreadyServing:
                return f"{home.lock} was removed, and another server has taken over"
        if self._shared and not home.is_shared:
            home.shared_marker.touch()
        if self._inode_of_socket() != self._socket_inode:
            log.warning("%s was removed, and is being put back", home.socket)
            await self.listen()
        if self._driver.journal.store.put_back() is FileState.REPLACED:
            return f"{home.database} has been replaced by another file"
        if self._remembered and not home.options.exists():
            write_json(str(home.options), self._remembered)
        if not home.accepted_policy.exists():
            self._driver.save_policy(self._driver.loop.policy_file)
        with contextlib.suppress(TimeoutError):  # The ledger's thread may be busy with a report.
            asking = self._driver.monitoring.ledger_writer.ask(Ledger.put_back)
            await asyncio.wait_for(asking, _LEDGER_TIMEOUT)
        return None

    def _inode_of_socket(self) -> int | None:
        try:
            return os.lstat(self._home.socket).st_ino
        except OSError:
            return None
