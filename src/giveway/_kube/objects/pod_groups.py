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


class PodGroupSpec(ApiStruct):
    """This has the fields of all four projects' PodGroups, each of which sets only its own."""

    min_member: int = 0
    min_task_member: dict[str, int] = {}
    """Volcano's minimum for each task, which Giveway calls a role."""
    queue: str = ""
    scheduling_policy: PodGroupSchedulingPolicy = field(default_factory=PodGroupSchedulingPolicy)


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
