"""PodDisruptionBudgets, counted as the Eviction API counts them."""

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import ApiStruct, LabelSelector, Object, Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.translate.constraints import checks_of
from giveway._model.constraints import selects

SEVERAL = "overlap"
"""Kubernetes evicts no pod that two budgets select, so their overlap allows nothing."""


class BudgetSpec(ApiStruct):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class BudgetStatus(ApiStruct):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class PodDisruptionBudget(Object):
    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)

    @property
    def allowed(self) -> int:
        """Below 0, not even a pod that is not ready may go."""
        status = self.status
        if status.observed_generation < self.metadata.generation:
            return -1
        healthy = status.current_healthy >= status.desired_healthy > 0
        return status.disruptions_allowed or (0 if healthy else -1)


BUDGETS = Kind("poddisruptionbudgets", PodDisruptionBudget, "policy")


def charge_of(pod: Pod, lookup: Lister) -> tuple[str, int] | None:
    """The budget that evicting a pod would draw on, and by how much."""
    meta = pod.metadata
    if pod.status.phase != "Running":
        return None
    covering = [
        budget
        for budget in lookup.named(BUDGETS, meta.namespace).values()
        if selects((checks_of(budget.spec.selector),), meta.labels)
    ]
    if len(covering) != 1:
        return (SEVERAL, 1) if covering else None
    condition = pod.condition("Ready")
    ready = condition is not None and condition.status == "True"
    if not ready and covering[0].spec.unhealthy_pod_eviction_policy == "AlwaysAllow":
        return None
    return f"{meta.namespace}/{covering[0].metadata.name}", int(ready)
