"""This module makes the writes that can wait: pods' conditions, Events and updated records."""

import asyncio
import contextlib
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator
from datetime import UTC, datetime

from giveway._drivers.kubernetes.owner_events import KubeEvent, OwnerEvents, Subject
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.translate.keys import SCHEDULER_NAME

log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]

_WORKERS = 4
_YIELD_FOR = 0.5
_FOLLOW_UP_WITHIN = 0.2
"""The bind for which victims were evicted tends to follow within this time."""
_RETRY_AFTER = 1.0
_MAX_QUEUED_EVENTS = 20_000
_MAX_MESSAGE_LENGTH = 1000
_MAX_NAME_PREFIX = 230
_OBJECT_GONE_OR_CHANGED = (404, 409, 422)


def timestamp() -> str:
    """Return the present time as the API server writes it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class BackgroundWriter:
    """This is a queue of writes that yields to binds and evictions. Events are written last."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._updates: dict[Hashable, Write] = {}
        self._events: dict[Hashable, Write] = {}
        self._owner_events = OwnerEvents(self._enqueue_event)
        self._has_work = asyncio.Event()
        self._urgent_writes = 0
        self._nothing_urgent = asyncio.Event()
        self._nothing_urgent.set()
        self._last_refusal: str | None = None

    @contextlib.contextmanager
    def urgent_write(self) -> Iterator[None]:
        """Slow the queue to a trickle while the caller makes a write of its own."""
        self._urgent_writes += 1
        self._nothing_urgent.clear()
        try:
            yield
        finally:
            self._urgent_writes -= 1
            if not self._urgent_writes:
                self._nothing_urgent.set()

    async def wait_for_lull(self, at_most: float) -> None:
        """Wait out a burst of binds and evictions, before doing other work that can be put off."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                while self._urgent_writes:
                    await self._nothing_urgent.wait()
                    await asyncio.sleep(_FOLLOW_UP_WITHIN)

    def enqueue(self, key: Hashable, write: Write) -> None:
        """Queue a write. It replaces any write with the same key that is still waiting."""
        self._updates[key] = write
        self._has_work.set()

    def event(
        self,
        about: Pod | KubeNode,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        once: bool = False,
    ) -> None:
        """Queue an Event on a node, or on a pod and its controller.

        With `once`, not even the next leader repeats it.
        """
        metadata = about.metadata
        kind = "Pod" if isinstance(about, Pod) else "Node"
        subject = Subject("v1", kind, metadata.namespace, metadata.name, metadata.uid)
        event = KubeEvent(subject, reason, message, timestamp(), warning, once)
        self._enqueue_event(event)
        if isinstance(about, Pod) and about.spec.scheduler_name == SCHEDULER_NAME:
            self._owner_events.add(about, event)

    def event_once(
        self, about: Subject, reason: str, message: str, *, warning: bool = False
    ) -> None:
        """Queue an Event on any object. Not even the next leader repeats it."""
        self._enqueue_event(KubeEvent(about, reason, message, timestamp(), warning, True))

    def _enqueue_event(self, event: KubeEvent) -> None:
        if len(self._events) >= _MAX_QUEUED_EVENTS:
            return
        about = event.about
        namespace = about.namespace or "default"  # That is where kubectl looks for a node's.
        # The API server refuses a second Event with the same name.
        words = f"{about.uid} {event.reason} {event.message}"
        identity = words.encode() if event.once else os.urandom(8)
        prefix = about.name[:_MAX_NAME_PREFIX].rstrip(".-")
        name = f"{prefix}.{hashlib.sha256(identity).hexdigest()[:16]}"

        def write() -> Awaitable[None]:
            body = {
                "metadata": {"name": name},
                "involvedObject": {
                    "apiVersion": about.api_version,
                    "kind": about.kind,
                    "namespace": about.namespace,
                    "name": about.name,
                    "uid": about.uid,
                },
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message[:_MAX_MESSAGE_LENGTH],
                "source": {"component": SCHEDULER_NAME},
                "firstTimestamp": event.happened_at,
                "lastTimestamp": event.happened_at,
                "count": 1,
            }
            return self._api.send("POST", f"/api/v1/namespaces/{namespace}/events", body)

        if not self._events:
            # Written at once, the Events about victims would compete with their preemptor's bind.
            asyncio.get_running_loop().call_later(_FOLLOW_UP_WITHIN, self._has_work.set)
        self._events[name] = write

    def advise(self, pod: Pod, *messages: str) -> None:
        """Tell a pod's owner, once, what looks wrong in its manifest."""
        for message in messages:
            self.event(pod, "Advice", message, warning=True, once=True)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(_WORKERS)))

    async def _work(self) -> None:
        while True:
            await self._has_work.wait()
            if not self._nothing_urgent.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._nothing_urgent.wait(), _YIELD_FOR)
            if queue := self._updates or self._events:
                await self._write_oldest(queue)
            else:
                self._has_work.clear()

    async def _write_oldest(self, queue: dict[Hashable, Write]) -> None:
        key = next(iter(queue))
        write = queue.pop(key)
        try:
            await write()
        except ApiError as error:
            if error.is_transient:
                queue.setdefault(key, write)
                self._has_work.set()
                await asyncio.sleep(_RETRY_AFTER)
            elif not _is_obsolete(error) and str(error) != self._last_refusal:
                log.warning("a write was refused: %s", error)
                self._last_refusal = str(error)


def _is_obsolete(error: ApiError) -> bool:
    """Say whether a write failed only because its object or its namespace has changed or gone."""
    return error.status in _OBJECT_GONE_OR_CHANGED or "being terminated" in str(error)
