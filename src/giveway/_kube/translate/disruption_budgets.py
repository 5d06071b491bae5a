"""PodDisruptionBudgets, counted as the Eviction API counts them."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.translate.constraints import requirements_of
from giveway._model.constraints import selects

OVERLAP = "overlap"
"""Kubernetes evicts no pod that two budgets select, so their overlap allows nothing."""


def disruption_of(pod: Pod, lookup: Lister) -> tuple[str, int] | None:
    """The budget that evicting a pod would draw on, and by how much."""
    meta = pod.metadata
    if pod.status.phase != "Running":
        return None
    covering = [
        budget
        for budget in lookup.by_name(DISRUPTION_BUDGETS, meta.namespace).values()
        if selects((requirements_of(budget.spec.selector),), meta.labels)
    ]
    if len(covering) != 1:
        return (OVERLAP, 1) if covering else None
    condition = pod.condition("Ready")
    ready = condition is not None and condition.status == "True"
    if not ready and covering[0].spec.unhealthy_pod_eviction_policy == "AlwaysAllow":
        return None
    return f"{meta.namespace}/{covering[0].metadata.name}", int(ready)
