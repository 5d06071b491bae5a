"""This module finds the owner that can be suspended to stop a pod, and says what a stop costs it.

An owner that is suspended deletes its pods, counts no failure, and makes new ones as soon as it is
resumed. One whose pod is evicted counts a failure, and may never make another.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from giveway._kube.client.informer import Lister, ObjectKey
from giveway._kube.objects.batch import BatchJob
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object, OwnerReference
from giveway._kube.objects.ray_jobs import RAYJOBS, RayJob
from giveway._kube.translate.workloads import find
from giveway._kube.translate.workloads.kubeflow import KubeflowJob
from giveway._kube.translate.workloads.workload import Workload, deadline_warning

_IN_SPEC = ("spec", "suspend")
_IN_RUN_POLICY = ("spec", "runPolicy", "suspend")
_SUSPEND_FIELDS = {
    "jobs.batch": _IN_SPEC,
    "jobsets.jobset.x-k8s.io": _IN_SPEC,
    "trainjobs.trainer.kubeflow.org": _IN_SPEC,
    "rayjobs.ray.io": _IN_SPEC,
    "mpijobs.kubeflow.org": _IN_RUN_POLICY,
    "pytorchjobs.kubeflow.org": _IN_RUN_POLICY,
    "tfjobs.kubeflow.org": _IN_RUN_POLICY,
    "jaxjobs.kubeflow.org": _IN_RUN_POLICY,
    "xgboostjobs.kubeflow.org": _IN_RUN_POLICY,
    "paddlejobs.kubeflow.org": _IN_RUN_POLICY,
}
_RAYCLUSTERS = "rayclusters.ray.io"
"""A RayCluster leads from a pod to its RayJob. One that stands alone replaces evicted pods."""
_KINDS = {
    str(kind): kind
    for kind in (*find.KINDS, RAYJOBS)
    if str(kind) in (*_SUSPEND_FIELDS, _RAYCLUSTERS)
}
SUSPENDABLE = frozenset(kind for name, kind in _KINDS.items() if name in _SUSPEND_FIELDS)

_LONGEST_CHAIN = 3
"""A pod's Job, that Job's JobSet, and that JobSet's TrainJob."""
ADMITTED_BY_KUEUE = ("kueue.x-k8s.io/workload", "kueue.x-k8s.io/podset")
MANAGED_BY_KUEUE = "Kueue manages it"
HAS_FINISHED = "it has finished"

_A_RULE_FAILS_THE_JOB = (
    "a preemption can fail this Job for good, since a FailJob rule of its podFailurePolicy matches "
    "a pod that is stopped. Put first a rule with action Ignore, on the condition DisruptionTarget."
)


class Owner(NamedTuple):
    """An owner is the outermost object above a pod that has a field to suspend it by."""

    kind: Kind[Any]
    namespace: str
    reference: OwnerReference
    obstacle: str | None = None
    """Why it may not be suspended, if it may not."""

    @property
    def uid(self) -> str:
        return self.reference.uid

    @property
    def key(self) -> ObjectKey:
        return self.kind, self.namespace, self.reference.name

    @property
    def path(self) -> str:
        root = f"/apis/{self.reference.api_version}/namespaces/{self.namespace}"
        return f"{root}/{self.kind.plural}/{self.reference.name}"

    @property
    def suspend_field(self) -> tuple[str, ...]:
        return _SUSPEND_FIELDS[str(self.kind)]

    def __str__(self) -> str:
        return f"{self.reference.kind} {self.namespace}/{self.reference.name}"


def owner_of(pod: Pod, lister: Lister) -> Owner | None:
    """Follow a pod's controllers upwards, for as long as they are of kinds that we know."""
    namespace = pod.metadata.namespace
    owner = None
    reference = pod.metadata.controller
    for _ in range(_LONGEST_CHAIN):
        if reference is None or (kind := _kind_of(reference)) is None:
            break
        found = lister.get(kind, namespace, reference.name)
        is_submitter = kind is RAYJOBS and owner is not None  # It is no part of the RayCluster.
        if found is None or found.metadata.uid != reference.uid or is_submitter:
            return None  # What is left of the chain would be resumed by its controller.
        if kind in SUSPENDABLE:
            owner = Owner(kind, namespace, reference, _obstacle(pod, found))
        reference = found.metadata.controller
    return owner


def is_outermost(found: Object) -> bool:
    """Say whether an object that can be suspended is not part of another, as a JobSet's Job is."""
    controller = found.metadata.controller
    return controller is None or _kind_of(controller) is None


