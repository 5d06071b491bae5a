"""This is the adapter for JobSets, and for TrainJobs, which run as JobSets.

The Jobs of a JobSet that run at the same time form one gang.
"""

from msgspec import field
from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.batch import COMPLETION_INDEX, JobTemplateSpec
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads import job
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, require_owner

_JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
_REPLICATED_JOB_NAME = "jobset.sigs.k8s.io/replicatedjob-name"
_EXCLUSIVE_TOPOLOGY = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_NODE_SELECTOR_STRATEGY = "alpha.jobset.sigs.k8s.io/node-selector"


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


JOBSETS = Kind("jobsets", JobSet, "jobset.x-k8s.io", ("v1alpha2",), optional=True)
TRAINJOBS = Kind("trainjobs", Object, "trainer.kubeflow.org", ("v1alpha1",), optional=True)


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
        keys = require_owner(lister, TRAINJOBS, pod, owner.name).metadata.keys | keys
    return replace(workload, gang=_gang_of(pod, jobset), keys=keys | workload.keys)


def _gang_of(pod: Pod, jobset: JobSet) -> Gang | None:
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

    roles = {}
    own_role = own_job
    for position, replicated in enumerate(stage):
        template = replicated.template.spec.template
        pods_per_job = replicated.template.spec.wanted_pods()
        is_deferred = (starts_in_order and position > 0) or any(
            dependency.name in names_in_stage for dependency in replicated.depends_on
        )
        deferred_template = template if is_deferred else None
        if pods_per_job > 1 and _places_leaders_first(jobset, replicated):
            followers = f"{replicated.name}/followers"
            roles[replicated.name] = Role(replicated.replicas, deferred_template)
            roles[followers] = Role(replicated.replicas * (pods_per_job - 1), template)
            if replicated.name == own_job and pod.metadata.annotations.get(COMPLETION_INDEX) != "0":
                own_role = followers
        else:
            roles[replicated.name] = Role(replicated.replicas * pods_per_job, deferred_template)

    name = jobset.metadata.name
    if prerequisites[own_job]:
        name += f"/{stage[0].name}"
    return Gang(gang_id(pod, "jobset", name), roles, own_role, jobset.metadata.uid)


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
