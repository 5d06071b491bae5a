"""A copy of the cluster's objects, kept up to date by listing and then watching."""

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
from giveway._kube.objects.meta import Object

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)
ObjectKey = tuple[Kind[Any], str, str]
"""A kind, a namespace and a name. The name EVERY stands for all in the namespace."""

WILDCARD = "*"
_PAGE = "500"
_WATCH_FOR = (120, 240)
_WATCH_OVERRUN = 15
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
_LOOK_FOR_KINDS_EVERY = 60.0
_BULKY = "kubectl.kubernetes.io/last-applied-configuration"


class Page(Struct):
    metadata: dict[str, Any] = {}
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw = field(default_factory=Raw)


async def list_pages(api: Api, path: str) -> AsyncIterator[Page]:
    query = {"limit": _PAGE}
    while True:
        yield (page := msgspec.json.decode(await api.get(path, query), type=Page))
        if not page.metadata.get("continue"):
            return
        query["continue"] = page.metadata["continue"]


class InformerCache:
    def __init__(self, api: Api | None, kinds: Iterable[Kind[Any]]) -> None:
        """With no `api`, it holds only what is stored in it."""
        self._source = api
        self._objects: dict[Kind[Any], dict[str, dict[str, Object]]] = {kind: {} for kind in kinds}
        self._behind = set(self._objects)
        self._wanted = {kind: asyncio.Event() for kind in self._objects}
        self._changes: dict[ObjectKey, Object | None] = {}
        self.errors: dict[Kind[Any], str] = {}
        self.unserved: set[Kind[Any]] = set()
        self.changed = asyncio.Event()

    @property
    def _api(self) -> Api:
        assert self._source, "this mirror follows no cluster"
        return self._source

    @property
    def has_synced(self) -> bool:
        return not self._behind

    def get(self, kind: Kind[T], namespace: str, name: str) -> T | None:
        found = self._objects[kind].get(namespace, {}).get(name)
        if found is None and kind in self.unserved:
            self._wanted[kind].set()
        return cast(T | None, found)

    def by_name(self, kind: Kind[T], namespace: str = "") -> Mapping[str, T]:
        return cast(Mapping[str, T], self._objects[kind].get(namespace, {}))

    def all(self, kind: Kind[T]) -> Iterable[T]:
        return (
            each
            for namespace in self._objects[kind]
            for each in self.by_name(kind, namespace).values()
        )

    def take_changes(self) -> dict[ObjectKey, Object | None]:
        """Each object that has changed since the last call, as it was then."""
        changes, self._changes = self._changes, {}
        return changes

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for kind in self._objects:
                tasks.create_task(self._follow(kind))

    async def _follow(self, kind: Kind[Any]) -> None:
        """After any break it lists again, so that nothing is decided on a watch that lags."""
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                path, version = await self._list(kind)
                self._caught_up(kind)
                while True:
                    version = await self._watch(kind, path, version)
            except (ApiError, msgspec.MsgspecError) as error:
                pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else pause
                await self._fell_behind(kind, error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _caught_up(self, kind: Kind[Any]) -> None:
        if self.errors.pop(kind, None):
            log.info("reading %s again", kind)
        self._behind.discard(kind)
        self.unserved.discard(kind)
        self.changed.set()

    async def _fell_behind(self, kind: Kind[Any], error: Exception) -> None:
        status = error.status if isinstance(error, ApiError) else None
        if kind.optional and status == 404:
            self._replace(kind, [])
        elif status != 410 and kind not in self.errors:
            self.errors[kind] = f"cannot read {kind}: {error}"
            log.warning("%s", self.errors[kind])
        if not kind.optional:
            self._behind.add(kind)
            return
        self._behind.discard(kind)
        self.changed.set()
        if status in (403, 404):
            self.unserved.add(kind)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted[kind].wait(), _LOOK_FOR_KINDS_EVERY)
            self._wanted[kind].clear()

    async def _list(self, kind: Kind[Any]) -> tuple[str, str]:
        *others, last = kind.paths()
        for path in others:
            try:
                return path, await self._list_at(kind, path)
            except ApiError as error:
                if error.status != 404:
                    raise
        return last, await self._list_at(kind, last)

    async def _list_at(self, kind: Kind[Any], path: str) -> str:
        found: list[Object] = []
        async for page in list_pages(self._api, path):
            found += (_decode(kind, raw) for raw in page.items or ())
        self._replace(kind, found)
        return str(page.metadata["resourceVersion"])

    def _replace(self, kind: Kind[Any], found: list[Object]) -> None:
        present = {(each.metadata.namespace, each.metadata.name) for each in found}
        for old in list(self.all(kind)):
            if (old.metadata.namespace, old.metadata.name) not in present:
                self.store(kind, old, gone=True)
        for each in found:
            self.store(kind, each, gone=False)

    async def _watch(self, kind: Kind[Any], path: str, version: str) -> str:
        seconds = random.randint(*_WATCH_FOR)
        query = {"watch": "1", "allowWatchBookmarks": "true", "resourceVersion": version}
        stream = self._api.stream(
            path, seconds + _WATCH_OVERRUN, timeoutSeconds=str(seconds), **query
        )
        began = time.monotonic()
        async with contextlib.aclosing(stream):
            async for lines in stream:
                for line in filter(None, lines):
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":
                        status = msgspec.json.decode(event.object, type=dict[str, Any])
                        raise ApiError(status.get("code", 500), status.get("message", ""))
                    if event.type == "BOOKMARK":
                        found = msgspec.json.decode(event.object, type=Object)
                    else:
                        found = _decode(kind, event.object)
                        self.store(kind, found, gone=event.type == "DELETED")
                    version = found.metadata.resource_version
        if time.monotonic() - began < _LONGEST_PAUSE:
            raise ApiError(410, "the watch was closed at once")
        return version

    def store(self, kind: Kind[Any], new: Object, *, gone: bool) -> None:
        meta, spaces = new.metadata, self._objects[kind]
        space = spaces.setdefault(meta.namespace, {})
        old = space.get(meta.name)
        if gone or not isinstance(new, kind.type):
            space.pop(meta.name, None)
            if not space:
                del spaces[meta.namespace]
        else:
            meta.annotations.pop(_BULKY, None)
            if old is not None:
                old.metadata.resource_version = meta.resource_version
                if old == new:
                    return
            space[meta.name] = new
        self._changes.setdefault((kind, meta.namespace, meta.name), old)
        self.changed.set()


