"""This module keeps a copy of a cluster's objects up to date, by listing and then watching."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, field

from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import LAST_APPLIED, Object

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)
ObjectKey = tuple[Kind[Any], str, str]
"""A kind, a namespace and a name. Either of the last two may be WILDCARD, which stands for all."""

WILDCARD = "*"

_PAGE_SIZE = 500
_MIN_WATCH_SECONDS = 120
_MAX_WATCH_SECONDS = 240
_WATCH_OVERRUN = 15
"""How long past its own timeout a watch may stay open before it is taken for dead."""
_MIN_BACKOFF = 0.1
_MAX_BACKOFF = 3.0
_THROTTLED_PAUSE = 2.0
_REDISCOVERY_INTERVAL = 60.0


class ListPage(Struct):
    """This is one page of a list, whose items are not decoded yet."""

    metadata: dict[str, Any] = {}
    items: list[Raw] | None = None


class _WatchEvent(Struct):
    """This is one line of a watch."""

    type: str
    object: Raw = field(default_factory=Raw)


async def list_pages(api: Api, path: str, **selectors: str) -> AsyncIterator[ListPage]:
    query = {"limit": str(_PAGE_SIZE), **selectors}
    while True:
        page = msgspec.json.decode(await api.get(path, query), type=ListPage)
        yield page
        if not page.metadata.get("continue"):
            return
        query["continue"] = page.metadata["continue"]


class InformerCache:
    """An informer cache holds every object of some kinds, and notes which of them change.

    With no `api`, it follows no cluster, and holds only what is given to `store`.
    """

    def __init__(self, api: Api | None, kinds: Iterable[Kind[Any]]) -> None:
        self.changed = asyncio.Event()
        """This is set when an object changes or a kind catches up. The reader clears it."""
        self.errors: dict[Kind[Any], str] = {}
        """Why each kind that is failing cannot be read."""

        self.gone: dict[ObjectKey, Object] = {}
        """The last state of each object that went, among the changes that were last taken."""

        self._optional_api = api
        self._gone_since: dict[ObjectKey, Object] = {}
        # By kind, then namespace, then name.
        self._objects: dict[Kind[Any], dict[str, dict[str, Object]]] = {kind: {} for kind in kinds}
        # The previous state of each object that has changed since `take_changes`.
        self._changes: dict[ObjectKey, Object | None] = {}
        self._unsynced = set(self._objects)
        # The resource version from which each kind's next watch goes on.
        self._versions: dict[Kind[Any], str] = {}
        # Optional kinds that the cluster lacks, or that we may not list. Each is looked for
        # again from time to time, and at once when someone asks for one of its objects.
        self._unavailable: set[Kind[Any]] = set()
        self._requested = {kind: asyncio.Event() for kind in self._objects}

    @property
    def _api(self) -> Api:
        assert self._optional_api, "this cache follows no cluster"
        return self._optional_api

    @property
    def has_synced(self) -> bool:
        """Whether every kind is up to date, but for optional ones that cannot be read."""
        return not self._unsynced

    def is_current(self, kind: Kind[Any]) -> bool:
        """Say whether the cluster has a kind, and it has been listed and is being watched."""
        return not (kind in self._unsynced or kind in self._unavailable or kind in self.errors)

    def has_reached(self, kind: Kind[Any], version: str) -> bool:
        """Say whether the cache has taken in all that happened to a kind up to a version."""
        return int(self._versions.get(kind, 0)) >= int(version)

    def is_unavailable(self, kind: Kind[Any]) -> bool:
        """Say whether the cluster lacks an optional kind, or does not let us list it."""
        return kind in self._unavailable

    def get(self, kind: Kind[T], namespace: str, name: str) -> T | None:
        cached = self._objects[kind].get(namespace, {}).get(name)
        if cached is None and kind in self._unavailable:
            self._requested[kind].set()
        return cast(T | None, cached)

    def by_name(self, kind: Kind[T], namespace: str = "") -> Mapping[str, T]:
        """Return the objects of one namespace, or those of a kind that has no namespaces."""
        return cast(Mapping[str, T], self._objects[kind].get(namespace, {}))

    def all(self, kind: Kind[T]) -> Iterable[T]:
        """Return the objects of all namespaces."""
        return (
            cached
            for namespace in self._objects[kind]
            for cached in self.by_name(kind, namespace).values()
        )

    def take_changes(self) -> dict[ObjectKey, Object | None]:
        """Return each object that has changed since the last call, as it was at that call."""
        changes = self._changes
        self._changes = {}
        self.gone = self._gone_since
        self._gone_since = {}
        return changes

    def store(self, kind: Kind[Any], new: Object, *, gone: bool) -> None:
        """Add, replace or remove one object. One that could not be decoded counts as gone."""
        meta = new.metadata
        namespaces = self._objects[kind]
        by_name = namespaces.setdefault(meta.namespace, {})
        old = by_name.get(meta.name)
        if gone or not isinstance(new, kind.type):
            if last := new if isinstance(new, kind.type) else old:
                self._gone_since[kind, meta.namespace, meta.name] = last
            by_name.pop(meta.name, None)
            if not by_name:
                del namespaces[meta.namespace]
        else:
            if not kind.keeps_last_applied:
                meta.annotations.pop(LAST_APPLIED, None)
            if old is not None:
                # A write to a field that is not decoded is no change.
                old.metadata.resource_version = meta.resource_version
                if old == new:
                    return
            by_name[meta.name] = new
        self._changes.setdefault((kind, meta.namespace, meta.name), old)
        self.changed.set()

    async def run(self) -> None:
        """Follow the cluster until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for kind in self._objects:
                tasks.create_task(self._list_and_watch(kind))

    async def _list_and_watch(self, kind: Kind[Any]) -> None:
        """List again after any break, so that nothing is decided on a watch that lags."""
        backoff = _MIN_BACKOFF
        while True:
            started = time.monotonic()
            try:
                path, self._versions[kind] = await self._list(kind)
                self._mark_synced(kind)
                await self._keep_watching(kind, path)
            except (ApiError, msgspec.MsgspecError) as error:
                if time.monotonic() - started > _MAX_BACKOFF:
                    backoff = _MIN_BACKOFF
                await self._handle_failure(kind, error)
            await asyncio.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(backoff * 2, _MAX_BACKOFF)

    async def _keep_watching(self, kind: Kind[Any], path: str) -> None:
        """Watch until that fails. A server that is too busy for a watch is spared a new list."""
        while True:
            try:
                await self._watch(kind, path)
            except ApiError as error:
                if not error.is_throttled:
                    raise
                await self._handle_failure(kind, error)
                await asyncio.sleep(_THROTTLED_PAUSE * random.uniform(0.5, 1))

    def _mark_synced(self, kind: Kind[Any]) -> None:
        if self.errors.pop(kind, None):
            log.info("reading %s again", kind)
        self._unsynced.discard(kind)
        self._unavailable.discard(kind)
        self.changed.set()

    async def _handle_failure(self, kind: Kind[Any], error: Exception) -> None:
        status = error.status if isinstance(error, ApiError) else None
        is_expired = status == 410  # This is routine, and only calls for a new list.
        if kind.optional and status == 404:
            self._replace_all(kind, [])
        elif not is_expired and kind not in self.errors:
            self.errors[kind] = f"cannot read {kind}: {error}"
            log.warning("%s", self.errors[kind])
        if not kind.optional:
            self._unsynced.add(kind)
            return
        self._unsynced.discard(kind)
        self.changed.set()
        if status in (403, 404):
            self._unavailable.add(kind)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._requested[kind].wait(), _REDISCOVERY_INTERVAL)
            self._requested[kind].clear()

    async def _list(self, kind: Kind[Any]) -> tuple[str, str]:
        """List a kind in its first served version. Return that path, and the resource version."""
        *preferred_paths, last_path = kind.paths()
        for path in preferred_paths:
            try:
                return path, await self._list_at(kind, path)
            except ApiError as error:
                if error.status != 404:
                    raise
        return last_path, await self._list_at(kind, last_path)

    async def _list_at(self, kind: Kind[Any], path: str) -> str:
        listed: list[Object] = []
        async for page in list_pages(self._api, path):
            listed.extend(_decode(kind, raw) for raw in page.items or ())
        self._replace_all(kind, listed)
        return str(page.metadata["resourceVersion"])

    def _replace_all(self, kind: Kind[Any], listed: list[Object]) -> None:
        present = {(new.metadata.namespace, new.metadata.name) for new in listed}
        for old in list(self.all(kind)):
            if (old.metadata.namespace, old.metadata.name) not in present:
                self.store(kind, old, gone=True)
        for new in listed:
            self.store(kind, new, gone=False)

    async def _watch(self, kind: Kind[Any], path: str) -> None:
        """Apply events until the server ends the watch."""
        seconds = random.randint(_MIN_WATCH_SECONDS, _MAX_WATCH_SECONDS)
        stream = self._api.stream(
            path,
            seconds + _WATCH_OVERRUN,
            timeoutSeconds=str(seconds),
            watch="1",
            allowWatchBookmarks="true",
            resourceVersion=self._versions[kind],
        )
        started = time.monotonic()
        async with contextlib.aclosing(stream):
            await anext(stream)
            if kind in self.errors:
                self._mark_synced(kind)
            async for lines in stream:
                for line in filter(None, lines):
                    event = msgspec.json.decode(line, type=_WatchEvent)
                    self._versions[kind] = self._apply(kind, event)
        if time.monotonic() - started < _MAX_BACKOFF:
            raise ApiError(410, "the watch was closed at once")

    def _apply(self, kind: Kind[Any], event: _WatchEvent) -> str:
        """Apply one event, and return its resource version."""
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=dict[str, Any])
            raise ApiError(status.get("code", 500), status.get("message", ""))
        if event.type == "BOOKMARK":
            return msgspec.json.decode(event.object, type=Object).metadata.resource_version
        new = _decode(kind, event.object)
        self.store(kind, new, gone=event.type == "DELETED")
        return new.metadata.resource_version


