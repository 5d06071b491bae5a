"""This module serves HTTP on an address that a flag has named."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from giveway._protocol.errors import UserError

Address = tuple[str, int]


@contextlib.asynccontextmanager
async def listening(
    flag: str, address: Address | None, application: web.Application, preferred: int = 0
) -> AsyncIterator[int]:
    """Yield the port. With no address, nothing listens.

    Port 0 means `preferred` if that is free, or else one that the system picks.
    """
    if address is None:
        yield 0
        return
    host, port = address
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        for candidate in [port] if port else [preferred, 0]:
            try:
                await web.TCPSite(runner, host or None, candidate).start()
                break
            except OSError as error:
                if candidate == port:
                    raise UserError(f"{flag}: {error.strerror}. Name another address.") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
