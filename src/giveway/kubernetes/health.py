"""Answering the kubelet's probes."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from giveway.protocol.errors import UserError


@contextlib.asynccontextmanager
async def answering_probes(
    address: tuple[str, int] | None, is_alive: Callable[[], bool]
) -> AsyncIterator[None]:
    """The answer comes from the loop that schedules, so a stuck one fails the probe.

    It does not rest on the API server: a restart would not mend that.
    """
    if address is None:
        yield
        return

    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="ok") if is_alive() else web.Response(status=503, text="failing")

    application = web.Application()
    application.router.add_get("/healthz", answer)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address[0] or None, address[1]).start()
        except OSError as error:
            raise UserError(f"--health: {error.strerror}. Name another address.") from None
        yield
    finally:
        await runner.cleanup()
