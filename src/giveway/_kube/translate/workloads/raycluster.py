"""KubeRay's RayCluster, which RayJob and RayService make too."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, needed

_HEAD = ":head"


class WorkerGroup(ApiStruct):
    group_name: str
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = 1 << 31
    num_of_hosts: int = 1
    suspend: bool = False

    def least(self, autoscaling: bool) -> int:
        fixed = min(max(self.replicas, self.min_replicas), self.max_replicas)
        return (
            0 if self.suspend else self.num_of_hosts * (self.min_replicas if autoscaling else fixed)
        )


class RayClusterSpec(ApiStruct):
    enable_in_tree_autoscaling: bool = False
    worker_group_specs: tuple[WorkerGroup, ...] = ()


class RayCluster(Object):
    spec: RayClusterSpec = field(default_factory=RayClusterSpec)


RAYCLUSTERS = Kind("rayclusters", RayCluster, "ray.io", optional=True)


def adapt(pod: Pod, lookup: Lister) -> Workload | None:
    owner, labels = pod.metadata.controller, pod.metadata.labels
    if owner is None or owner.kind != "RayCluster":
        return None
    found = needed(lookup, RAYCLUSTERS, pod, owner.name)
    roles = {_HEAD: Role(1)} | {
        group.group_name: Role(group.least(found.spec.enable_in_tree_autoscaling))
        for group in found.spec.worker_group_specs
    }
    role = _HEAD if labels.get("ray.io/node-type") == "head" else labels.get("ray.io/group", "")
    above = found.metadata.controller
    return Workload(
        gang=Gang(
            gang_id(pod, "raycluster", owner.name), roles, role, owner.uid, excludes_succeeded=True
        ),
        keys=found.metadata.keys,
        owner_key=f"{owner.uid}/{role}",
        serving=above is not None and above.kind == "RayService",
    )
