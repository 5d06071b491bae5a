"""Starting this machine's dashboard when it is first wanted, and keeping its token."""

import asyncio
import contextlib
import secrets

from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._service.monitoring import Monitoring, Sinks


class Dashboard:
    def __init__(
        self, home: Home, outlets: Sinks, overseer: Monitoring, cleanup: contextlib.AsyncExitStack
    ) -> None:
        self._home, self._outlets, self._overseer, self._cleanup = home, outlets, overseer, cleanup
        self._link: str | None = None
        self._starting = asyncio.Lock()

    async def link(self) -> str:
        async with self._starting:
            if self._link is None:
                token = self._token()
                serving = self._outlets.dashboard(self._overseer, token)
                self._link = f"{await self._cleanup.enter_async_context(serving)}/?token={token}"
        return self._link

    def _token(self) -> str:
        path = str(self._home.dashboard_token)
        token = (read_json(path) or {}).get("token")
        if not isinstance(token, str) or not token:
            token = secrets.token_urlsafe(24)
            with contextlib.suppress(OSError):
                write_json(path, {"token": token})
        return token
