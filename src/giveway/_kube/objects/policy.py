"""These structs are the PodDisruptionBudgets of the API group `policy`."""

from msgspec import field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, LabelSelector, Object


class PodDisruptionBudgetSpec(ApiStruct):
    """This says which pods a budget covers, and whether those that are not ready may always go."""

    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class PodDisruptionBudgetStatus(ApiStruct):
    """This is the disruption controller's count of a budget's pods."""

    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class PodDisruptionBudget(Object):
    """A PodDisruptionBudget limits how many of its pods may be evicted at a time."""

    spec: PodDisruptionBudgetSpec = field(default_factory=PodDisruptionBudgetSpec)
    status: PodDisruptionBudgetStatus = field(default_factory=PodDisruptionBudgetStatus)

    @property
    def allowed(self) -> int:
        """How many ready pods may be evicted. At -1, not even a pod that is not ready may be."""
        status = self.status
        if status.observed_generation < self.metadata.generation:
            return -1
        if status.disruptions_allowed:
            return status.disruptions_allowed
        is_healthy = status.current_healthy >= status.desired_healthy > 0
        return 0 if is_healthy else -1


DISRUPTION_BUDGETS = Kind("poddisruptionbudgets", PodDisruptionBudget, "policy")
