"""This module starts a server's dashboard when it is first wanted, and keeps its token."""

import asyncio
import contextlib
import secrets

from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._service.monitoring import Monitoring, Sinks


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
                token = self._load_or_create_token()
                dashboard = self._sinks.dashboard(self._monitoring, token)
                address = await self._cleanup.enter_async_context(dashboard)
                self._link = f"{address}/?token={token}"
        return self._link

    def _load_or_create_token(self) -> str:
        path = str(self._home.dashboard_token)
        saved = read_json(path) or {}
        token = saved.get("token")
        if not isinstance(token, str) or not token:
            token = secrets.token_urlsafe(24)
            with contextlib.suppress(OSError):
                write_json(path, {"token": token})
        return token
