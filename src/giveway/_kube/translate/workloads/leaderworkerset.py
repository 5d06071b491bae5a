"""This is the adapter for LeaderWorkerSets. Each leader and its workers are a gang."""

from msgspec import field
from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.other_schedulers import without_other_schedulers
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, require_owner

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_TOPOLOGY_KEYS = (f"{_PREFIX}exclusive-topology", f"{_PREFIX}share-topology")
"""With either, the workers are made once their leader has a node, and follow it to its domain."""


class LeaderWorkerTemplate(ApiStruct):
    """This describes one group. Its size includes the leader."""

    size: int = 1
    leader_template: Pod | None = None
    """With None, the leader is made from the workers' template."""
    worker_template: Pod = field(default_factory=Pod)


class LeaderWorkerSetSpec(ApiStruct):
    """This says what each group consists of, and when its workers are made."""

    leader_worker_template: LeaderWorkerTemplate = field(default_factory=LeaderWorkerTemplate)
    startup_policy: str = "LeaderCreated"


class LeaderWorkerSet(Object):
    """A LeaderWorkerSet is a service whose replicas are each a group of pods."""

    spec: LeaderWorkerSetSpec = field(default_factory=LeaderWorkerSetSpec)

    @property
    def starts_leader_first(self) -> bool:
        has_topology = any(key in self.metadata.annotations for key in _TOPOLOGY_KEYS)
        return has_topology or self.spec.startup_policy == "LeaderReady"


LEADERWORKERSETS = Kind(
    "leaderworkersets", LeaderWorkerSet, "leaderworkerset.x-k8s.io", optional=True
)


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    keys = pod.metadata.keys
    name = keys.get(f"{_PREFIX}name")
    group_index = keys.get(f"{_PREFIX}group-index")
    if name is None or group_index is None:
        return None
    owner = require_owner(lister, LEADERWORKERSETS, pod, name)
    template = owner.spec.leader_worker_template
    # In a rolling update, a group keeps the size that it was made with.
    stated_size = keys.get(f"{_PREFIX}size", "")
    size = int(stated_size) if stated_size.isdecimal() and len(stated_size) < 10 else template.size
    deferred_template = None
    if owner.starts_leader_first:
        deferred_template = _in_group_of(pod, template.worker_template)
    gang = Gang(
        gang_id(pod, "leaderworkerset", f"{name}/{group_index}"),
        roles={"leader": Role(1), "worker": Role(size - 1, deferred_template)},
        role="leader" if keys.get(f"{_PREFIX}worker-index") == "0" else "worker",
        owner_uid=owner.metadata.uid,
    )
    workload = Workload(
        gang=gang,
        keys=owner.metadata.keys,
        owner_key=f"{owner.metadata.uid}/{pod.metadata.name}",
        serving=True,
    )
    workers = template.worker_template
    templates = {"leader": template.leader_template or workers, "worker": workers}
    return without_other_schedulers(workload, pod, templates)


def _in_group_of(pod: Pod, template: Pod) -> Pod:
    """Add the label by which, under a topology, a leader keeps to its own workers."""
    key = f"{_PREFIX}group-key"
    if key not in pod.metadata.labels:
        return template
    labels = template.metadata.labels | {key: pod.metadata.labels[key]}
    return replace(template, metadata=replace(template.metadata, labels=labels))
