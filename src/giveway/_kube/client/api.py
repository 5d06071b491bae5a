"""Requests to the API server."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
import msgspec

import giveway
from giveway._kube.client.credentials import CredentialError, Credentials
from giveway._protocol.errors import UserError

MERGE = "application/merge-patch+json"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"

_ANSWER_WITHIN = 65.0
_CONNECT_WITHIN = 10.0
_MOST_TRIES = 4
_LONGEST_PAUSE = 10.0
_RESTARTS_WITHIN = 30.0
_NO_ANSWER = 0
_LACKS_THE_RIGHT = re.compile(r"cannot \w+ resource")

WriteGuard = Callable[[], Awaitable[float]]
"""Waits until a write is allowed, and returns the seconds within which it must end."""


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_unanswered(self) -> bool:
        """The request may have taken effect, or may yet."""
        return self.status in (_NO_ANSWER, 502, 504)

    @property
    def is_disruption_budget(self) -> bool:
        return self.status == 429 and "disruption budget" in str(self)

    @property
    def is_transient(self) -> bool:
        """The server's trouble, and no verdict on the request."""
        return self.is_unanswered or (
            self.status in (401, 429, 503) and not self.is_disruption_budget
        )


class Api:
    def __init__(self, credentials: Credentials, guard: WriteGuard | None = None) -> None:
        """With no guard, it cannot write."""
        self._credentials, self._guard = credentials, guard
        self._unreachable_at = -math.inf
        self.address = credentials.config.server.server.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"User-Agent": f"giveway/{giveway.__version__}"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> "Api":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def explain(self, error: ApiError) -> UserError:
        mend = {
            _NO_ANSWER: "Check the kubeconfig, and that kubectl reaches the cluster.",
            401: "Check the kubeconfig's credentials.",
            403: "Grant that right, or use another account.",
        }.get(error.status, "")
        return UserError(f"{self.address}: {str(error).rstrip('.')}. {mend}".strip(), 69)

    async def get(
        self, path: str, query: dict[str, str] | None = None, within: float = _ANSWER_WITHIN
    ) -> bytes:
        return await self._call("GET", path, query or {}, None, {}, within)

    async def find(self, path: str, within: float = _ANSWER_WITHIN) -> dict[str, Any] | None:
        try:
            return msgspec.json.decode(await self.get(path, None, within), type=dict[str, Any])
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def send(self, method: str, path: str, body: object, **query: str) -> None:
        headers = {"Content-Type": "application/json"}
        await self._call(method, path, query, msgspec.json.encode(body), headers, None)

    async def create(self, path: str, body: object) -> bytes:
        headers = {"Content-Type": "application/json"}
        return await self._call("POST", path, {}, msgspec.json.encode(body), headers, None)

    async def patch(self, path: str, body: object, how: str = MERGE) -> None:
        await self._call("PATCH", path, {}, msgspec.json.encode(body), {"Content-Type": how}, None)

    async def stream(
        self, path: str, within: float, **query: str
    ) -> AsyncGenerator[list[bytes], None]:
        """The lines of a long response, as they come."""
        async with self._request("GET", path, query, None, {}, within) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                yield lines

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: bytes | None,
        headers: dict[str, str],
        within: float | None,
    ) -> bytes:
        tries = 0
        while True:
            try:
                async with self._request(method, path, query, body, headers, within) as response:
                    return await response.read()
            except _TryAgain as error:
                if (tries := tries + 1) == _MOST_TRIES:
                    raise
                await asyncio.sleep(error.after)

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: bytes | None,
        headers: dict[str, str],
        within: float | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        server = self._credentials.config.server
        try:
            proof = await self._credentials.auth_info()
            if within is None:
                assert self._guard, "this connection is for reading"
                within = await self._guard()
                query = query | {"timeout": f"{within:.1f}s"}
            async with self._session.request(
                method,
                self.address + path,
                params=query,
                data=body,
                headers=headers | proof.headers,
                ssl=proof.tls,
                server_hostname=server.tls_server_name,
                proxy=server.proxy_url,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=within + 1, sock_connect=_CONNECT_WITHIN),
            ) as response:
                if response.status == 401:
                    self._credentials.invalidate(proof)
                if response.status >= 300:
                    restarting = time.monotonic() - self._unreachable_at < _RESTARTS_WITHIN
                    raise await _failure(response, restarting)
                yield response
        except (aiohttp.ClientError, OSError, ValueError, CredentialError) as error:
            self._unreachable_at = time.monotonic()
            raise ApiError(_NO_ANSWER, str(error) or "no answer came in time") from None


class _TryAgain(ApiError):
    after = 0.0


async def _failure(response: aiohttp.ClientResponse, restarting: bool) -> ApiError:
    content = await response.read()
    try:
        message = str(msgspec.json.decode(content, type=dict[str, Any])["message"])
    except (msgspec.MsgspecError, KeyError):
        message = " ".join(content.decode(errors="replace").split())[:300] or str(response.reason)
    error = ApiError(response.status, message)
    # A server that is starting denies every right until it has read the roles.
    denied = response.status == 403 and _LACKS_THE_RIGHT.search(message)
    if not denied and (response.status not in (401, 429) or error.is_disruption_budget):
        return error
    again = _TryAgain(503 if denied and restarting else response.status, message)
    asked = response.headers.get("Retry-After", "")
    again.after = min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0.5
    return again
