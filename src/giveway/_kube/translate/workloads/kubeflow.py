"""This is the adapter for Kubeflow's jobs, such as PyTorchJob and MPIJob. Each is a gang.

They have one shape, but for the name of the field that lists their types of replica.
"""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object, OwnerReference
from giveway._kube.translate.workloads.job import job_of
from giveway._kube.translate.workloads.other_schedulers import without_other_schedulers
from giveway._kube.translate.workloads.workload import (
    Gang,
    Role,
    Workload,
    deadline_warning,
    gang_id,
    require_owner,
)

_GROUP = "kubeflow.org"
_REPLICA_TYPE = "training.kubeflow.org/replica-type"
_JOB_ROLE = "training.kubeflow.org/job-role"
"""The MPI Operator gives a pod's type in this label instead."""

_RESTART_BY_DEFAULT = ("PyTorchJob", "PaddleJob")
_FAIL_WHATEVER_THE_POLICY = ("XGBoostJob", "MPIJob")
"""The first fails with any pod that does, and the second's launcher when it loses a worker."""
_FAILS_WHEN_PREEMPTED = "with restartPolicy {}, a preemption can fail this {}. Use OnFailure."


class ReplicaSpec(ApiStruct):
    """This describes the pods of one type, such as the workers."""

    replicas: int | None = None
    restart_policy: str = ""
    template: Pod = field(default_factory=Pod)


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
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None


class KubeflowJobSpec(ApiStruct):
    """This says which pods a job has, and how many of them it needs."""

    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    tf_replica_specs: dict[str, ReplicaSpec] = {}
    jax_replica_specs: dict[str, ReplicaSpec] = {}
    xgb_replica_specs: dict[str, ReplicaSpec] = {}
    paddle_replica_specs: dict[str, ReplicaSpec] = {}
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    launcher_creation_policy: str = "AtStartup"
    enable_dynamic_worker: bool = False
    """Whether a TFJob goes on when a worker fails."""
    elastic_policy: ElasticPolicy = field(default_factory=ElasticPolicy)
    run_policy: RunPolicy = field(default_factory=RunPolicy)

    @property
    def replica_specs(self) -> dict[str, ReplicaSpec]:
        """The types of replica, in lower case as the pods' labels have them."""
        specs = (
            self.pytorch_replica_specs
            or self.tf_replica_specs
            or self.jax_replica_specs
            or self.xgb_replica_specs
            or self.paddle_replica_specs
            or self.mpi_replica_specs
        )
        return {name.lower(): spec for name, spec in specs.items()}


class JobCondition(ApiStruct):
    """This is one of the states that a job is in, or has been in."""

    type: str = ""
    status: str = ""


class KubeflowJobStatus(ApiStruct):
    """This says how far a job has come."""

    conditions: tuple[JobCondition, ...] = ()


class KubeflowJob(Object):
    """This is one distributed training run, of any of Kubeflow's kinds."""

    spec: KubeflowJobSpec = field(default_factory=KubeflowJobSpec)
    status: KubeflowJobStatus = field(default_factory=KubeflowJobStatus)

    @property
    def has_finished(self) -> bool:
        """By default, those of its pods that still run are then left running."""
        return any(
            condition.type in ("Succeeded", "Failed") and condition.status == "True"
            for condition in self.status.conditions
        )


def _kind(plural: str, versions: tuple[str, ...] = ("v1",)) -> Kind[KubeflowJob]:
    return Kind(plural, KubeflowJob, _GROUP, versions, optional=True)


KINDS = {
    "PyTorchJob": _kind("pytorchjobs"),
    "TFJob": _kind("tfjobs"),
    "JAXJob": _kind("jaxjobs"),
    "XGBoostJob": _kind("xgboostjobs"),
    "PaddleJob": _kind("paddlejobs"),
    # The first is the MPI Operator's, and the second the Training Operator's.
    "MPIJob": _kind("mpijobs", ("v2beta1", "v1")),
}


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    owner = _owner_of(pod, lister)
    if owner is None:
        return None
    job = require_owner(lister, KINDS[owner.kind], pod, owner.name)
    labels = pod.metadata.labels
    role = (labels.get(_REPLICA_TYPE) or labels.get(_JOB_ROLE, "")).lower()
    is_a_jobs_pod = owner != pod.metadata.controller
    has_deadline = job.spec.run_policy.active_deadline_seconds and not is_a_jobs_pod
    workload = Workload(
        gang=Gang(gang_id(pod, owner.kind.lower(), owner.name), _roles(job.spec), role, owner.uid),
        keys=job.metadata.keys,
        owner_key=f"{owner.uid}/{role if is_a_jobs_pod else pod.metadata.name}",
        queue=job.spec.run_policy.scheduling_policy.queue,
        eviction_warning=None if is_a_jobs_pod else _eviction_warning(owner.kind, job, role),
        warnings=(deadline_warning(owner.kind),) if has_deadline else (),
    )
    templates = {name: spec.template for name, spec in job.spec.replica_specs.items()}
    return without_other_schedulers(workload, pod, templates)


def _owner_of(pod: Pod, lister: Lister) -> OwnerReference | None:
    """Return a pod's Kubeflow job. The MPI Operator has a Job between that and the launcher."""
    owner = pod.metadata.controller
    if _JOB_ROLE in pod.metadata.labels and (launcher := job_of(pod, lister)):
        owner = launcher.metadata.controller
    if owner is None or owner.kind not in KINDS:
        return None
    # Other projects have kinds of these names. A history's pods may not say which is theirs.
    return owner if owner.api_version.partition("/")[0] in (_GROUP, "") else None


def _roles(job: KubeflowJobSpec) -> dict[str, Role]:
    """Return how many pods of each type the job needs. If it is elastic, that is its minimum."""
    specs = job.replica_specs
    counts = {}
    for name, spec in specs.items():
        default = 0 if job.mpi_replica_specs and name == "worker" else 1
        counts[name] = default if spec.replicas is None else spec.replicas
    if "worker" in counts:
        min_workers = job.elastic_policy.min_replicas
        min_available = job.run_policy.scheduling_policy.min_available
        if min_workers is None and min_available is not None:
            others = sum(counts.values()) - counts["worker"]
            min_workers = max(0, min_available - others)
        if min_workers is not None:
            counts["worker"] = min(counts["worker"], min_workers)
    roles = {name: Role(count) for name, count in counts.items()}
    if job.launcher_creation_policy == "WaitForWorkersReady" and "launcher" in roles:
        roles["launcher"] = Role(counts["launcher"], specs["launcher"].template)
        if "worker" in roles:
            # The launcher is made only once every worker is ready, whatever the minimum.
            roles["worker"] = Role(specs["worker"].replicas or 0)
    return roles


def _eviction_warning(kind: str, job: KubeflowJob, role: str) -> str | None:
    spec = job.spec.replica_specs.get(role)
    if spec is None or job.has_finished:
        return None
    if kind in _FAIL_WHATEVER_THE_POLICY:
        return f"an evicted pod can fail this {kind}, whatever its restartPolicy."
    if job.spec.run_policy.backoff_limit == 0:
        return f"with backoffLimit 0, an evicted pod can fail this {kind}."
    policy = spec.restart_policy or ("OnFailure" if kind in _RESTART_BY_DEFAULT else "Never")
    # ExitCode tries again only after a code from 128, and a pod that has saved may exit with less.
    is_fragile = policy in ("Never", "ExitCode")
    if role == "worker" and job.spec.enable_dynamic_worker:
        is_fragile = policy == "ExitCode"
    return _FAILS_WHEN_PREEMPTED.format(policy, kind) if is_fragile else None
