"""This is the adapter for Jobs. A Job is a gang only if its keys say so."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.batch import COMPLETION_INDEX, JOBS, BatchJob
from giveway._kube.objects.core import Pod
from giveway._kube.translate.workloads.workload import Workload, require_owner

_COUNTS_PREEMPTIONS = (
    "an evicted pod counts against this Job's backoffLimit. Add a podFailurePolicy rule with "
    "action Ignore, on the pod condition DisruptionTarget."
)


def job_of(pod: Pod, lister: Lister) -> BatchJob | None:
    """Return the Job that controls a pod, if one does."""
    owner = pod.metadata.controller
    if owner is None or (owner.kind, owner.api_version) != ("Job", "batch/v1"):
        return None
    return require_owner(lister, JOBS, pod, owner.name)


def adapt(pod: Pod, lister: Lister) -> Workload | None:
    job = job_of(pod, lister)
    if job is None:
        return None
    counts_evictions = not job.spec.pod_failure_policy.ignores_disruptions
    return Workload(
        keys=job.metadata.keys,
        owner_key=f"{job.metadata.uid}/{pod.metadata.annotations.get(COMPLETION_INDEX, '')}",
        backs_off=True,
        fails_others=counts_evictions and job.most_pods_at_once > 1,
        eviction_warning=_COUNTS_PREEMPTIONS if counts_evictions else None,
    )
