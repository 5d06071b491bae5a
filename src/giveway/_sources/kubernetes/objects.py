"""The fields of pods and nodes that scheduling reads.

Other fields are dropped on the way in, so these must never be written back whole.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from giveway._model.constraints import Op
from giveway._sources.kubernetes.quantity import Quantity

Quantities = dict[str, Quantity]


class Slim(Struct, rename="camel", gc=False):
    pass


class Owner(Slim):
    kind: str
    name: str
    uid: str
    api_version: str = ""
    controller: bool = False


class Meta(Slim):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def keys(self) -> dict[str, str]:
        """Labels and annotations together, since users put a key in either."""
        return self.annotations | self.labels


class Object(Slim):
    metadata: Meta = field(default_factory=Meta)


class Expression(Slim):
    key: str
    operator: Op
    values: tuple[str, ...] = ()


class LabelSelector(Slim):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()


class NodeTerm(Slim):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Slim):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class WeightedNodeTerm(Slim):
    weight: int
    preference: NodeTerm


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Slim):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[WeightedNodeTerm, ...] = field(default=(), name=_PREFERRED)


class PodTerm(Slim):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class WeightedPodTerm(Slim):
    weight: int
    pod_affinity_term: PodTerm


class PodAffinity(Slim):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodTerm, ...] = field(default=(), name=_PREFERRED)


class Affinity(Slim):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class SpreadConstraint(Slim):
    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class PodToleration(Slim):
    key: str = ""
    operator: Literal["", "Equal", "Exists", "Lt", "Gt"] = ""
    value: str = ""
    effect: str = ""


class Resources(Slim):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Slim):
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class Container(Slim):
    name: str = ""
    resources: Resources | None = None
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class Present(Slim):
    """A field of which it only matters that it is there."""


class ClaimName(Slim):
    claim_name: str


class Volume(Slim):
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


class Named(Slim):
    name: str = ""


class SchedulingGroup(Slim):
    pod_group_name: str = ""


class PodSpec(Slim):
    scheduler_name: str = ""
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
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


class Condition(Slim):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class ContainerStatus(Slim):
    name: str
    resources: Resources | None = None
    allocated_resources: Quantities | None = None


class PodStatus(Slim):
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


class NodeTaint(Slim):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Slim):
    unschedulable: bool = False
    taints: tuple[NodeTaint, ...] = ()


class NodeStatus(Slim):
    capacity: Quantities = {}
    allocatable: Quantities = {}


class KubeNode(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)
