"""This is the adapter for JobSets, and for TrainJobs, which run as JobSets.

The Jobs of a JobSet that run at the same time form one gang.
"""

from msgspec import field
from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.batch import COMPLETION_INDEX, JOBS, BatchJobStatus, JobTemplateSpec
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads import job
from giveway._kube.translate.workloads.other_schedulers import without_other_schedulers
from giveway._kube.translate.workloads.workload import (
    Gang,
    Role,
    Workload,
    deadline_warning,
    gang_id,
    require_owner,
)

_JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
_REPLICATED_JOB_NAME = "jobset.sigs.k8s.io/replicatedjob-name"
_EXCLUSIVE_TOPOLOGY = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_NODE_SELECTOR_STRATEGY = "alpha.jobset.sigs.k8s.io/node-selector"
_RESTART_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
_MAX_JOBS_READ = 32
"""Each waiting pod reads this many Jobs at most. Past that, only pods tell what has succeeded."""


class DependsOn(ApiStruct):
    """This names an earlier replicated job that must be Ready or Complete before one starts."""

    name: str
    status: str


class ReplicatedJob(ApiStruct):
    """A replicated job is a number of Jobs that are made from one template."""

    name: str
    template: JobTemplateSpec
    replicas: int = 1
    depends_on: tuple[DependsOn, ...] = ()


class StartupPolicy(ApiStruct):
    """This says whether the replicated jobs start in order, or all at once."""

    startup_policy_order: str = "AnyOrder"


class JobSetSpec(ApiStruct):
    """This lists a JobSet's replicated jobs, and says in what order they start."""

    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = field(default_factory=StartupPolicy)


class JobSet(Object):
    """A JobSet is a group of Jobs that are managed as one."""

    spec: JobSetSpec = field(default_factory=JobSetSpec)


class TrainJobSpec(ApiStruct):
    """This is the part of a TrainJob that its JobSet does not repeat."""

    active_deadline_seconds: int = 0


class TrainJob(Object):
    """A TrainJob makes one JobSet, from the template in its runtime."""

    spec: TrainJobSpec = field(default_factory=TrainJobSpec)


JOBSETS = Kind("jobsets", JobSet, "jobset.x-k8s.io", ("v1alpha2",), optional=True)
TRAINJOBS = Kind("trainjobs", TrainJob, "trainer.kubeflow.org", ("v1alpha1",), optional=True)


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    name = pod.metadata.labels.get(_JOBSET_NAME)
    if name is None:
        return None
    workload = job.adapt(pod, lister)
    if workload is None:
        return None
    jobset = require_owner(lister, JOBSETS, pod, name)
    keys = jobset.metadata.keys
    owner = jobset.metadata.controller
    if owner and owner.kind == "TrainJob":
        train_job = require_owner(lister, TRAINJOBS, pod, owner.name)
        keys = train_job.metadata.keys | keys
        if train_job.spec.active_deadline_seconds:
            warnings = (*workload.warnings, deadline_warning("TrainJob"))
            workload = replace(workload, warnings=warnings)
    workload = replace(workload, gang=_gang_of(pod, jobset, lister), keys=keys | workload.keys)
    templates = {
        role: replicated.template.spec.template
        for replicated in jobset.spec.replicated_jobs
        for role in (replicated.name, _followers_of(replicated))
    }
    return without_other_schedulers(workload, pod, templates)


