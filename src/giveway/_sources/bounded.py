"""Reading the whole of something that may have no end."""

import errno
from pathlib import Path

import aiohttp

_LARGEST_SECRET = 1 << 20


async def body_of(response: aiohttp.ClientResponse, most: int) -> bytes | None:
    """None once it passes `most` bytes, counted after any unpacking."""
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        if (size := size + len(piece)) > most:
            return None
        pieces.append(piece)
    return b"".join(pieces)


def secret_in(path: Path | str) -> bytes:
    """A token, key or certificate. Raises OSError."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST_SECRET + 1)
    if len(content) > _LARGEST_SECRET:
        raise OSError(errno.EFBIG, "larger than 1 MiB", str(path))
    return content
