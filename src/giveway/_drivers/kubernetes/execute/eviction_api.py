"""This module calls the Eviction API, and says what its refusals and a stop's reason mean."""

import math
from collections.abc import Awaitable, Callable

from giveway._drivers.kubernetes.background_writer import timestamp
from giveway._kube.client.api import STRATEGIC_MERGE, Api, ApiError
from giveway._kube.objects.batch import DISRUPTION_TARGET
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import WRITTEN_AT_BINDING
from giveway._model.reasons import Cancelled, Cleared, Preempted, Reclaimed, Requeued, StopReason


async def post_eviction(api: Api, pod: Pod, seconds: int, **query: str) -> None:
    """Evict a pod, which then has so many seconds to exit."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name},
        "deleteOptions": delete_options(pod, seconds),
    }
    await making_room(api, pod, lambda: api.send("POST", f"{pod.path}/eviction", body, **query))


async def mark_as_disrupted(api: Api, pod: Pod, message: str) -> None:
    """Set the condition that an eviction would, by which a Job knows that its pod did not fail."""
    condition = {
        "type": DISRUPTION_TARGET,
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": message,
        "lastTransitionTime": timestamp(),
    }
    body = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
    await making_room(api, pod, lambda: api.patch(f"{pod.path}/status", body, STRATEGIC_MERGE))


async def making_room(api: Api, pod: Pod, write: Callable[[], Awaitable[None]]) -> None:
    """Make a write to a pod that is being stopped, even if its annotations are too long.

    A Binding adds ours unchecked, and from then on the API server may refuse every write.
    """
    try:
        await write()
    except ApiError as error:
        if error.status != 422 or "metadata.annotations" not in str(error):
            raise
        metadata = {"uid": pod.metadata.uid, "annotations": dict.fromkeys(WRITTEN_AT_BINDING)}
        await api.patch(pod.path, {"metadata": metadata})
        await write()


def delete_options(pod: Pod, seconds: int) -> dict[str, object]:
    return {"gracePeriodSeconds": seconds, "preconditions": {"uid": pod.metadata.uid}}


def whole_seconds(time_to_exit: float) -> int:
    # With a grace period of 0, the pod would vanish while its processes still held the GPUs.
    return max(1, math.ceil(time_to_exit))


def is_gone(error: ApiError) -> bool:
    return error.status == 404 or (error.status == 409 and "UID" in str(error))


def is_due_to_budgets(error: ApiError) -> bool:
    """Say whether a budget refused an eviction, or several cover the pod."""
    return error.is_disruption_budget or "PodDisruptionBudget" in str(error)


def overrides_budgets(reason: StopReason) -> bool:
    """Only a policy that allows this gives the scheduler the right to delete pods."""
    return isinstance(reason, Preempted) and reason.despite_budget is not None


def event_reason(reason: StopReason) -> str:
    match reason:
        case Preempted():
            return "Preempted"
        case Reclaimed():
            return "Reclaimed"
        case Cleared():
            return "Cleared"
        case Cancelled():
            return "Cancelled"
        case Requeued():
            return "Requeued"
        case _:
            return "Stopped"
