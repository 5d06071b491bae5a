"""This module carries a call to a pod and its outcome back, where the two share no files.

The call is a variable of the pod's, and the outcome is some lines of its log. Those bear a random
mark, so that no text which the function happens to print is ever loaded as a pickle.
"""

import base64
import contextlib
import io
import secrets
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from giveway._backends.outcome_lines import WORKER, pattern_of, prefix_of
from giveway.jobs._errors import JobError

VARIABLE = "GIVEWAY_CALL"

_MAX_CALL_BYTES = 90 << 10
"""Linux starts no program with a variable of over 128 KiB, and base64 adds a third."""
_MAX_OUTCOME_BYTES = 1 << 20
"""A kubelet starts a new log after 10 MiB, and serves only the latest."""
_LINE_LENGTH = 4000
"""A pipe takes a line of this length in one piece, whoever else writes to it."""


def new_command() -> list[str]:
    return [*WORKER, secrets.token_hex(8)]


def pack_call(content: bytes) -> str:
    packed = zlib.compress(content)
    if len(packed) > _MAX_CALL_BYTES:
        raise JobError(
            f"on Kubernetes a call may have {_MAX_CALL_BYTES >> 10} KiB once it is compressed, and "
            f"this one has {len(packed) >> 10:,}. Put large arguments on a volume, and pass paths."
        )
    return base64.b64encode(packed).decode()


def unpack(text: str | bytes) -> BinaryIO:
    return io.BytesIO(zlib.decompress(base64.b64decode(text)))


@contextlib.contextmanager
def write_lines(log: BinaryIO, mark: str) -> Iterator[BinaryIO]:
    """Yield a file, whose content is then printed to the log. An empty line of it ends it."""
    content = io.BytesIO()
    yield content
    packed = zlib.compress(content.getvalue())
    if len(packed) > _MAX_OUTCOME_BYTES:
        raise OSError(
            f"it has {len(packed) >> 10:,} KiB compressed, and {_MAX_OUTCOME_BYTES >> 10:,} can "
            "come back from a pod. Write it to a volume, and return its path"
        )
    text = base64.b64encode(packed)
    for start in range(0, len(text) + _LINE_LENGTH, _LINE_LENGTH):
        log.write(prefix_of(mark) + text[start : start + _LINE_LENGTH] + b"\n")


def outcome_in(output: bytes, mark: str) -> BinaryIO | None:
    """Return the outcome in an attempt's output, or None if it is not there whole."""
    *pieces, last = pattern_of(mark).findall(output) or [None]
    if last != b"":
        return None
    try:
        return unpack(b"".join(pieces))
    except (ValueError, zlib.error):
        return None
