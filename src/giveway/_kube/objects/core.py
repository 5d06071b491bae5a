"""The fields of pods and nodes that scheduling reads.

Other fields are dropped on the way in, so these must never be written back whole.
"""

from datetime import datetime
from typing import Literal

from msgspec import field

from giveway._kube.objects.meta import ApiStruct, Expression, LabelSelector, Object
from giveway._kube.objects.quantity import Quantity

Quantities = dict[str, Quantity]


class NodeTerm(ApiStruct):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(ApiStruct):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class WeightedNodeTerm(ApiStruct):
    weight: int
    preference: NodeTerm


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(ApiStruct):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[WeightedNodeTerm, ...] = field(default=(), name=_PREFERRED)


class PodTerm(ApiStruct):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class WeightedPodTerm(ApiStruct):
    weight: int
    pod_affinity_term: PodTerm


class PodAffinity(ApiStruct):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodTerm, ...] = field(default=(), name=_PREFERRED)


class Affinity(ApiStruct):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class SpreadConstraint(ApiStruct):
    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class PodToleration(ApiStruct):
    key: str = ""
    operator: Literal["", "Equal", "Exists", "Lt", "Gt"] = ""
    value: str = ""
    effect: str = ""


class ResourceRequirements(ApiStruct):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(ApiStruct):
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class Container(ApiStruct):
    name: str = ""
    resources: ResourceRequirements | None = None
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class Present(ApiStruct):
    """A field of which it only matters that it is there."""


class ClaimName(ApiStruct):
    claim_name: str


class Volume(ApiStruct):
    name: str
    persistent_volume_claim: ClaimName | None = None
    ephemeral: Present | None = None
    aws_elastic_block_store: Present | None = None
    azure_disk: Present | None = None
    cinder: Present | None = None
    gce_persistent_disk: Present | None = None
    iscsi: Present | None = None
    rbd: Present | None = None
    vsphere_volume: Present | None = None


class Named(ApiStruct):
    name: str = ""


class SchedulingGroup(ApiStruct):
    pod_group_name: str = ""


class PodSpec(ApiStruct):
    scheduler_name: str = ""
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: Quantities | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[PodToleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[Named, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    scheduling_group: SchedulingGroup | None = None
    workload_ref: Present | None = None
    priority_class_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30


class Condition(ApiStruct):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class ContainerStatus(ApiStruct):
    name: str
    resources: ResourceRequirements | None = None
    allocated_resources: Quantities | None = None


class PodStatus(ApiStruct):
    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object):
    """Also a pod template, which has no status."""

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
    def bound_at(self) -> float | None:
        scheduled = self.condition("PodScheduled")
        moment = scheduled and scheduled.last_transition_time
        return moment.timestamp() if moment else None

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == kind), None)


class NodeTaint(ApiStruct):
    key: str
    effect: str
    value: str = ""


class NodeSpec(ApiStruct):
    unschedulable: bool = False
    taints: tuple[NodeTaint, ...] = ()


class NodeStatus(ApiStruct):
    capacity: Quantities = {}
    allocatable: Quantities = {}


class KubeNode(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)
