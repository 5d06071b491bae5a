"""This module reads the Team and Reservation objects, and the nodes that they are judged by."""

from collections.abc import Iterable, Mapping

import msgspec

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import list_pages
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.kinds import NODES, Kind
from giveway._kube.objects.teams import API_VERSION, Declared
from giveway._kube.translate.dra.holdings import list_inventory, with_listed_gpus
from giveway._kube.translate.resources import node_of
from giveway._model.resources import Node
from giveway._policy.declared.combining import Declaration, Spec


async def list_objects(api: Api, kind: Kind[Declared]) -> list[Declared]:
    """Return the objects of a kind. Raise ApiError unless it is certain that those are all."""
    try:
        return [
            msgspec.json.decode(raw, type=Declared)
            async for page in list_pages(api, kind.paths()[0])
            for raw in page.items or ()
        ]
    except ApiError as error:
        # Rights are checked first, so a kind that does not exist can be forbidden too.
        if error.status == 404 or (
            error.status == 403 and not await api.find(f"/apis/{API_VERSION}")
        ):
            return []
        raise


async def list_nodes(api: Api) -> list[Node]:
    inventory = await list_inventory(api)
    return [
        with_listed_gpus(node_of(msgspec.json.decode(raw, type=KubeNode), {}), inventory)
        async for page in list_pages(api, NODES.paths()[0])
        for raw in page.items or ()
    ]


def declarations_of(
    objects: Iterable[Declared], accepted: Mapping[str, Spec | None]
) -> list[Declaration]:
    """Return the oldest first. `accepted` has, by uid, what a status may not show yet."""
    return [
        Declaration(
            each.metadata.name,
            each.spec_as_written(),
            accepted.get(each.metadata.uid, each.status.accepted),
        )
        for each in sorted(objects, key=lambda each: (each.metadata.created_at, each.metadata.name))
    ]
