"""This module counts a pod against its PodDisruptionBudget, as the Eviction API does."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.translate.constraints import requirements_of
from giveway._model.constraints import selects
from giveway._model.reasons import OVERLAP


def disruption_of(pod: Pod, lister: Lister) -> tuple[str, int] | None:
    """Return the budget that evicting a pod would draw on, and how many disruptions it takes.

    A pod that has yet to run takes none. Its budget is named even so, since it will bind later.
    """
    meta = pod.metadata
    budgets = [
        budget
        for budget in lister.by_name(DISRUPTION_BUDGETS, meta.namespace).values()
        if selects((requirements_of(budget.spec.selector),), meta.labels)
    ]
    if not budgets:
        return None
    budget = budgets[0]
    name = f"{meta.namespace}/{budget.metadata.name}"
    if pod.status.phase != "Running":
        return name, 0
    if len(budgets) > 1:
        return OVERLAP, 1
    ready = pod.condition("Ready")
    if ready and ready.status == "True":
        return name, 1
    if budget.spec.unhealthy_pod_eviction_policy == "AlwaysAllow":
        return None
    return name, 0
