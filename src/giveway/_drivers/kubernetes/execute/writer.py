"""Writes that can wait for the binds and evictions: conditions, Events and amended records."""

import asyncio
import contextlib
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator
from datetime import UTC, datetime

from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.translate.keys import SCHEDULER_NAME

log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]

_WORKERS = 4
_YIELD_FOR = 0.5
_TRY_AGAIN_AFTER = 1.0
_MOST_WAITING_EVENTS = 20_000
_LONGEST_MESSAGE = 1000
_MOOT = (404, 409, 422)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Writer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: dict[Hashable, Write] = {}
        self._events: dict[Hashable, Write] = {}
        self._work, self._quiet = asyncio.Event(), asyncio.Event()
        self._quiet.set()
        self._urgent = 0
        self.refusal: str | None = None

    @contextlib.contextmanager
    def giving_way(self) -> Iterator[None]:
        """While any of these is open, waiting writes go at a trickle."""
        self._urgent += 1
        self._quiet.clear()
        try:
            yield
        finally:
            self._urgent -= 1
            if not self._urgent:
                self._quiet.set()

    def soon(self, key: Hashable, write: Write) -> None:
        """A write replaces one with the same key that is still waiting."""
        self._waiting[key] = write
        self._work.set()

    def event(
        self, pod: Pod, reason: str, message: str, *, warning: bool = False, once: bool = False
    ) -> None:
        """One that is to be said `once` is not repeated by the next leader either."""
        if len(self._events) >= _MOST_WAITING_EVENTS:
            return
        meta, at = pod.metadata, timestamp()
        unique = f"{meta.uid} {reason} {message}".encode() if once else os.urandom(8)
        name = f"{meta.name[:230].rstrip('.-')}.{hashlib.sha256(unique).hexdigest()[:16]}"

        def write() -> Awaitable[None]:
            subject = {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid}
            body = {
                "metadata": {"name": name},
                "involvedObject": {"apiVersion": "v1", "kind": "Pod", **subject},
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message[:_LONGEST_MESSAGE],
                "source": {"component": SCHEDULER_NAME},
                "firstTimestamp": at,
                "lastTimestamp": at,
                "count": 1,
            }
            return self._api.send("POST", f"/api/v1/namespaces/{meta.namespace}/events", body)

        self._events[name] = write
        self._work.set()

    async def run(self) -> None:
        await asyncio.gather(*(self._serve() for _ in range(_WORKERS)))

    async def _serve(self) -> None:
        while True:
            await self._work.wait()
            if not self._quiet.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._quiet.wait(), _YIELD_FOR)
            queue = self._waiting or self._events
            if not queue:
                self._work.clear()
                continue
            key = next(iter(queue))
            write = queue.pop(key)
            try:
                await write()
            except ApiError as error:
                if error.is_transient:
                    queue.setdefault(key, write)
                    self._work.set()
                    await asyncio.sleep(_TRY_AGAIN_AFTER)
                elif error.status not in _MOOT and "being terminated" not in str(error):
                    self._note(str(error))

    def _note(self, refusal: str) -> None:
        if refusal != self.refusal:
            log.warning("a write was refused: %s", refusal)
        self.refusal = refusal