def with_owner(workload: Workload, pod: Pod, owner: Owner | None, lister: Lister) -> Workload:
    """Add whether a stop suspends the owner, and whether the work then comes back."""
    controller = pod.metadata.controller
    if owner is None or controller is None:
        return workload
    top = lister.get(owner.kind, owner.namespace, owner.reference.name)
    kind = _kind_of(controller)
    parent = lister.get(kind, owner.namespace, controller.name) if kind else None
    gang = workload.gang
    is_whole = gang is not None and gang.is_all_of_owner
    if isinstance(top, BatchJob):
        stopped_together = sum(role.count for role in gang.roles.values()) if gang else 1
        is_whole = top.most_pods_at_once <= stopped_together
    workload = replace(workload, suspends=is_whole and owner.obstacle is None)
    if isinstance(top, RayJob):
        return _of_ray_job(workload, top, owner)
    return _of_job(workload, parent) if isinstance(parent, BatchJob) else workload


def _of_job(workload: Workload, job: BatchJob) -> Workload:
    if job.spec.active_deadline_seconds:
        workload = _warned(workload, deadline_warning("Job"))
    # A suspended Job counts no failure, but still holds its deleted pods against FailJob rules.
    policy = job.spec.pod_failure_policy
    if policy.fails_job_on_a_disruption:
        return replace(
            workload, suspends=False, returns=False, eviction_warning=_A_RULE_FAILS_THE_JOB
        )
    workload = replace(workload, needs_disruption_condition=policy.can_fail_job)
    if job.spec.completions is None and job.status.succeeded:
        return replace(workload, returns=False)  # Such a Job makes no more pods.
    if workload.eviction_warning and not workload.suspends and not job.has_a_retry_left:
        warning = f"a preemption would fail this Job for good, since {workload.eviction_warning}"
        return replace(workload, returns=False, eviction_warning=warning)
    return workload


def _of_ray_job(workload: Workload, job: RayJob, owner: Owner) -> Workload:
    # Each run has a RayCluster of its own, so its history has to follow the RayJob.
    if gang := workload.gang:
        workload = replace(
            workload, gang=replace(gang, lineage=owner.uid), owner_key=f"{owner.uid}/{gang.role}"
        )
    if job.spec.active_deadline_seconds:
        workload = _warned(workload, deadline_warning("RayJob"))
    if job.spec.pre_running_deadline_seconds:
        workload = _warned(workload, deadline_warning("RayJob", "preRunningDeadlineSeconds"))
    if owner.obstacle is None or job.has_finished:
        return workload
    returns = job.status.failed < job.spec.backoff_limit
    outcome = "counts against its backoffLimit" if returns else "would fail it for good"
    warning = f"this RayJob cannot be suspended, as {owner.obstacle}. A preemption {outcome}."
    return replace(workload, returns=returns, eviction_warning=warning)


def _warned(workload: Workload, warning: str) -> Workload:
    return replace(workload, warnings=(*workload.warnings, warning))


def _kind_of(reference: OwnerReference) -> Kind[Any] | None:
    group, _, version = reference.api_version.partition("/")
    kind = _KINDS.get(f"{reference.kind.lower()}s.{group}")
    # The version becomes part of a path, and a pod's author can write anything there.
    return kind if kind and version in kind.versions else None


def _obstacle(pod: Pod, owner: Object) -> str | None:
    # Kueue would resume it at once, and could not be told from us if it suspended it meanwhile.
    metadata = pod.metadata
    if any(key in metadata.annotations or key in metadata.labels for key in ADMITTED_BY_KUEUE):
        return MANAGED_BY_KUEUE
    if isinstance(owner, RayJob | KubeflowJob) and owner.has_finished:
        return HAS_FINISHED  # Kubeflow would do nothing, and KubeRay delete what was to be kept.
    if isinstance(owner, RayJob):
        if owner.spec.submission_mode == "InteractiveMode":
            return "nothing would submit its work again in InteractiveMode"
        # KubeRay fails it for good if these meet the shutdownAfterJobFinishes that it needs.
        strategy = owner.spec.deletion_strategy
        if strategy.deletion_rules:
            return "KubeRay does not allow that with deletionRules"
        if "DeleteNone" in (strategy.on_success.policy, strategy.on_failure.policy):
            return "KubeRay does not allow that with the deletion policy DeleteNone"
    return None
