"""This module describes any scheduler's pod, even if its owner cannot be read."""

from typing import NamedTuple

from giveway._audit.fleet import SETTLING_TIME, Rank
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._kube.client.informer import Lister
from giveway._kube.objects.container_states import (
    PODS_WITH_CONTAINER_STATES,
    ContainerRunStatus,
    PodRunStatus,
)
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.gpu_request import models_of
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.owners import ownership_of
from giveway._policy.admission import tier_of_priority
from giveway._policy.schema import Policy
from giveway._protocol.units import show_duration

_STARTING_REASONS = ("", "ContainerCreating", "PodInitializing")


class PodDescription(NamedTuple):
    """This says which job a pod is part of, whose it is, and how important."""

    job_id: str
    """The id of its gang, or else its own."""
    min_size: int | None
    """How many pods its gang needs, if that is known."""
    team: str
    tier: str
    """Its tier's name; else its priority class; else its priority."""
    rank: Rank
    interactive: bool
    serving: bool
    models: tuple[str, ...]


def describe_pod(pod: Pod, lister: Lister, policy: Policy) -> PodDescription:
    ownership = ownership_of(pod, lister)
    tier_names = [tier.name for tier in policy.tiers]
    tier = ownership.keys.get(f"{PREFIX}tier")
    if tier not in tier_names:
        tier = _tier_of_priority_class(pod, policy)
    if tier:
        rank = Rank(tier_names.index(tier))
    else:
        rank = Rank(tier_names.index(policy.default_tier), -pod.spec.priority)
    return PodDescription(
        job_id=ownership.job,
        min_size=ownership.min_size,
        team=default_attributes(pod, policy).team,
        tier=tier or pod.spec.priority_class_name or f"priority {pod.spec.priority}",
        rank=rank,
        interactive=ownership.interactive,
        serving=ownership.serving,
        models=_accepted_models(ownership.keys),
    )


def _tier_of_priority_class(pod: Pod, policy: Policy) -> str | None:
    if not pod.spec.priority_class_name:
        return None
    return tier_of_priority(policy, pod.spec.priority_class_name, pod.spec.priority)


def _accepted_models(keys: Keys) -> tuple[str, ...]:
    try:
        return models_of(keys)
    except NotSchedulable:
        return ()


def not_running_reason(pod: Pod, objects: ClusterObjects, now: float) -> str | None:
    """Return why none of a pod's GPU containers is running or starting, if none is."""
    meta = pod.metadata
    if meta.deletion_timestamp:
        overdue = now - meta.deletion_timestamp.timestamp()
        if overdue < SETTLING_TIME:
            return None
        return f"It was deleted, and should have terminated {show_duration(overdue)} ago"

    states = objects.cache.get(PODS_WITH_CONTAINER_STATES, meta.namespace, meta.name)
    if states is None:
        return None
    reasons = [_reason_of(container) for container in _deciding_containers(pod, states.status)]
    return reasons[0] if reasons and all(reasons) else None


def _deciding_containers(pod: Pod, status: PodRunStatus) -> list[ContainerRunStatus]:
    """Return a stuck init container; else the containers with GPUs; else all the containers."""
    if pod.status.phase == "Pending":
        for container in reversed(status.init_container_statuses):
            if _stuck_reason(container):
                return [container]
    with_gpus = {
        container.name
        for container in pod.spec.containers
        if container.resources and any(map(is_gpu, container.resources.limits))
    }
    if not with_gpus:
        return list(status.container_statuses)
    return [container for container in status.container_statuses if container.name in with_gpus]


def _stuck_reason(container: ContainerRunStatus) -> str | None:
    waiting = container.state.waiting
    return waiting.reason if waiting and waiting.reason not in _STARTING_REASONS else None


def _reason_of(container: ContainerRunStatus) -> str | None:
    """Return why a container is not running, or None if it is running or starting."""
    if stuck := _stuck_reason(container):
        reason = f"Its container {container.name} is in {stuck}"
        if container.restart_count > 1:
            reason += f", after {container.restart_count} restarts"
        return reason
    if terminated := container.state.terminated:
        outcome = f"failed with code {terminated.exit_code}" if terminated.exit_code else "finished"
        return f"Its container {container.name} has {outcome}, but the pod has not ended"
    return None
