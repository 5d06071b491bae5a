"""LeaderWorkerSet. Each leader and its workers are a gang."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, needed

_PREFIX = "leaderworkerset.sigs.k8s.io/"


class GroupTemplate(ApiStruct):
    size: int = 1
    worker_template: Pod = field(default_factory=Pod)


class LeaderWorkerSetSpec(ApiStruct):
    leader_worker_template: GroupTemplate = field(default_factory=GroupTemplate)
    startup_policy: str = "LeaderCreated"


class LeaderWorkerSet(Object):
    spec: LeaderWorkerSetSpec = field(default_factory=LeaderWorkerSetSpec)


LEADERWORKERSETS = Kind(
    "leaderworkersets", LeaderWorkerSet, "leaderworkerset.x-k8s.io", optional=True
)


def adapt(pod: Pod, lookup: Lister) -> Workload | None:
    keys = pod.metadata.keys
    name, group = keys.get(f"{_PREFIX}name"), keys.get(f"{_PREFIX}group-index")
    if name is None or group is None:
        return None
    found = needed(lookup, LEADERWORKERSETS, pod, name)
    template, uid = found.spec.leader_worker_template, found.metadata.uid
    # In a rolling update, a group keeps the size that it was made with.
    stated = keys.get(f"{_PREFIX}size", "")
    size = int(stated) if stated.isdecimal() and len(stated) < 10 else template.size
    leader_first = found.spec.startup_policy == "LeaderReady" or f"{_PREFIX}exclusive-topology" in (
        found.metadata.annotations
    )
    roles = {
        "leader": Role(1),
        "worker": Role(size - 1, template.worker_template if leader_first else None),
    }
    role = "leader" if keys.get(f"{_PREFIX}worker-index") == "0" else "worker"
    return Workload(
        gang=Gang(gang_id(pod, "leaderworkerset", f"{name}/{group}"), roles, role, uid),
        keys=found.metadata.keys,
        owner_key=f"{uid}/{pod.metadata.name}",
        serving=True,
    )
