"""This module has the dashboard's routes and its access control. Every route only reads."""

import asyncio
import contextlib
import gzip
import hashlib
import hmac
import ipaddress
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from giveway._protocol.errors import UserError
from giveway._service.lazy_dashboard import port_of
from giveway._service.listening import Address, listening
from giveway._service.monitoring import Monitoring
from giveway._web import refusals
from giveway._web.history import read_history
from giveway._web.jobs.preemptions import latest_preemptions
from giveway._web.jobs.routes import BadQuery, JobRoutes
from giveway._web.month_costs import MonthCosts
from giveway._web.over_time.views import ViewsOverTime
from giveway._web.pages import ASSETS
from giveway._web.view_model import build_overview, build_scene

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_STYLES = ("base", "dashboard", "shell", "vendor/uPlot.min", "chart", "fleet")
"""These style sheets are served as one, since nothing is painted until all have come."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; "
        "frame-ancestors 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_COOKIE_LASTS = 90 * 86400
_SCENE_TTL = 1.0
_HISTORY_TTL = 3.0
_TTL_PER_SECOND_OF_WORK = 50
_LONGEST_TTL_FOR_WORK = 30.0
"""The process's CPU time includes what else it did while an answer waited for the ledger."""
_SHORTEST_COMPRESSED = 2000


class _CachedJson:
    """This is a response that is cached, so that many viewers cost the scheduler as much as one."""

    def __init__(
        self,
        build: Callable[[], Awaitable[object]],
        ttl: float,
        ttl_per_second_of_work: float = _TTL_PER_SECOND_OF_WORK,
    ) -> None:
        self._build = build
        self._ttl = ttl
        self._ttl_per_second_of_work = ttl_per_second_of_work
        self._body = b""
        self._compressed: bytes | None = None
        self._tag = ""
        self._stale_at = 0.0
        self._lock = asyncio.Lock()

    async def respond(self, request: web.Request) -> web.Response:
        async with self._lock:
            began = time.monotonic()
            if began >= self._stale_at:
                cpu_before = time.process_time()
                try:
                    self._keep(msgspec.json.encode(await self._build()))
                except UserError as error:
                    raise web.HTTPServiceUnavailable(text=str(error)) from None
                worked = time.process_time() - cpu_before
                for_work = min(worked * self._ttl_per_second_of_work, _LONGEST_TTL_FOR_WORK)
                # A slow database costs no CPU time here, but must get a rest as long as it took.
                took = time.monotonic() - began
                self._stale_at = began + max(self._ttl, for_work, 2 * took)
        headers = {"ETag": self._tag}
        if request.headers.get("If-None-Match") == self._tag:
            return web.Response(status=304, headers=headers)
        body = self._body
        if self._compressed and "gzip" in request.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = self._compressed, "gzip"
        return web.Response(body=body, content_type="application/json", headers=headers)

    def _keep(self, body: bytes) -> None:
        self._body = body
        is_long = len(body) >= _SHORTEST_COMPRESSED
        self._compressed = gzip.compress(body, compresslevel=1) if is_long else None
        self._tag = f'W/"{hashlib.sha256(body).hexdigest()[:16]}"'


async def _answer(
    build: Callable[[Mapping[str, str]], Awaitable[object]], request: web.Request
) -> web.Response:
    """Answer a request whose query says what it wants."""
    try:
        body = msgspec.json.encode(await build(request.query))
    except BadQuery as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except UserError as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from None
    return web.Response(body=body, content_type="application/json")


