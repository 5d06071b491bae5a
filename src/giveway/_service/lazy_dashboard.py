"""This module starts a server's dashboard when it is first wanted, and keeps its token."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
from urllib.parse import urlsplit

from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._service.monitoring import Monitoring, Sinks

log = logging.getLogger(__name__)

_PORTS = range(20_000, 29_000)
"""These lie above those that jobs are given, and below 29500 and those that the kernel picks."""
_TOKENS_TRIED = 20


def port_of(token: str) -> int:
    """Return a token's port. Like the token, it outlives a restart and is each server's own."""
    digest = hashlib.sha256(f"port {token}".encode()).digest()
    return _PORTS[int.from_bytes(digest[:4]) % len(_PORTS)]


class LazyDashboard:
    """This dashboard opens no port until its link is asked for. It closes with `cleanup`."""

    def __init__(
        self, home: Home, sinks: Sinks, monitoring: Monitoring, cleanup: contextlib.AsyncExitStack
    ) -> None:
        self._home = home
        self._sinks = sinks
        self._monitoring = monitoring
        self._cleanup = cleanup
        self._link: str | None = None
        self._starting = asyncio.Lock()

    @property
    def was_open(self) -> bool:
        """Whether an earlier server had it open, so that pages may be waiting for it."""
        return self._home.dashboard_token.exists()

    async def link(self) -> str:
        """Return the dashboard's address with its token, starting it if need be."""
        async with self._starting:
            if self._link is None:
                self._link = await self._open()
        return self._link

    async def _open(self) -> str:
        """Open pages send the token to whoever holds its port, so a token goes with its port."""
        path = str(self._home.dashboard_token)
        saved = (read_json(path) or {}).get("token")
        for number in range(_TOKENS_TRIED):
            is_kept = number == 0 and isinstance(saved, str) and saved != ""
            token = str(saved) if is_kept else secrets.token_urlsafe(24)
            async with contextlib.AsyncExitStack() as serving:
                dashboard = self._sinks.dashboard(self._monitoring, token)
                address = await serving.enter_async_context(dashboard)
                if self._sinks.dashboard_port or urlsplit(address).port == port_of(token):
                    if not is_kept:
                        with contextlib.suppress(OSError):
                            write_json(path, {"token": token})
                    self._cleanup.push_async_exit(serving.pop_all())
                    return f"{address}/?token={token}"
            if is_kept:
                log.warning(
                    "another program has the dashboard's port, %s, and may have been sent its "
                    "token. Both are changed: 'giveway dashboard' prints the new link.",
                    port_of(token),
                )
        raise UserError("the dashboard finds no free port. Name one with 'serve --dashboard'.")
