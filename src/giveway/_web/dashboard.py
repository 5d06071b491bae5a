"""The dashboard's routes, and who is let in. Every route only reads."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from giveway._policy.prices import Prices
from giveway._protocol.errors import UserError
from giveway._service.listening import Address, listening
from giveway._service.monitoring import Monitoring
from giveway._web.history import history_of
from giveway._web.pages import ASSETS
from giveway._web.view_model import scene_of

_FILES = {
    "/": ("dashboard.html", "text/html"),
    **{f"/{name}.css": (f"{name}.css", "text/css") for name in ("base", "dashboard")},
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("dashboard", "map", "chart", "show")
    },
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; "
        "frame-ancestors 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_SCENE_LASTS, _HISTORY_LASTS = 1.0, 3.0
_REST_FOR_EACH_SECOND_OF_WORK = 20


class _Shared:
    """One answer for all who ask within a while, so that no crowd takes the scheduler's time."""

    def __init__(self, make: Callable[[], Awaitable[object]], lasts: float) -> None:
        self._make, self._lasts = make, lasts
        self._body, self._stale_at, self._making = b"", 0.0, asyncio.Lock()

    async def answer(self, request: web.Request) -> web.Response:
        async with self._making:
            if (began := time.monotonic()) >= self._stale_at:
                try:
                    self._body = msgspec.json.encode(await self._make())
                except UserError as error:
                    raise web.HTTPServiceUnavailable(text=str(error)) from None
                rest = (time.monotonic() - began) * _REST_FOR_EACH_SECOND_OF_WORK
                self._stale_at = began + max(self._lasts, rest)
        response = web.Response(body=self._body, content_type="application/json")
        response.enable_compression()
        return response


class _Door:
    def __init__(self, token: str, names: Collection[str]) -> None:
        self._token, self._names = token, {"localhost", *(name.lower() for name in names)}
        # Cookies do not tell ports apart, and two dashboards may be open on one host.
        self._cookie = f"giveway-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    def _is_ours(self, request: web.Request) -> bool:
        """Another site can point its own name at this address, but cannot pass for an address."""
        try:
            host = (request.url.host or "") if "Host" in request.headers else ""
            return host in self._names or ipaddress.ip_address(host) is not None
        except ValueError:
            return False

    def _fits(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self._token.encode())

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_ours(request):
            raise web.HTTPMisdirectedRequest(text="Unknown host. Name it with --dashboard-host.\n")
        if request.path == "/" and self._fits(request.query.get("token", "")):
            # So that the token does not stay in the address bar.
            response = web.Response(status=303, headers={"Location": "./"})
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="Lax")
            return response
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (self._fits(bearer) or self._fits(request.cookies.get(self._cookie, ""))):
            raise web.HTTPUnauthorized(
                text="This needs its token. 'giveway dashboard' prints the link.\n"
            )
        return await handler(request)


async def _file(request: web.Request) -> web.Response:
    name, kind = _FILES[request.path]
    return web.Response(text=(ASSETS / name).read_text(encoding="utf-8"), content_type=kind)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@contextlib.asynccontextmanager
async def serving_dashboard(
    address: Address, names: Collection[str], overseer: Monitoring, token: str
) -> AsyncIterator[str]:
    """Gives its URL."""

    async def scene() -> object:
        return scene_of(overseer)

    async def history() -> object:
        books, now = overseer.ledger_writer, overseer.clock.now()
        if books.problem or books.written_at is None:
            raise UserError(books.problem or "The ledger is being opened.")
        prices = Prices.of_policy(overseer.engine.policy)
        return await books.ask(
            partial(history_of, now=now, written_at=books.all_written_at, prices=prices)
        )

    host = address[0]
    application = web.Application(middlewares=[_Door(token, [host, *names]).guard])
    application.on_response_prepare.append(_add_headers)
    application.add_routes([web.get(path, _file) for path in _FILES])
    application.router.add_get("/scene.json", _Shared(scene, _SCENE_LASTS).answer)
    application.router.add_get("/history.json", _Shared(history, _HISTORY_LASTS).answer)
    async with listening("--dashboard", address, application) as port:
        shown = next(iter(names), "127.0.0.1" if host in ("0.0.0.0", "::") else host)
        yield f"http://{f'[{shown}]' if ':' in shown else shown}:{port}"
