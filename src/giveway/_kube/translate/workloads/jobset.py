"""JobSet, and TrainJob, which runs as one. The Jobs that run at the same time form a gang."""

from msgspec import field
from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads import job
from giveway._kube.translate.workloads.workload import Gang, Role, Workload, gang_id, needed

_NAME = "jobset.sigs.k8s.io/jobset-name"
_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"


class JobTemplateSpec(job.JobSize):
    template: Pod = field(default_factory=Pod)


class JobTemplate(Object):
    spec: JobTemplateSpec = field(default_factory=JobTemplateSpec)


class Dependency(ApiStruct):
    name: str
    status: str


class ReplicatedJob(ApiStruct):
    name: str
    template: JobTemplate
    replicas: int = 1
    depends_on: tuple[Dependency, ...] = ()


class StartupPolicy(ApiStruct):
    startup_policy_order: str = "AnyOrder"


class JobSetSpec(ApiStruct):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = field(default_factory=StartupPolicy)


class JobSet(Object):
    spec: JobSetSpec = field(default_factory=JobSetSpec)


JOBSETS = Kind("jobsets", JobSet, "jobset.x-k8s.io", ("v1alpha2",), optional=True)
TRAINJOBS = Kind("trainjobs", Object, "trainer.kubeflow.org", ("v1alpha1",), optional=True)


def adapt(pod: Pod, lookup: Lister) -> Workload | None:
    labels = pod.metadata.labels
    if _NAME not in labels or (workload := job.adapt(pod, lookup)) is None:
        return None
    jobset = needed(lookup, JOBSETS, pod, labels[_NAME])
    keys, owner = jobset.metadata.keys, jobset.metadata.controller
    if owner and owner.kind == "TrainJob":
        keys = needed(lookup, TRAINJOBS, pod, owner.name).metadata.keys | keys
    return replace(workload, gang=_gang(pod, jobset), keys=keys | workload.keys)


def _gang(pod: Pod, jobset: JobSet) -> Gang | None:
    own, spec = pod.metadata.labels.get(_REPLICATED_JOB, ""), jobset.spec
    after = _completed_first(spec)
    if own not in after:
        return None
    together = [each for each in spec.replicated_jobs if after[each.name] == after[own]]
    names = {each.name for each in together}
    in_order = spec.startup_policy.startup_policy_order == "InOrder"
    roles, role = {}, own
    for place, each in enumerate(together):
        template, pods = each.template.spec.template, each.template.spec.at_once()
        waits = any(other.name in names for other in each.depends_on) or (in_order and place > 0)
        late = template if waits else None
        annotations = jobset.metadata.annotations | each.template.metadata.annotations
        if _EXCLUSIVE in annotations and _BY_NODE_SELECTOR not in annotations and pods > 1:
            # A Job's other pods are not made until its first has a node.
            roles[each.name] = Role(each.replicas, late)
            roles[f"{each.name}/followers"] = Role(each.replicas * (pods - 1), template)
            if each.name == own and pod.metadata.annotations.get(job.INDEX) != "0":
                role = f"{own}/followers"
        else:
            roles[each.name] = Role(each.replicas * pods, late)
    name = jobset.metadata.name + (f"/{together[0].name}" if after[own] else "")
    return Gang(gang_id(pod, "jobset", name), roles, role, jobset.metadata.uid)


def _completed_first(spec: JobSetSpec) -> dict[str, set[str]]:
    """For each Job, those that must complete before it starts. One depends on earlier ones only."""
    after: dict[str, set[str]] = {}
    for each in spec.replicated_jobs:
        after[each.name] = {other.name for other in each.depends_on if other.status == "Complete"}
        after[each.name].update(*(after.get(other.name, ()) for other in each.depends_on))
    return after
