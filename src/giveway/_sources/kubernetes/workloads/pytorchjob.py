"""Kubeflow's PyTorchJob."""

from msgspec import field

from giveway._sources.kubernetes.kinds import Kind
from giveway._sources.kubernetes.mirror import Lookup
from giveway._sources.kubernetes.objects import Object, Pod, Slim
from giveway._sources.kubernetes.workloads.workload import Gang, Role, Workload, gang_id, needed

_ROLE = "training.kubeflow.org/replica-type"

_FAILS_WHEN_PREEMPTED = (
    "with restartPolicy Never, a preemption can fail this PyTorchJob. Use OnFailure or ExitCode."
)


class Replicas(Slim):
    replicas: int = 1
    restart_policy: str = "OnFailure"


class ElasticPolicy(Slim):
    min_replicas: int | None = None


class SchedulingPolicy(Slim):
    min_available: int | None = None
    queue: str = ""


class RunPolicy(Slim):
    scheduling_policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)


class PyTorchJobSpec(Slim):
    pytorch_replica_specs: dict[str, Replicas] = {}
    elastic_policy: ElasticPolicy = field(default_factory=ElasticPolicy)
    run_policy: RunPolicy = field(default_factory=RunPolicy)


class PyTorchJob(Object):
    spec: PyTorchJobSpec = field(default_factory=PyTorchJobSpec)


PYTORCHJOBS = Kind("pytorchjobs", PyTorchJob, "kubeflow.org", optional=True)


def adapt(pod: Pod, lookup: Lookup) -> Workload | None:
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
        lineage=f"{owner.uid}/{pod.metadata.name}",
        queue=policy.queue,
        warning=_FAILS_WHEN_PREEMPTED if fragile else None,
    )
