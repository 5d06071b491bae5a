"""This module holds the Kubernetes objects that an audit reads, whether saved or live."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache, list_pages
from giveway._kube.objects.batch import JOBS_WITH_TEMPLATES
from giveway._kube.objects.container_states import PODS_WITH_CONTAINER_STATES
from giveway._kube.objects.dra import (
    RESOURCE_CLAIM_TEMPLATES,
    RESOURCE_CLAIMS,
    RESOURCE_CLASSES,
    RESOURCE_SLICES,
)
from giveway._kube.objects.kinds import NAMESPACES, NODES, PODS, Kind
from giveway._kube.objects.kueue import CLUSTER_QUEUES
from giveway._kube.objects.meta import Object
from giveway._kube.objects.quotas import RESOURCE_QUOTAS
from giveway._kube.translate.workloads import find
from giveway._sources.files.kubectl import convert_object, kind_of

T = TypeVar("T", bound=Object)

_REQUIRED_KINDS = (NODES, PODS)
_KINDS: tuple[Kind[Any], ...] = (
    *_REQUIRED_KINDS,
    NAMESPACES,
    *find.KINDS,
    PODS_WITH_CONTAINER_STATES,
    JOBS_WITH_TEMPLATES,
    RESOURCE_QUOTAS,
    CLUSTER_QUEUES,
    RESOURCE_SLICES,
    RESOURCE_CLAIMS,
    RESOURCE_CLAIM_TEMPLATES,
    RESOURCE_CLASSES,
)
# By the name of their resource, as in `jobs.batch`. Pods and Jobs are each read as two kinds.
_KINDS_BY_RESOURCE = {
    resource: [kind for kind in _KINDS if str(kind) == resource] for resource in map(str, _KINDS)
}


class ClusterObjects:
    """This holds a cluster's objects at one moment, and knows which kinds were listed."""

    def __init__(self) -> None:
        self.cache = InformerCache(None, _KINDS)
        self.listed: set[str] = set()
        """The resources that were listed, as in `jobs.batch`."""
        self.denied: list[str] = []
        """The resources that the user may not list."""

    def all(self, kind: Kind[T]) -> Iterable[T]:
        return self.cache.all(kind)

    def has_listed(self, kind: Kind[Any]) -> bool:
        return str(kind) in self.listed

    def add(self, raw: dict[str, Any], source: str, resource: str | None = None) -> None:
        """Decode and keep an object, unless it is of a kind that audits do not read."""
        resource = resource or kind_of(raw)
        self.listed.add(resource)
        for kind in _KINDS_BY_RESOURCE.get(resource, ()):
            self.cache.store(kind, convert_object(raw, kind.type, source, resource), gone=False)

    async def list_from(self, api: Api) -> None:
        """List a live cluster. Only nodes and pods have to be served and allowed."""
        for kinds in _KINDS_BY_RESOURCE.values():
            await self._list(api, kinds[0])

    async def _list(self, api: Api, kind: Kind[Any]) -> None:
        """List a kind, in the first version that the cluster serves."""
        for path in kind.paths():
            try:
                await self._list_at(api, path, str(kind))
            except ApiError as error:
                if kind in _REQUIRED_KINDS or error.status not in (403, 404):
                    raise api.explain(error) from None
                if error.status == 404:
                    continue
                self.denied.append(str(kind))
            return

    async def _list_at(self, api: Api, path: str, resource: str) -> None:
        async for page in list_pages(api, path):
            for raw in page.items or ():
                self.add(msgspec.json.decode(raw), api.address, resource)
        self.listed.add(resource)
