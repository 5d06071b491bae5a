"""Job. It is no gang unless it says so."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.workloads.workload import Workload, needed

INDEX = "batch.kubernetes.io/job-completion-index"

_COUNTS_PREEMPTIONS = (
    "each preemption counts against this Job's backoffLimit. Add a podFailurePolicy rule with "
    "action Ignore, on the pod condition DisruptionTarget."
)


class OnCondition(ApiStruct):
    type: str


class FailureRule(ApiStruct):
    action: str
    on_pod_conditions: tuple[OnCondition, ...] | None = None


class FailurePolicy(ApiStruct):
    rules: tuple[FailureRule, ...] = ()


class JobSize(ApiStruct):
    parallelism: int = 1
    completions: int | None = None

    def at_once(self, succeeded: int = 0) -> int:
        if self.completions is None:
            return 0 if succeeded else self.parallelism
        return max(0, min(self.parallelism, self.completions - succeeded))


class JobSpec(JobSize):
    pod_failure_policy: FailurePolicy = field(default_factory=FailurePolicy)


class JobStatus(ApiStruct):
    succeeded: int = 0


class BatchJob(Object):
    spec: JobSpec = field(default_factory=JobSpec)
    status: JobStatus = field(default_factory=JobStatus)


JOBS = Kind("jobs", BatchJob, "batch")


def job_of(pod: Pod, lookup: Lister) -> BatchJob | None:
    owner = pod.metadata.controller
    if owner is None or (owner.kind, owner.api_version) != ("Job", "batch/v1"):
        return None
    return needed(lookup, JOBS, pod, owner.name)


def adapt(pod: Pod, lookup: Lister) -> Workload | None:
    job = job_of(pod, lookup)
    if job is None:
        return None
    forgives = any(
        rule.action == "Ignore" and condition.type == "DisruptionTarget"
        for rule in job.spec.pod_failure_policy.rules
        for condition in rule.on_pod_conditions or ()
    )
    spec, done = job.spec, job.status.succeeded
    at_once = spec.parallelism if spec.completions is None else spec.at_once(done)
    return Workload(
        keys=job.metadata.keys,
        owner_key=f"{job.metadata.uid}/{pod.metadata.annotations.get(INDEX, '')}",
        backs_off=True,
        fails_others=not forgives and at_once > 1,
        warning=None if forgives else _COUNTS_PREEMPTIONS,
    )
