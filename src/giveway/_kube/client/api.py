"""This module sends requests to the API server, and sorts its errors by what they mean."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import aiohttp
import msgspec

import giveway
from giveway._kube.client.credentials import CredentialError, Credentials
from giveway._protocol.errors import UserError
from giveway._protocol.http_proxy import describe_route, proxy_for

MERGE = "application/merge-patch+json"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_JSON = "application/json"
_PROTOBUF = "application/vnd.kubernetes.protobuf"

MAX_IN_FLIGHT = 32
"""How many writes of one sort to send at once. Each needs a connection, and so a TLS handshake."""

_KEEP_ALIVE = 50.0
"""How long an idle connection is kept. Load balancers tend to drop one after a minute."""
_READ_TIMEOUT = 65.0
_CONNECT_TIMEOUT = 10.0
_MAX_TRIES = 4
_DEFAULT_RETRY_DELAY = 0.5
_MAX_RETRY_DELAY = 10.0
_RESTART_WINDOW = 30.0
"""For this long after a server was unreachable, it is taken to be starting."""
_NO_ANSWER = 0
"""The status of an error for which no response came."""
_RBAC_DENIAL = re.compile(r"cannot \w+ resource")
# The API server answers 500 to any error that it has no status for, and etcd's are among those.
# These are the ones that come before anything is written.
_REFUSAL_AS_500 = re.compile(r"failed calling webhook|admission webhook|PodDisruptionBudget")

WriteGuard = Callable[[], Awaitable[float]]
"""A guard waits until a write is allowed, and returns the seconds within which it must end."""


class ApiError(Exception):
    """The API server refused a request, or did not answer it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_unanswered(self) -> bool:
        """Whether the outcome is unknown: the request may have taken effect, or may yet."""
        if self.status == 500:
            return not _REFUSAL_AS_500.search(str(self))
        return self.status in (_NO_ANSWER, 502, 504)

    @property
    def is_throttled(self) -> bool:
        return self.status == 429 and not self.is_disruption_budget

    @property
    def is_disruption_budget(self) -> bool:
        return self.status == 429 and "disruption budget" in str(self)

    @property
    def is_denied_by_rbac(self) -> bool:
        return self.status == 403 and _RBAC_DENIAL.search(str(self)) is not None

    @property
    def is_transient(self) -> bool:
        """Whether the fault is the server's, so that the same request may succeed later."""
        return self.is_unanswered or self.is_throttled or self.status in (401, 503)


class _RetryableError(ApiError):
    """This error is worth another try, after `delay` seconds."""

    def __init__(self, status: int, message: str, delay: float) -> None:
        super().__init__(status, message)
        self.delay = delay


class _Request(NamedTuple):
    """This is one request, which may be sent several times."""

    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes | None = None
    timeout: float | None = None
    """None for a write, whose timeout comes from the guard."""


