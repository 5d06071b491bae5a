"""Answering the kubelet's probes."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from giveway._service.listening import Address, listening


def answering_probes(
    address: Address | None, is_alive: Callable[[], bool]
) -> contextlib.AbstractAsyncContextManager[object]:
    """The answer comes from the loop that schedules, so a stuck one fails the probe.

    It does not rest on the API server: a restart would not mend that.
    """

    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="ok") if is_alive() else web.Response(status=503, text="failing")

    application = web.Application()
    application.router.add_get("/healthz", answer)
    return listening("--health", address, application)
