"""This is the adapter for KubeRay's RayClusters, which RayJobs and RayServices make too."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.other_schedulers import without_other_schedulers
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, require_owner

_HEAD = ":head"
"""The head's role. No worker group can have this name."""


class HeadGroupSpec(ApiStruct):
    """This describes the head pod."""

    template: Pod = field(default_factory=Pod)


class WorkerGroupSpec(ApiStruct):
    """A worker group is a number of like replicas, each of which has `num_of_hosts` pods."""

    group_name: str
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = 1 << 31
    num_of_hosts: int = 1
    suspend: bool = False
    template: Pod = field(default_factory=Pod)

    def min_pods(self, *, autoscaling: bool) -> int:
        if self.suspend:
            return 0
        if autoscaling:
            return self.num_of_hosts * self.min_replicas
        return self.num_of_hosts * min(max(self.replicas, self.min_replicas), self.max_replicas)


class RayClusterSpec(ApiStruct):
    """This lists a RayCluster's worker groups, and says whether Ray resizes them."""

    enable_in_tree_autoscaling: bool = False
    head_group_spec: HeadGroupSpec = field(default_factory=HeadGroupSpec)
    worker_group_specs: tuple[WorkerGroupSpec, ...] = ()


class RayCluster(Object):
    """A RayCluster is one head pod and its groups of workers."""

    spec: RayClusterSpec = field(default_factory=RayClusterSpec)


RAYCLUSTERS = Kind("rayclusters", RayCluster, "ray.io", optional=True)


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    owner = pod.metadata.controller
    if owner is None or owner.kind != "RayCluster":
        return None
    cluster = require_owner(lister, RAYCLUSTERS, pod, owner.name)
    autoscaling = cluster.spec.enable_in_tree_autoscaling
    roles = {_HEAD: Role(1)}
    templates = {_HEAD: cluster.spec.head_group_spec.template}
    for group in cluster.spec.worker_group_specs:
        roles[group.group_name] = Role(group.min_pods(autoscaling=autoscaling))
        templates[group.group_name] = group.template
    labels = pod.metadata.labels
    role = _HEAD if labels.get("ray.io/node-type") == "head" else labels.get("ray.io/group", "")
    gang = Gang(
        gang_id(pod, "raycluster", owner.name), roles, role, owner.uid, excludes_succeeded=True
    )
    cluster_owner = cluster.metadata.controller
    workload = Workload(
        gang=gang,
        keys=cluster.metadata.keys,
        owner_key=f"{owner.uid}/{role}",
        serving=cluster_owner is not None and cluster_owner.kind == "RayService",
    )
    return without_other_schedulers(workload, pod, templates)