def _decode(kind: Kind[Any], raw: Raw) -> Object:
    """Decode an object. One of an unexpected shape yields only its metadata, and harms no other."""
    try:
        decoded: Object = msgspec.json.decode(raw, type=kind.type)
    except msgspec.ValidationError as error:
        decoded = msgspec.json.decode(raw, type=Object)
        meta = decoded.metadata
        log.warning("cannot read %s %s/%s: %s", kind, meta.namespace, meta.name, error)
    return decoded


class Lister:
    """A lister reads a cache and records what was read, so that a result can be kept up to date."""

    def __init__(self, cache: InformerCache) -> None:
        self._cache = cache
        self.keys_read: set[ObjectKey] = set()

    def get(self, kind: Kind[T], namespace: str, name: str) -> T | None:
        self.keys_read.add((kind, namespace, name))
        return self._cache.get(kind, namespace, name)

    def by_name(self, kind: Kind[T], namespace: str = "") -> Mapping[str, T]:
        self.keys_read.add((kind, namespace, WILDCARD))
        return self._cache.by_name(kind, namespace)

    def all(self, kind: Kind[T]) -> Iterable[T]:
        self.keys_read.add((kind, WILDCARD, WILDCARD))
        return self._cache.all(kind)

    def error(self, kind: Kind[Any]) -> str | None:
        """Return why a kind cannot be read, if it cannot."""
        return self._cache.errors.get(kind)
