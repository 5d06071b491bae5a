"""This module enters maintenance in the annotations of a cluster's nodes, and takes it out."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import quote

import msgspec

from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.client.informer import list_pages
from giveway._kube.objects.core import KubeNode
from giveway._kube.translate.dra.holdings import list_inventory, with_listed_gpus
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.maintenance import (
    MAINTENANCE,
    MAX_WINDOWS,
    Window,
    join_windows,
    parse_window,
    split_windows,
)
from giveway._kube.translate.resources import node_of
from giveway._model.resources import WHOLE
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.status import BookingStatus
from giveway._protocol.units import count_of

_NODES = "/api/v1/nodes"
_MAX_TRIES = 5

_Edit = Callable[[list[str]], list[str]]
"""An edit turns the texts of a node's windows into those that it should have."""


async def read_nodes(api: Api, names: Sequence[str]) -> list[KubeNode]:
    """Return the nodes with these names, or all of them. Raise UserError if one does not exist."""
    if names:
        return await asyncio.gather(*(_read_node(api, name) for name in dict.fromkeys(names)))
    return [
        msgspec.json.decode(raw, type=KubeNode)
        async for page in list_pages(api, _NODES)
        for raw in page.items or ()
    ]


async def is_node(api: Api, name: str) -> bool:
    return await api.find(_path_of(name)) is not None


async def add_window(api: Api, nodes: Sequence[KubeNode], window: Window) -> None:
    """Add a window to those that each node has, and drop any that have ended."""

    def edit(texts: list[str]) -> list[str]:
        kept = [text for text in texts if not _has_ended(text) and _window_in(text) != window]
        return [*kept, str(window)]

    for node in nodes:
        if len(edit(_texts_of(node))) > MAX_WINDOWS:
            raise UserError(
                f"node {node.metadata.name} has {MAX_WINDOWS} windows of maintenance, "
                "which is the most. Undo one first."
            )
    await _edit_nodes(api, nodes, edit)


async def remove_windows(
    api: Api, nodes: Sequence[KubeNode], name: str | None
) -> list[BookingStatus]:
    """Remove the window of this name, or all. Return those that had not ended, as they stood."""

    def is_meant(text: str) -> bool:
        window = _window_in(text)
        return name is None or (window is not None and window.name == name)

    inventory = await list_inventory(api)
    await _edit_nodes(api, nodes, lambda texts: [text for text in texts if not is_meant(text)])
    nodes_of: dict[Window, list[KubeNode]] = {}
    for node in nodes:
        for text in filter(is_meant, _texts_of(node)):
            if (window := _window_in(text)) and not _has_ended(text):
                nodes_of.setdefault(window, []).append(node)
    return [booking_of(window, its_nodes, inventory) for window, its_nodes in nodes_of.items()]


def booking_of(window: Window, nodes: Iterable[KubeNode], inventory: Inventory) -> BookingStatus:
    """Report a window as far as its nodes show. Only the scheduler knows the jobs in its way."""
    devices = {
        node.metadata.name: with_listed_gpus(node_of(node, {}), inventory).devices for node in nodes
    }
    return {
        "name": window.name,
        "kind": "maintenance",
        "team": None,
        "reason": window.reason,
        "starts_at": window.start,
        "ends_at": None if window.duration is None else window.end,
        "has_begun": window.start <= time.time(),
        "repeat": None,
        "lead_time": window.lead_time,
        "in_policy": False,
        "devices": {name: list(range(len(each))) for name, each in devices.items()},
        "gpus": sum(device.slice.size for each in devices.values() for device in each) / WHOLE,
        "missing": 0,
        "unused": 0,
        "lent": 0,
        "leaving": [],
        "in_the_way": [],
        "losing_work": [],
    }


async def _read_node(api: Api, name: str) -> KubeNode:
    # An empty name, or one of dots, would lead to another path of the API.
    document = await api.find(_path_of(name)) if name.strip(".") else None
    if document is None:
        raise UserError(f"there is no node {quoted(name)}. 'kubectl get nodes' lists them.")
    return msgspec.convert(document, KubeNode)


async def _edit_nodes(api: Api, nodes: Sequence[KubeNode], edit: _Edit) -> None:
    limit = asyncio.Semaphore(MAX_IN_FLIGHT)
    to_change = [node for node in nodes if edit(_texts_of(node)) != _texts_of(node)]
    errors: list[ApiError] = []
    changed: list[KubeNode] = []

    async def change(node: KubeNode) -> None:
        async with limit:
            try:
                if not errors:
                    await _edit_node(api, node, edit)
                    changed.append(node)
            except ApiError as error:
                errors.append(error)

    await asyncio.gather(*map(change, to_change))
    if errors:
        done = f"changed {len(changed):,} of {count_of(len(to_change), 'node')}"
        raise ApiError(errors[0].status, f"{done}: {errors[0]}")


async def _edit_node(api: Api, node: KubeNode, edit: _Edit) -> None:
    """Patch the version that was read, so that nobody else's window is lost."""
    path = _path_of(node.metadata.name)
    for tries in range(1, _MAX_TRIES + 1):
        metadata = {
            "resourceVersion": node.metadata.resource_version,
            "annotations": {MAINTENANCE: join_windows(edit(_texts_of(node))) or None},
        }
        try:
            await api.patch(path, {"metadata": metadata})
            return
        except ApiError as error:
            if error.status not in (404, 409) or tries == _MAX_TRIES:
                raise
        document = await api.find(path)
        if document is None:
            return  # A node that has gone needs no maintenance.
        node = msgspec.convert(document, KubeNode)


def _path_of(name: str) -> str:
    return f"{_NODES}/{quote(name, safe='')}"


def _texts_of(node: KubeNode) -> list[str]:
    annotations = node.metadata.annotations
    return split_windows(annotations[MAINTENANCE]) if MAINTENANCE in annotations else []


def _window_in(text: str) -> Window | None:
    with contextlib.suppress(ValueError):
        return parse_window(text)
    return None


def _has_ended(text: str) -> bool:
    window = _window_in(text)
    return window is not None and window.end <= time.time()
