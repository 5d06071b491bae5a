"""These structs are the PodDisruptionBudgets of the API group `policy`."""

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, LabelSelector, Object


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


DISRUPTION_BUDGETS = Kind("poddisruptionbudgets", PodDisruptionBudget, "policy")
