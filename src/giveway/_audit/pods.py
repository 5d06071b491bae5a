"""What a pod is, whichever scheduler has it and whether or not its owner can be read."""

import contextlib
from typing import NamedTuple

from giveway._audit.fleet import SETTLES_WITHIN, Importance
from giveway._audit.objects import Objects
from giveway._kube.client.informer import Lister
from giveway._kube.objects.container_states import PODS_WITH_CONTAINER_STATES
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.gpu_request import models_of
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.owners import ownership_of
from giveway._policy.admission import tier_of_priority
from giveway._policy.schema import Policy
from giveway._protocol.units import show_duration

_STARTING = ("", "ContainerCreating", "PodInitializing")


class Nature(NamedTuple):
    """`job` is its gang's name, or its own. A gang's `least` is None if it is not known."""

    job: str
    least: int | None
    team: str
    tier: str
    importance: Importance
    interactive: bool
    serving: bool
    models: tuple[str, ...]


def nature_of(pod: Pod, lookup: Lister, policy: Policy) -> Nature:
    job, least, keys, interactive, serving = ownership_of(pod, lookup)
    spec, names = pod.spec, [tier.name for tier in policy.tiers]
    tier = keys.get(f"{PREFIX}tier")
    if tier not in names:
        tier = (
            tier_of_priority(policy, spec.priority_class_name, spec.priority)
            if spec.priority_class_name
            else None
        )
    models: tuple[str, ...] = ()
    with contextlib.suppress(NotSchedulable):
        models = models_of(keys)
    return Nature(
        job,
        least,
        team=default_attributes(pod, policy).team,
        tier=tier or spec.priority_class_name or f"priority {spec.priority}",
        importance=(names.index(tier or policy.default_tier), 0 if tier else -spec.priority),
        interactive=interactive,
        serving=serving,
        models=models,
    )


def trouble_of(pod: Pod, objects: Objects, now: float) -> str | None:
    """Why none of the containers that have its GPUs is running, or about to."""
    if due := pod.metadata.deletion_timestamp:
        late = now - due.timestamp()
        said_of_it = f"It was deleted, and should have gone {show_duration(late)} ago"
        return said_of_it if late >= SETTLES_WITHIN else None
    health = objects.mirror.get(
        PODS_WITH_CONTAINER_STATES, pod.metadata.namespace, pod.metadata.name
    )
    if health is None:
        return None
    with_gpus = {
        c.name for c in pod.spec.containers if c.resources and any(map(is_gpu, c.resources.limits))
    }
    own = [
        each for each in health.status.container_statuses if each.name in with_gpus or not with_gpus
    ]
    for each in health.status.init_container_statuses:
        if (
            pod.status.phase == "Pending"
            and each.state.waiting
            and each.state.waiting.reason not in _STARTING
        ):
            own = [each]
    said = []
    for each in own:
        waiting, ended = each.state.waiting, each.state.terminated
        if waiting and waiting.reason not in _STARTING:
            restarts = f", after {each.restart_count} restarts" * (each.restart_count > 1)
            said.append(f"Its container {each.name} is in {waiting.reason}{restarts}")
        elif ended:
            how = f"failed with code {ended.exit_code}" if ended.exit_code else "finished"
            said.append(f"Its container {each.name} has {how}, and the pod lives on")
    return said[0] if said and len(said) == len(own) else None