def _gang_of(pod: Pod, jobset: JobSet, lister: Lister) -> Gang | None:
    spec = jobset.spec
    own_job = pod.metadata.labels.get(_REPLICATED_JOB_NAME, "")
    prerequisites = _prerequisites(spec)
    if own_job not in prerequisites:
        return None
    # Jobs that wait for the same others to complete run at the same time.
    stage = [
        replicated
        for replicated in spec.replicated_jobs
        if prerequisites[replicated.name] == prerequisites[own_job]
    ]
    names_in_stage = {replicated.name for replicated in stage}
    starts_in_order = spec.startup_policy.startup_policy_order == "InOrder"
    # A JobSet that is resumed makes no pod again that has succeeded, even if that pod is gone.
    reads_jobs = (
        not pod.spec.node_name and sum(abs(each.replicas) for each in stage) <= _MAX_JOBS_READ
    )

    roles = {}
    own_role = own_job
    for position, replicated in enumerate(stage):
        template = replicated.template.spec.template
        size = replicated.template.spec
        begun = _statuses_of_jobs(pod, jobset, replicated, lister) if reads_jobs else []
        pods = sum(size.wanted_pods(status.succeeded) for status in begun)
        pods += (replicated.replicas - len(begun)) * size.wanted_pods()
        is_deferred = (starts_in_order and position > 0) or any(
            dependency.name in names_in_stage for dependency in replicated.depends_on
        )
        deferred_template = template if is_deferred else None
        if size.wanted_pods() > 1 and _places_leaders_first(jobset, replicated):
            followers = _followers_of(replicated)
            done = sum(status.completed_indexes.startswith("0") for status in begun)
            leaders = min(pods, replicated.replicas - done)
            roles[replicated.name] = Role(leaders, deferred_template)
            roles[followers] = Role(pods - leaders, template)
            if replicated.name == own_job and pod.metadata.annotations.get(COMPLETION_INDEX) != "0":
                own_role = followers
        else:
            roles[replicated.name] = Role(pods, deferred_template)

    name = jobset.metadata.name
    if prerequisites[own_job]:
        name += f"/{stage[0].name}"
    return Gang(
        gang_id(pod, "jobset", name),
        roles,
        own_role,
        jobset.metadata.uid,
        excludes_succeeded=reads_jobs,
        is_all_of_owner=_runs_alone(names_in_stage, prerequisites),
    )


def _runs_alone(stage: set[str], prerequisites: dict[str, set[str]]) -> bool:
    """Return whether every other Job completes before a stage starts, or starts after it has."""
    earlier = prerequisites[next(iter(stage))]
    return all(
        name in stage or name in earlier or stage <= awaited
        for name, awaited in prerequisites.items()
    )


def _followers_of(replicated: ReplicatedJob) -> str:
    return f"{replicated.name}/followers"


def _statuses_of_jobs(
    pod: Pod, jobset: JobSet, replicated: ReplicatedJob, lister: Lister
) -> list[BatchJobStatus]:
    """Return how far a replicated job's Jobs have come, since the JobSet last started afresh."""
    attempt = pod.metadata.labels.get(_RESTART_ATTEMPT)
    prefix = f"{jobset.metadata.name}-{replicated.name}"
    jobs = (
        lister.get(JOBS, pod.metadata.namespace, f"{prefix}-{index}")
        for index in range(replicated.replicas)
    )
    return [
        found.status
        for found in jobs
        if found
        and found.metadata.labels.get(_RESTART_ATTEMPT) == attempt
        and any(owner.uid == jobset.metadata.uid for owner in found.metadata.owner_references)
    ]


def _places_leaders_first(jobset: JobSet, replicated: ReplicatedJob) -> bool:
    """Return whether a Job's other pods are not made until its first pod has a node."""
    annotations = jobset.metadata.annotations | replicated.template.metadata.annotations
    return _EXCLUSIVE_TOPOLOGY in annotations and _NODE_SELECTOR_STRATEGY not in annotations


def _prerequisites(spec: JobSetSpec) -> dict[str, set[str]]:
    """Return, for each replicated job, all those that must complete before it starts."""
    prerequisites: dict[str, set[str]] = {}
    # One pass is enough, since a job can depend only on earlier ones.
    for replicated in spec.replicated_jobs:
        names: set[str] = set()
        prerequisites[replicated.name] = names
        for dependency in replicated.depends_on:
            if dependency.status == "Complete":
                names.add(dependency.name)
            names.update(prerequisites.get(dependency.name, ()))
    return prerequisites
