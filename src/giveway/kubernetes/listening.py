"""Answering requests: the kubelet's probes, and the reports of pods."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from giveway.protocol.errors import UserError
from giveway.protocol.save_report import LONGEST

Address = tuple[str, int]


@contextlib.asynccontextmanager
async def listening(
    flag: str, address: Address | None, routes: Iterable[web.RouteDef]
) -> AsyncIterator[None]:
    if address is None:
        yield
        return
    application = web.Application(client_max_size=LONGEST)
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address[0] or None, address[1]).start()
        except OSError as error:
            raise UserError(f"{flag}: {error.strerror}. Name another address.") from None
        yield
    finally:
        await runner.cleanup()


def answering_probes(
    address: Address | None, is_alive: Callable[[], bool]
) -> contextlib.AbstractAsyncContextManager[None]:
    """The answer comes from the loop that schedules, so a stuck one fails the probe.

    It does not rest on the API server: a restart would not mend that.
    """

    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="ok") if is_alive() else web.Response(status=503, text="failing")

    return listening("--health", address, [web.get("/healthz", answer)])