class Api:
    """An Api is a connection to one API server. Without a guard, it can only read."""

    def __init__(
        self,
        credentials: Credentials,
        guard: WriteGuard | None = None,
        *,
        retries_denials: bool = True,
    ) -> None:
        """A client that asks for much that it may not have does without `retries_denials`."""
        self._retries_denials = retries_denials
        self.address = credentials.config.server.server.rstrip("/")
        self._proxy = proxy_for(self.address, credentials.config.server.proxy_url)
        self._credentials = credentials
        self._guard = guard
        self._unreachable_at = -math.inf
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            headers={"User-Agent": f"giveway/{giveway.__version__}"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> "Api":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def explain(self, error: ApiError) -> UserError:
        """Return the error as a message that tells the user what to do."""
        advice = {
            _NO_ANSWER: "Check the kubeconfig, and that kubectl reaches the cluster.",
            401: "Check the kubeconfig's credentials.",
            403: "Grant that right, or use another account.",
        }.get(error.status, "")
        route = self.address + describe_route(self._proxy)
        return UserError(f"{route}: {str(error).rstrip('.')}. {advice}".strip(), 69)

    async def get(
        self, path: str, query: dict[str, str] | None = None, timeout: float = _READ_TIMEOUT
    ) -> bytes:
        return await self._call(_Request("GET", path, query or {}, headers={}, timeout=timeout))

    async def find(self, path: str, timeout: float = _READ_TIMEOUT) -> dict[str, Any] | None:
        """Return the object at a path, or None if there is none."""
        try:
            return msgspec.json.decode(await self.get(path, None, timeout), type=dict[str, Any])
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def send(self, method: str, path: str, body: object, **query: str) -> None:
        await self._write(method, path, query, body, _JSON)

    async def create(self, path: str, body: object, **query: str) -> bytes:
        """Post an object, and return the server's version of it."""
        return await self._write("POST", path, query, body, _JSON)

    async def patch(self, path: str, body: object, patch_type: str = MERGE, **query: str) -> None:
        await self._write("PATCH", path, query, body, patch_type)

    async def amend(self, path: str, body: object) -> bytes:
        """Patch an object, and return the server's version of it."""
        return await self._write("PATCH", path, {}, body, MERGE)

    async def rewrite(self, path: str, change: Callable[[bytes], bytes]) -> bytes:
        """Change an object in protobuf, and return the server's version of it in JSON."""
        accept = {"Accept": _PROTOBUF}
        encoded = await self._call(_Request("GET", path, {}, accept, timeout=_READ_TIMEOUT))
        if encoded.startswith(b"{"):
            raise ApiError(406, "it has to be written in protobuf, and a proxy answers in JSON")
        headers = {"Content-Type": _PROTOBUF, "Accept": _JSON}
        return await self._call(_Request("PUT", path, {}, headers, change(encoded)))

    async def stream(
        self,
        path: str,
        timeout: float,
        on_rest: Callable[[bytes], None] | None = None,
        /,
        **query: str,
    ) -> AsyncGenerator[list[bytes], None]:
        """Yield the lines of a long response in batches, as they arrive.

        The first batch is empty, and means that the server has accepted the request.
        If the response does not end with a line end, `on_rest` is given what follows the last.
        """
        request = _Request("GET", path, query, headers={}, timeout=timeout)
        async with self._open(request) as response:
            yield []
            partial_line = b""
            async for chunk in response.content.iter_any():
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                yield lines
            if partial_line and on_rest:
                on_rest(partial_line)

    async def _write(
        self, method: str, path: str, query: dict[str, str], body: object, content_type: str
    ) -> bytes:
        headers = {"Content-Type": content_type}
        return await self._call(_Request(method, path, query, headers, msgspec.json.encode(body)))

    async def _call(self, request: _Request) -> bytes:
        """Send a request, again if its error is worth that, and return the response's body."""
        tries = 0
        while True:
            try:
                async with self._open(request) as response:
                    return await response.read()
            except _RetryableError as error:
                tries += 1
                if tries == _MAX_TRIES or (error.status == 403 and not self._retries_denials):
                    raise
                await asyncio.sleep(error.delay)

    @contextlib.asynccontextmanager
    async def _open(self, request: _Request) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request once. Any failure is an ApiError, even while the body is being read."""
        server = self._credentials.config.server
        query = request.query
        timeout = request.timeout
        try:
            auth = await self._credentials.auth_info()
            if timeout is None:
                assert self._guard, "this connection is for reading"
                timeout = await self._guard()
                query = query | {"timeout": f"{timeout:.1f}s"}
            async with self._session.request(
                request.method,
                self.address + request.path,
                params=query,
                data=request.body,
                headers=[*request.headers.items(), *auth.headers],
                ssl=auth.tls,
                server_hostname=server.tls_server_name,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout + 1, sock_connect=_CONNECT_TIMEOUT),
            ) as response:
                if response.status == 401:
                    self._credentials.invalidate(auth)
                if response.status >= 300:
                    is_starting = time.monotonic() - self._unreachable_at < _RESTART_WINDOW
                    raise await _error_of(response, is_starting)
                yield response
        except aiohttp.ClientHttpProxyError as error:
            # Its own text would quote the proxy's URL, which may hold a password.
            raise ApiError(
                _NO_ANSWER, f"the proxy answers {error.status} {error.message}"
            ) from None
        except (aiohttp.ClientError, OSError, ValueError, CredentialError) as error:
            self._unreachable_at = time.monotonic()
            raise ApiError(_NO_ANSWER, str(error) or "no answer came in time") from None


async def _error_of(response: aiohttp.ClientResponse, is_starting: bool) -> ApiError:
    status = response.status
    content = await response.read()
    try:
        message = str(msgspec.json.decode(content, type=dict[str, Any])["message"])
    except (msgspec.MsgspecError, KeyError):
        message = " ".join(content.decode(errors="replace").split())[:300] or str(response.reason)

    retry_after = response.headers.get("Retry-After", "")
    delay = _DEFAULT_RETRY_DELAY
    if retry_after.isdecimal():
        delay = min(float(retry_after), _MAX_RETRY_DELAY)

    # A server that is starting denies every right until it has read the roles.
    if status == 403 and _RBAC_DENIAL.search(message):
        return _RetryableError(503 if is_starting else status, message, delay)
    error = ApiError(status, message)
    # Whoever sent a write has to know that it may have landed, so only reads are repeated here.
    if status == 401 or error.is_throttled or (error.is_transient and response.method == "GET"):
        return _RetryableError(status, message, delay)
    return error
