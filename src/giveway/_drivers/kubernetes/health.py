"""This module answers the kubelet's liveness probe."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from giveway._service.listening import Address, listening


def answering_probes(
    address: Address | None, is_alive: Callable[[], bool]
) -> contextlib.AbstractAsyncContextManager[object]:
    """Serve /healthz from the event loop that schedules, so that a stuck loop fails the probe.

    The answer does not depend on the API server, as a restart would not bring that back.
    """

    async def answer(request: web.Request) -> web.Response:
        if is_alive():
            return web.Response(text="ok")
        return web.Response(status=503, text="failing")

    application = web.Application()
    application.router.add_get("/healthz", answer)
    return listening("--health", address, application)
