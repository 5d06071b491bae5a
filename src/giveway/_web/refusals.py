"""This module tells someone whom the dashboard refuses what to do. It repeats nothing they sent."""

from functools import cache

from aiohttp import web

from giveway._web.pages import environment

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; "
    "frame-ancestors 'none'; form-action 'self'"
)


def unknown_host(request: web.Request) -> web.Response:
    return _refusal(request, 421, "host", "Unknown host. Name it with --dashboard-host.\n")


def needs_token(request: web.Request) -> web.Response:
    cause = "wrong" if "token" in request.query else "missing"
    line = "This needs its token. 'giveway dashboard' prints the link.\n"
    return _refusal(request, 401, cause, line)


def token_in(request: web.Request) -> str:
    """Return the token in an address. The page's form also takes the whole link that has it."""
    return request.query.get("token", "").rpartition("token=")[2].partition("#")[0].strip()


def _refusal(request: web.Request, status: int, cause: str, line: str) -> web.Response:
    """Answer a browser with a page, and a program with one line."""
    if request.path != "/" or "text/html" not in request.headers.get("Accept", ""):
        return web.Response(status=status, text=line)
    headers = {"Content-Security-Policy": _POLICY}
    return web.Response(status=status, text=_page(cause), content_type="text/html", headers=headers)


@cache
def _page(cause: str) -> str:
    return environment().get_template("refusal.html").render(cause=cause)
