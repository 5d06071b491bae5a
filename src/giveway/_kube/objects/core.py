"""These structs are pods and nodes, with the fields that scheduling reads.

The scheduler holds every pod of the cluster in memory, and reacts when any of these fields changes.
A field that only an audit needs belongs in `container_states`.
"""

from datetime import datetime

from msgspec import field

from giveway._kube.objects.affinity import Affinity, KubeToleration, TopologySpreadConstraint
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.objects.quantity import ResourceList


class ResourceRequirements(ApiStruct):
    """These are the resources that a container, a pod or a volume claim asks for."""

    requests: ResourceList = {}
    limits: ResourceList = {}
    claims: tuple[dict[str, str], ...] = ()
    """Those of its pod's `resourceClaims` that a container uses."""


class ContainerPort(ApiStruct):
    """A container's port matters to scheduling only if it takes a port of the node."""

    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class Container(ApiStruct):
    """This is one of a pod's containers or init containers."""

    name: str = ""
    resources: ResourceRequirements | None = None
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""
    """`Always` makes an init container a sidecar, which runs for as long as the pod does."""


class Opaque(ApiStruct):
    """This stands for a struct of which it only matters whether it is present."""


class PersistentVolumeClaimVolumeSource(ApiStruct):
    """This names the claim that a pod's volume comes from."""

    claim_name: str


class Volume(ApiStruct):
    """This is one of a pod's volumes: a claim, an ephemeral claim or an inline disk."""

    name: str
    persistent_volume_claim: PersistentVolumeClaimVolumeSource | None = None
    ephemeral: Opaque | None = None
    aws_elastic_block_store: Opaque | None = None
    azure_disk: Opaque | None = None
    cinder: Opaque | None = None
    gce_persistent_disk: Opaque | None = None
    iscsi: Opaque | None = None
    rbd: Opaque | None = None
    vsphere_volume: Opaque | None = None


class PodResourceClaim(ApiStruct):
    """This is a pod's claim to devices, by Dynamic Resource Allocation."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodResourceClaimStatus(ApiStruct):
    """This names the claim that was made for a pod from a template. With no name, it needs none."""

    name: str = ""
    resource_claim_name: str = ""


class PodExtendedResourceClaimStatus(ApiStruct):
    """This names the claim that a scheduler has made for a pod's extended resources."""

    resource_claim_name: str = ""


class PodSchedulingGate(ApiStruct):
    """A gate keeps a pod from being scheduled until its controller removes the gate."""

    name: str = ""


class PodSchedulingGroup(ApiStruct):
    """This names the PodGroup, of Kubernetes' own API, that a pod belongs to."""

    pod_group_name: str = ""


class PodSpec(ApiStruct):
    """This is what a pod asks for, and the node that it is bound to."""

    scheduler_name: str = ""
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: ResourceList | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[KubeToleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    scheduling_gates: tuple[PodSchedulingGate, ...] = ()
    scheduling_group: PodSchedulingGroup | None = None
    workload_ref: Opaque | None = None
    priority_class_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30


class PodCondition(ApiStruct):
    """A condition is one fact about a pod, such as PodScheduled or Ready."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Termination(ApiStruct):
    """This says how a container ended."""

    exit_code: int = 0
    finished_at: datetime | None = None


class ContainerEnding(ApiStruct):
    """This is the part of a container's state that is set once it has ended."""

    terminated: Termination | None = None


class ContainerStatus(ApiStruct):
    """This says what a container has been given, which differs from its spec during a resize."""

    name: str
    resources: ResourceRequirements | None = None
    allocated_resources: ResourceList | None = None
    state: ContainerEnding | None = None


class PodStatus(ApiStruct):
    """This is a pod's state, as its kubelet and its scheduler report it."""

    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: ResourceRequirements | None = None
    allocated_resources: ResourceList | None = None
    """These two say what the pod as a whole has been given."""
    resource_claim_statuses: tuple[PodResourceClaimStatus, ...] = ()
    extended_resource_claim_status: PodExtendedResourceClaimStatus | None = None


class Pod(Object):
    """This is a pod, or a pod template, which has no status."""

    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def id(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def nominated_node(self) -> str:
        """The node that its scheduler keeps for it, while it waits."""
        is_waiting = not (self.spec.node_name or self.metadata.deletion_timestamp)
        return self.status.nominated_node_name if is_waiting else ""

    @property
    def bound_at(self) -> float | None:
        scheduled = self.condition("PodScheduled")
        if scheduled is None or scheduled.last_transition_time is None:
            return None
        return scheduled.last_transition_time.timestamp()

    def condition(self, condition_type: str) -> PodCondition | None:
        for condition in self.status.conditions:
            if condition.type == condition_type:
                return condition
        return None


class KubeTaint(ApiStruct):
    """A taint keeps pods off a node unless they tolerate it."""

    key: str
    effect: str
    value: str = ""


class NodeSpec(ApiStruct):
    """This says whether a node is cordoned, and which taints it has."""

    unschedulable: bool = False
    taints: tuple[KubeTaint, ...] = ()


class NodeStatus(ApiStruct):
    """This holds the resources that a node has, and the part of them that pods may use."""

    capacity: ResourceList = {}
    allocatable: ResourceList = {}


class KubeNode(Object):
    """This is a node of the cluster."""

    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)
