"""This is the adapter for Kubeflow's PyTorchJobs. Each is a gang."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, require_owner

_REPLICA_TYPE = "training.kubeflow.org/replica-type"

_FAILS_WHEN_PREEMPTED = (
    "with restartPolicy Never, a preemption can fail this PyTorchJob. Use OnFailure or ExitCode."
)


class ReplicaSpec(ApiStruct):
    """This describes either the master or the workers."""

    replicas: int = 1
    restart_policy: str = "OnFailure"


class ElasticPolicy(ApiStruct):
    """This says with how few workers an elastic job can run."""

    min_replicas: int | None = None


class SchedulingPolicy(ApiStruct):
    """This is what a job tells a gang scheduler: its minimum size and its queue."""

    min_available: int | None = None
    queue: str = ""


class RunPolicy(ApiStruct):
    """This holds the settings that all of Kubeflow's jobs share."""

    scheduling_policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)


class PyTorchJobSpec(ApiStruct):
    """This says which pods a PyTorchJob has, and how many of them it needs."""

    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    elastic_policy: ElasticPolicy = field(default_factory=ElasticPolicy)
    run_policy: RunPolicy = field(default_factory=RunPolicy)


class PyTorchJob(Object):
    """A PyTorchJob is one distributed training run."""

    spec: PyTorchJobSpec = field(default_factory=PyTorchJobSpec)


PYTORCHJOBS = Kind("pytorchjobs", PyTorchJob, "kubeflow.org", optional=True)


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    owner = pod.metadata.controller
    if owner is None or owner.kind != "PyTorchJob":
        return None
    job = require_owner(lister, PYTORCHJOBS, pod, owner.name)
    specs = {name.lower(): spec for name, spec in job.spec.pytorch_replica_specs.items()}
    role = pod.metadata.labels.get(_REPLICA_TYPE, "").lower()
    never_restarts = role in specs and specs[role].restart_policy == "Never"
    return Workload(
        gang=Gang(gang_id(pod, "pytorchjob", owner.name), _roles(job, specs), role, owner.uid),
        keys=job.metadata.keys,
        owner_key=f"{owner.uid}/{pod.metadata.name}",
        queue=job.spec.run_policy.scheduling_policy.queue,
        eviction_warning=_FAILS_WHEN_PREEMPTED if never_restarts else None,
    )


def _roles(job: PyTorchJob, specs: dict[str, ReplicaSpec]) -> dict[str, Role]:
    """Return how many pods of each type the job needs. If it is elastic, that is its minimum."""
    counts = {name: spec.replicas for name, spec in specs.items()}
    min_workers = job.spec.elastic_policy.min_replicas
    min_available = job.spec.run_policy.scheduling_policy.min_available
    if min_workers is None and min_available is not None:
        min_workers = max(0, min_available - counts.get("master", 0))
    if min_workers is not None and "worker" in counts:
        counts["worker"] = min(counts["worker"], min_workers)
    return {name: Role(count) for name, count in counts.items()}
