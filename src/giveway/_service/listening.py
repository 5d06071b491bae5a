"""This module serves HTTP on an address that a flag has named."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from giveway._protocol.errors import UserError

Address = tuple[str, int]


@contextlib.asynccontextmanager
async def listening(
    flag: str, address: Address | None, application: web.Application
) -> AsyncIterator[int]:
    """Yield the port, which the system picks if that is 0. With no address, nothing listens."""
    if address is None:
        yield 0
        return
    host, port = address
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            raise UserError(f"{flag}: {error.strerror}. Name another address.") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