class _AccessControl:
    """This middleware admits a request only if it names a known host and has the token."""

    def __init__(self, token: str, names: Collection[str]) -> None:
        self._token = token
        self._names = {"localhost", *(name.lower() for name in names)}
        # Cookies do not tell ports apart, and two dashboards may be open on one host.
        self._cookie = f"giveway-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    def _is_known_host(self, request: web.Request) -> bool:
        """Guard against DNS rebinding. Another site can point its name here, but not be an IP."""
        if "Host" not in request.headers:
            return False
        try:
            host = request.url.host or ""
            return host in self._names or ipaddress.ip_address(host) is not None
        except ValueError:
            return False

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self._token.encode())

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_known_host(request):
            return refusals.unknown_host(request)
        if request.path == "/" and self._is_token(refusals.token_in(request)):
            # The redirect takes the token out of the address bar.
            response = web.Response(status=303, headers={"Location": "./"})
            response.set_cookie(
                self._cookie, self._token, max_age=_COOKIE_LASTS, httponly=True, samesite="Lax"
            )
            return response
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (self._is_token(bearer) or self._is_token(request.cookies.get(self._cookie, ""))):
            return refusals.needs_token(request)
        return await handler(request)


def _files() -> dict[str, list[Path]]:
    """Return the assets by their routes. The other pages' templates are not among them."""
    found = [*ASSETS.rglob("*.js"), *ASSETS.glob("views/*.html")]
    return {
        **{f"/{path.relative_to(ASSETS)}": [path] for path in found},
        "/styles.css": [ASSETS / f"{name}.css" for name in _STYLES],
        "/": [ASSETS / "dashboard.html"],
    }


async def _serve_files(paths: list[Path], request: web.Request) -> web.Response:
    body = b"\n".join(path.read_bytes() for path in paths)
    return web.Response(body=body, content_type=_CONTENT_TYPES[paths[0].suffix], charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


@contextlib.asynccontextmanager
async def serving_dashboard(
    address: Address, names: Collection[str], monitoring: Monitoring, token: str
) -> AsyncIterator[str]:
    """Serve the dashboard while the context lasts, and yield its URL."""
    host, _ = address
    with dashboard_application([host, *names], monitoring, token) as application:
        async with listening("--dashboard", address, application, port_of(token)) as port:
            yield f"http://{_host_in_url(host, names)}:{port}"


@contextlib.contextmanager
def dashboard_application(
    hosts: Collection[str], monitoring: Monitoring, token: str
) -> Iterator[web.Application]:
    """Yield the application with all its routes, which may be served while the context lasts."""

    async def pulse() -> object:
        info = monitoring.driver_info
        return {"title": info.title, "problems": info.problems()}

    async def overview() -> object:
        return build_overview(monitoring)

    async def scene() -> object:
        return build_scene(monitoring)

    application = web.Application(middlewares=[_AccessControl(token, hosts).guard])
    application.on_response_prepare.append(_add_headers)
    jobs = JobRoutes(monitoring)
    routes: dict[str, Handler] = {
        **{route: partial(_serve_files, paths) for route, paths in _files().items()},
        "/pulse.json": _CachedJson(pulse, _SCENE_TTL).respond,
        "/jobs.json": partial(_answer, jobs.page),
        "/job.json": partial(_answer, jobs.one),
        "/preemptions.json": _CachedJson(
            partial(latest_preemptions, monitoring), _HISTORY_TTL
        ).respond,
        "/overview.json": _CachedJson(overview, _SCENE_TTL).respond,
        # A month's totals change slowly, and deserve less of the server's time.
        "/costs.json": _CachedJson(
            MonthCosts(monitoring).report, _HISTORY_TTL, 10 * _TTL_PER_SECOND_OF_WORK
        ).respond,
        "/scene.json": _CachedJson(scene, _SCENE_TTL).respond,
        "/history.json": _CachedJson(partial(read_history, monitoring), _HISTORY_TTL).respond,
        **{
            route: _CachedJson(build, _HISTORY_TTL).respond
            for route, build in ViewsOverTime(monitoring).routes().items()
        },
    }
    application.add_routes([web.get(route, handler) for route, handler in routes.items()])
    with contextlib.closing(jobs):
        yield application


def _host_in_url(listening_on: str, names: Collection[str]) -> str:
    if names:
        host = next(iter(names))
    elif listening_on in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    else:
        host = listening_on
    return f"[{host}]" if ":" in host else host
