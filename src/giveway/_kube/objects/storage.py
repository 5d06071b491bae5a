"""The fields of storage objects that scheduling reads."""

from msgspec import field

from giveway._kube.objects.core import NodeSelector, Quantities, ResourceRequirements
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, LabelSelector, Object
from giveway._kube.objects.quantity import Quantity, units

SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Phase(ApiStruct):
    phase: str = ""


class ClaimSpec(ApiStruct):
    access_modes: tuple[str, ...] = ()
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    selector: LabelSelector | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class PersistentVolumeClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def is_bound(self) -> bool:
        completed = "pv.kubernetes.io/bind-completed" in self.metadata.annotations
        return completed and bool(self.spec.volume_name)

    @property
    def size(self) -> int:
        return units(self.spec.resources.requests.get("storage", 0))


class Reference(ApiStruct):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class Csi(ApiStruct):
    driver: str


class VolumeAffinity(ApiStruct):
    required: NodeSelector | None = None


class VolumeSpec(ApiStruct):
    access_modes: tuple[str, ...] = ()
    capacity: Quantities = {}
    claim_ref: Reference | None = None
    csi: Csi | None = None
    node_affinity: VolumeAffinity | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"


class PersistentVolume(Object):
    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def size(self) -> int:
        return units(self.spec.capacity.get("storage", 0))

    @property
    def is_free(self) -> bool:
        spoken_for = self.spec.claim_ref or self.metadata.deletion_timestamp
        return self.status.phase == "Available" and not spoken_for


class TopologyValues(ApiStruct):
    key: str
    values: tuple[str, ...] = ()


class Topology(ApiStruct):
    match_label_expressions: tuple[TopologyValues, ...] = ()


class StorageClass(Object):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[Topology, ...] = ()

    @property
    def provisions(self) -> bool:
        return self.provisioner != "kubernetes.io/no-provisioner"


class AttachLimit(ApiStruct):
    count: int | None = None


class NodeDriver(ApiStruct):
    name: str
    allocatable: AttachLimit | None = None


class CsiNodeSpec(ApiStruct):
    drivers: tuple[NodeDriver, ...] | None = None


class CsiNode(Object):
    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


class CsiDriverSpec(ApiStruct):
    storage_capacity: bool = False


class CsiDriver(Object):
    spec: CsiDriverSpec = field(default_factory=CsiDriverSpec)


class StorageCapacity(Object):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None


_GROUP = "storage.k8s.io"
CLAIMS = Kind("persistentvolumeclaims", PersistentVolumeClaim)
VOLUMES = Kind("persistentvolumes", PersistentVolume)
CLASSES = Kind("storageclasses", StorageClass, _GROUP)
CSI_NODES = Kind("csinodes", CsiNode, _GROUP)
CSI_DRIVERS = Kind("csidrivers", CsiDriver, _GROUP)
CAPACITIES = Kind("csistoragecapacities", StorageCapacity, _GROUP)
KINDS = (CLAIMS, VOLUMES, CLASSES, CSI_NODES, CSI_DRIVERS, CAPACITIES)
