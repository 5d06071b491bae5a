"""This module asks the scheduler for changes of MIG layout, in the annotations of the nodes."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from giveway._kube.client.api import Api, ApiError
from giveway._kube.stored.mig_record import MIG_CHANGE, MigRecord, parse_record
from giveway._model.mig_changes import MigChange
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of

_MAX_TRIES = 5


async def request_changes(api: Api, changes: Sequence[MigChange], user: str) -> None:
    """Ask for none if one of the nodes is being changed already."""
    for change in changes:
        await _read(api, change.node)
    for done, change in enumerate(changes):
        try:
            await _request(api, replace(change, by=user))
        except ApiError as error:
            asked = f"asked for the change of {done} of {count_of(len(changes), 'node')}"
            raise ApiError(error.status, f"{asked}: {error}") from None


async def _request(api: Api, change: MigChange) -> None:
    for tries in range(1, _MAX_TRIES + 1):
        version, last = await _read(api, change.node)
        annotations = {MIG_CHANGE: MigRecord(change.following(last)).encode()}
        metadata = {"resourceVersion": version, "annotations": annotations}
        try:
            await api.patch(f"/api/v1/nodes/{change.node}", {"metadata": metadata})
            return
        except ApiError as error:
            if error.status != 409 or tries == _MAX_TRIES:
                raise


async def _read(api: Api, name: str) -> tuple[str, MigChange | None]:
    """Return a node's version and its last change, which must have ended."""
    node = await api.find(f"/api/v1/nodes/{name}")
    if node is None:
        raise UserError(f"node {name} has gone. Plan again.")
    last = None
    with contextlib.suppress(KeyError, ValueError):
        last = parse_record(name, node["metadata"]["annotations"][MIG_CHANGE]).change
    if last and not last.has_ended:
        raise UserError(f"on node {name}, {last.describe()}. That has to end first.")
    return node["metadata"]["resourceVersion"], last