def _decode(kind: Kind[Any], raw: Raw) -> Object:
    """An object of a shape that we cannot read is taken for absent, and harms no other."""
    try:
        found: Object = msgspec.json.decode(raw, type=kind.type)
    except msgspec.ValidationError as error:
        found = msgspec.json.decode(raw, type=Object)
        meta = found.metadata
        log.warning("cannot read %s %s/%s: %s", kind, meta.namespace, meta.name, error)
    return found


class Lister:
    """Reads a mirror and notes what it read, so that the reader can be told of a change."""

    def __init__(self, mirror: InformerCache) -> None:
        self._mirror = mirror
        self.keys_read: set[ObjectKey] = set()

    def get(self, kind: Kind[T], namespace: str, name: str) -> T | None:
        self.keys_read.add((kind, namespace, name))
        return self._mirror.get(kind, namespace, name)

    def by_name(self, kind: Kind[T], namespace: str = "") -> Mapping[str, T]:
        self.keys_read.add((kind, namespace, WILDCARD))
        return self._mirror.by_name(kind, namespace)

    def all(self, kind: Kind[T]) -> Iterable[T]:
        self.keys_read.add((kind, WILDCARD, WILDCARD))
        return self._mirror.all(kind)

    def error(self, kind: Kind[Any]) -> str | None:
        return self._mirror.errors.get(kind)
