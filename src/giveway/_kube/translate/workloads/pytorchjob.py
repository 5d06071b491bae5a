"""Kubeflow's PyTorchJob."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, needed

_ROLE = "training.kubeflow.org/replica-type"

_FAILS_WHEN_PREEMPTED = (
    "with restartPolicy Never, a preemption can fail this PyTorchJob. Use OnFailure or ExitCode."
)


class Replicas(ApiStruct):
    replicas: int = 1
    restart_policy: str = "OnFailure"


class ElasticPolicy(ApiStruct):
    min_replicas: int | None = None


class SchedulingPolicy(ApiStruct):
    min_available: int | None = None
    queue: str = ""


class RunPolicy(ApiStruct):
    scheduling_policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)


class PyTorchJobSpec(ApiStruct):
    pytorch_replica_specs: dict[str, Replicas] = {}
    elastic_policy: ElasticPolicy = field(default_factory=ElasticPolicy)
    run_policy: RunPolicy = field(default_factory=RunPolicy)


class PyTorchJob(Object):
    spec: PyTorchJobSpec = field(default_factory=PyTorchJobSpec)


PYTORCHJOBS = Kind("pytorchjobs", PyTorchJob, "kubeflow.org", optional=True)


def adapt(pod: Pod, lookup: Lister) -> Workload | None:
    owner = pod.metadata.controller
    if owner is None or owner.kind != "PyTorchJob":
        return None
    found = needed(lookup, PYTORCHJOBS, pod, owner.name)
    specs = {name.lower(): each for name, each in found.spec.pytorch_replica_specs.items()}
    counts = {name: each.replicas for name, each in specs.items()}
    policy, least = found.spec.run_policy.scheduling_policy, found.spec.elastic_policy.min_replicas
    if least is None and policy.min_available is not None:
        least = max(0, policy.min_available - counts.get("master", 0))
    if least is not None and "worker" in counts:
        counts["worker"] = min(counts["worker"], least)
    roles = {name: Role(count) for name, count in counts.items()}
    role = pod.metadata.labels.get(_ROLE, "").lower()
    fragile = role in specs and specs[role].restart_policy == "Never"
    return Workload(
        gang=Gang(gang_id(pod, "pytorchjob", owner.name), roles, role, owner.uid),
        keys=found.metadata.keys,
        owner_key=f"{owner.uid}/{pod.metadata.name}",
        queue=policy.queue,
        warning=_FAILS_WHEN_PREEMPTED if fragile else None,
    )
