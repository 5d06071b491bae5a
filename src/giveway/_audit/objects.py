"""The Kubernetes objects that an audit reads, beyond what scheduling does."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import field

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache, list_pages
from giveway._kube.objects import kinds
from giveway._kube.objects.core import Pod, Quantities
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.objects.quantity import Quantity
from giveway._kube.translate.workloads import find, job
from giveway._sources.files.kubectl import convert_object, kind_of

T = TypeVar("T", bound=Object)


class Halt(ApiStruct):
    reason: str = ""
    exit_code: int = 0


class State(ApiStruct):
    waiting: Halt | None = None
    terminated: Halt | None = None


class ContainerHealth(ApiStruct):
    name: str
    state: State = field(default_factory=State)
    restart_count: int = 0


class Healths(ApiStruct):
    container_statuses: tuple[ContainerHealth, ...] = ()
    init_container_statuses: tuple[ContainerHealth, ...] = ()


class PodHealth(Object):
    status: Healths = field(default_factory=Healths)


class Demands(job.JobSize):
    suspend: bool = False
    template: Pod = field(default_factory=Pod)


class Progress(ApiStruct):
    active: int = 0
    succeeded: int = 0
    conditions: tuple[dict[str, Any], ...] = ()


class JobDemand(Object):
    spec: Demands = field(default_factory=Demands)
    status: Progress = field(default_factory=Progress)


class QuotaStatus(ApiStruct):
    hard: Quantities = {}
    used: Quantities = {}


class ResourceQuota(Object):
    status: QuotaStatus = field(default_factory=QuotaStatus)


class Amount(ApiStruct):
    name: str
    nominal_quota: Quantity = 0
    total: Quantity = 0


class Flavor(ApiStruct):
    resources: tuple[Amount, ...] = ()


class ResourceGroup(ApiStruct):
    flavors: tuple[Flavor, ...] = ()


class QueueSpec(ApiStruct):
    resource_groups: tuple[ResourceGroup, ...] = ()


class QueueStatus(ApiStruct):
    flavors_usage: tuple[Flavor, ...] = ()
    pending_workloads: int = 0


class ClusterQueue(Object):
    spec: QueueSpec = field(default_factory=QueueSpec)
    status: QueueStatus = field(default_factory=QueueStatus)


class DraCapacity(ApiStruct):
    value: Quantity = 0


class DraDevice(ApiStruct):
    """Before version 1beta2, its fields were under `basic`."""

    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}
    capacity: dict[str, DraCapacity] = {}
    basic: "DraDevice | None" = None


class SliceSpec(ApiStruct):
    driver: str = ""
    node_name: str = ""
    devices: tuple[DraDevice, ...] = ()


class ResourceSlice(Object):
    spec: SliceSpec = field(default_factory=SliceSpec)


class Allocated(ApiStruct):
    driver: str = ""
    pool: str = ""
    device: str = ""


class Results(ApiStruct):
    results: tuple[Allocated, ...] = ()


class Allocation(ApiStruct):
    devices: Results = field(default_factory=Results)


class ClaimStatus(ApiStruct):
    allocation: Allocation = field(default_factory=Allocation)
    reserved_for: tuple[dict[str, str], ...] = ()


class ResourceClaim(Object):
    status: ClaimStatus = field(default_factory=ClaimStatus)


_DRA = ("resource.k8s.io", ("v1", "v1beta2", "v1beta1"))
HEALTHS = Kind("pods", PodHealth)
JOB_DEMANDS = Kind("jobs", JobDemand, "batch")
QUOTAS = Kind("resourcequotas", ResourceQuota)
CLUSTER_QUEUES = Kind("clusterqueues", ClusterQueue, "kueue.x-k8s.io", ("v1beta2", "v1beta1"))
SLICES = Kind("resourceslices", ResourceSlice, *_DRA)
CLAIMS = Kind("resourceclaims", ResourceClaim, *_DRA)

_NEEDED = (kinds.NODES, kinds.PODS)
_KINDS: tuple[Kind[Any], ...] = (
    *(*_NEEDED, kinds.NAMESPACES, *find.KINDS),
    *(HEALTHS, JOB_DEMANDS, QUOTAS, CLUSTER_QUEUES, SLICES, CLAIMS),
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
                    if kind in (QUOTAS, job.JOBS):
                        self.notes.append(f"you may not list {name}, so idle quota may be missed.")
                else:
                    self.seen.add(name)
                break
