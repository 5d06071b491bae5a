"""The Kubernetes objects that an audit reads, beyond what scheduling does."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache, list_pages
from giveway._kube.objects import kinds
from giveway._kube.objects.batch import JOBS, JOBS_WITH_TEMPLATES
from giveway._kube.objects.container_states import PODS_WITH_CONTAINER_STATES
from giveway._kube.objects.dra import RESOURCE_CLAIMS, RESOURCE_SLICES
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.kueue import CLUSTER_QUEUES
from giveway._kube.objects.meta import Object
from giveway._kube.objects.quotas import RESOURCE_QUOTAS
from giveway._kube.translate.workloads import find
from giveway._sources.files.kubectl import convert_object, kind_of

T = TypeVar("T", bound=Object)


_NEEDED = (kinds.NODES, kinds.PODS)
_KINDS: tuple[Kind[Any], ...] = (
    *(*_NEEDED, kinds.NAMESPACES, *find.KINDS),
    *(
        PODS_WITH_CONTAINER_STATES,
        JOBS_WITH_TEMPLATES,
        RESOURCE_QUOTAS,
        CLUSTER_QUEUES,
        RESOURCE_SLICES,
        RESOURCE_CLAIMS,
    ),
)
_BY_NAME = {str(kind): [each for each in _KINDS if str(each) == str(kind)] for kind in _KINDS}


class Objects:
    def __init__(self) -> None:
        self.mirror = InformerCache(None, _KINDS)
        self.seen: set[str] = set()
        """The kinds that there was a list of, as in `jobs.batch`."""
        self.notes: list[str] = []

    def all(self, kind: Kind[T]) -> Iterable[T]:
        return self.mirror.all(kind)

    def add(self, raw: dict[str, Any], source: str, name: str | None = None) -> None:
        """Any other kind of object is passed over."""
        name = name or kind_of(raw)
        self.seen.add(name)
        for kind in _BY_NAME.get(name, ()):
            self.mirror.store(kind, convert_object(raw, kind.type, source, name), gone=False)

    async def read(self, api: Api) -> None:
        for name, (kind, *_) in _BY_NAME.items():
            for path in kind.paths():
                try:
                    async for page in list_pages(api, path):
                        for raw in page.items or ():
                            self.add(msgspec.json.decode(raw), api.address, name)
                except ApiError as error:
                    if kind in _NEEDED or error.status not in (403, 404):
                        raise api.explain(error) from None
                    if error.status == 404:
                        continue
                    if kind in (RESOURCE_QUOTAS, JOBS):
                        self.notes.append(f"you may not list {name}, so idle quota may be missed.")
                else:
                    self.seen.add(name)
                break
