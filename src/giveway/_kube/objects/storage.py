"""These structs are volumes, their claims, and the objects of the API group `storage.k8s.io`."""

from msgspec import field

from giveway._kube.objects.affinity import NodeSelector
from giveway._kube.objects.core import ResourceRequirements
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, LabelSelector, Object
from giveway._kube.objects.quantity import Quantity, ResourceList, units

SELECTED_NODE = "volume.kubernetes.io/selected-node"
"""The annotation by which a scheduler tells a claim's provisioner where the pod will run."""


class VolumeStatus(ApiStruct):
    """This is the status of a volume or of a claim."""

    phase: str = ""


class PersistentVolumeClaimSpec(ApiStruct):
    """This says what a claim asks for, and which volume it is bound to."""

    access_modes: tuple[str, ...] = ()
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    selector: LabelSelector | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class PersistentVolumeClaim(Object):
    """A PersistentVolumeClaim is a request for storage, which pods mount by its name."""

    spec: PersistentVolumeClaimSpec = field(default_factory=PersistentVolumeClaimSpec)
    status: VolumeStatus = field(default_factory=VolumeStatus)

    @property
    def is_bound(self) -> bool:
        completed = "pv.kubernetes.io/bind-completed" in self.metadata.annotations
        return completed and bool(self.spec.volume_name)

    @property
    def size(self) -> int:
        return units(self.spec.resources.requests.get("storage", 0))


class ObjectReference(ApiStruct):
    """This names the claim that a volume is bound to, or reserved for."""

    namespace: str = ""
    name: str = ""
    uid: str = ""


class CsiPersistentVolumeSource(ApiStruct):
    """This names the CSI driver that serves a volume."""

    driver: str


class VolumeNodeAffinity(ApiStruct):
    """This selects the nodes from which a volume can be used."""

    required: NodeSelector | None = None


class PersistentVolumeSpec(ApiStruct):
    """This says what a volume offers, where, and to which claim."""

    access_modes: tuple[str, ...] = ()
    capacity: ResourceList = {}
    claim_ref: ObjectReference | None = None
    csi: CsiPersistentVolumeSource | None = None
    node_affinity: VolumeNodeAffinity | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"


class PersistentVolume(Object):
    """A PersistentVolume is a piece of storage that a claim can be bound to."""

    spec: PersistentVolumeSpec = field(default_factory=PersistentVolumeSpec)
    status: VolumeStatus = field(default_factory=VolumeStatus)

    @property
    def size(self) -> int:
        return units(self.spec.capacity.get("storage", 0))

    @property
    def is_free(self) -> bool:
        if self.spec.claim_ref or self.metadata.deletion_timestamp:
            return False
        return self.status.phase == "Available"

    @property
    def required_nodes(self) -> NodeSelector | None:
        return self.spec.node_affinity.required if self.spec.node_affinity else None


class TopologySelectorLabelRequirement(ApiStruct):
    """This requires a node label to have one of some values."""

    key: str
    values: tuple[str, ...] = ()


class TopologySelectorTerm(ApiStruct):
    """This term selects nodes for which a storage class can provision volumes."""

    match_label_expressions: tuple[TopologySelectorLabelRequirement, ...] = ()


class StorageClass(Object):
    """A StorageClass says how, where and when the volumes for its claims are provisioned."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologySelectorTerm, ...] = ()

    @property
    def provisions(self) -> bool:
        """Whether it makes volumes on demand. If not, its claims share those that exist."""
        return self.provisioner != "kubernetes.io/no-provisioner"


class VolumeNodeResources(ApiStruct):
    """This is how many volumes of one driver a node can attach."""

    count: int | None = None


class CsiNodeDriver(ApiStruct):
    """This is one CSI driver that is installed on a node."""

    name: str
    allocatable: VolumeNodeResources | None = None


class CsiNodeSpec(ApiStruct):
    """This lists the CSI drivers of a node."""

    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(Object):
    """A CSINode describes the CSI drivers on the node that has its name."""

    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


class CsiDriverSpec(ApiStruct):
    """This says whether a driver publishes how much storage it has left."""

    storage_capacity: bool = False


class CsiDriver(Object):
    """A CSIDriver describes a storage driver that is installed in the cluster."""

    spec: CsiDriverSpec = field(default_factory=CsiDriverSpec)


class CsiStorageCapacity(Object):
    """A CSIStorageCapacity says how much of a storage class can be provisioned for some nodes."""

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
CAPACITIES = Kind("csistoragecapacities", CsiStorageCapacity, _GROUP)
KINDS = (CLAIMS, VOLUMES, CLASSES, CSI_NODES, CSI_DRIVERS, CAPACITIES)
