"""Reading the whole of something that may have no end."""

import aiohttp


async def read_body(response: aiohttp.ClientResponse, most: int) -> bytes | None:
    """None once it passes `most` bytes, counted after any unpacking."""
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        if (size := size + len(piece)) > most:
            return None
        pieces.append(piece)
    return b"".join(pieces)
