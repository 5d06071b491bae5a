"""These structs are PodGroups, as Kubernetes itself and three other schedulers define them."""

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object


class GangSchedulingPolicy(ApiStruct):
    """This is the minimum size of a gang, in Kubernetes' own PodGroup."""

    min_count: int = 1


class PodGroupSchedulingPolicy(ApiStruct):
    """This says how the pods of Kubernetes' own PodGroup are scheduled."""

    gang: GangSchedulingPolicy = field(default_factory=GangSchedulingPolicy)


class TopologyKey(ApiStruct):
    """This names the node label whose value all pods of Kubernetes' own PodGroup must share."""

    key: str = ""


class SchedulingConstraints(ApiStruct):
    """This says where the pods of Kubernetes' own PodGroup may be."""

    topology: tuple[TopologyKey, ...] = ()


class TopologyConstraint(ApiStruct):
    """This is KAI's topology, whose levels are node labels."""

    required_topology_level: str = ""
    preferred_topology_level: str = ""


class SubGroup(ApiStruct):
    """A subgroup is a part of KAI's PodGroup. It has either pods or other subgroups."""

    name: str
    parent: str | None = None
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: TopologyConstraint = field(default_factory=TopologyConstraint)


class NetworkTopology(ApiStruct):
    """This is Volcano's topology, which names or numbers a tier of its HyperNodes."""

    mode: str = "hard"
    highest_tier_name: str = ""
    highest_tier_allowed: int | None = None


class SubGroupPolicy(ApiStruct):
    """This divides the pods of Volcano's PodGroup into partitions."""

    network_topology: NetworkTopology | None = None


class PodGroupSpec(ApiStruct):
    """This has the fields of all four projects' PodGroups, each of which sets only its own."""

    min_member: int = 0
    min_task_member: dict[str, int] = {}
    """Volcano's minimum for each task, which Giveway calls a role."""
    min_resources: dict[str, str | int | float] = {}
    queue: str = ""
    priority_class_name: str = ""
    scheduling_policy: PodGroupSchedulingPolicy = field(default_factory=PodGroupSchedulingPolicy)
    scheduling_constraints: SchedulingConstraints = field(default_factory=SchedulingConstraints)
    # KAI's.
    preemptibility: str = ""
    min_sub_group: int | None = None
    sub_groups: tuple[SubGroup, ...] = ()
    topology_constraint: TopologyConstraint = field(default_factory=TopologyConstraint)
    # Volcano's.
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroupPolicy, ...] = ()


class KubePodGroup(Object):
    """A PodGroup declares that the pods which name it are scheduled together."""

    spec: PodGroupSpec = field(default_factory=PodGroupSpec)


def _kind(group: str, *versions: str) -> Kind[KubePodGroup]:
    return Kind("podgroups", KubePodGroup, group, versions, optional=True)


VOLCANO = _kind("scheduling.volcano.sh", "v1beta1")
KAI = _kind("scheduling.run.ai", "v2alpha2")
COSCHEDULING = _kind("scheduling.x-k8s.io", "v1alpha1")
NATIVE = _kind("scheduling.k8s.io", "v1", "v1beta1", "v1alpha3", "v1alpha2")
KINDS = (VOLCANO, KAI, COSCHEDULING, NATIVE)
