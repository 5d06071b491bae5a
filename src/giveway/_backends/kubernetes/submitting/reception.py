"""This module waits a moment for what the cluster makes of a new Job.

Only the scheduler knows its policy, and only the API server its rules for pods. Neither says
anything until the Job's controller has tried to make a pod.
"""

import asyncio
import json
import time
from typing import NamedTuple

import msgspec

from giveway._backends.kubernetes.admission import in_words_of_options
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.stored.ending import ENDED
from giveway._kube.translate.not_schedulable import PendingReason

_WAIT_FOR = 10.0
_FIRST_PAUSE = 0.03
_LONGEST_PAUSE = 0.5
_REFUSALS = (PendingReason.INVALID, PendingReason.UNSUPPORTED)


class Reception(NamedTuple):
    """With neither a refusal nor a warning, the Job is in the scheduler's hands."""

    refusal: str | None = None
    warning: str | None = None


async def reception_of(
    api: Api, job_path: str, namespace: str, uid: str, *, is_led: bool
) -> Reception:
    """Without `is_led`, no scheduler is there to answer, and a pod that exists is enough."""
    give_up_at = time.monotonic() + _WAIT_FOR
    pause = _FIRST_PAUSE
    try:
        while time.monotonic() < give_up_at:
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            if pod := await _first_pod(api, namespace, uid):
                reception = _of_pod(pod) if is_led else Reception()
            else:
                reception = await _without_pods(api, job_path, namespace, uid)
            if reception is not None:
                return reception
    except ApiError as error:
        return Reception(warning=f"whether the scheduler accepts the job is not known: {error}")
    return Reception(
        warning="the scheduler has not looked at the job yet. Ask 'giveway why' later."
    )


async def _first_pod(api: Api, namespace: str, uid: str) -> Pod | None:
    query = {"labelSelector": f"batch.kubernetes.io/controller-uid={uid}", "limit": "1"}
    pods = json.loads(await api.get(f"/api/v1/namespaces/{namespace}/pods", query))["items"]
    return msgspec.convert(pods[0], Pod) if pods else None


def _of_pod(pod: Pod) -> Reception | None:
    condition = pod.condition("PodScheduled")
    if condition is None or condition.reason == PendingReason.WAITING_FOR_OWNER:
        return None
    if condition.reason not in _REFUSALS:
        return Reception()
    return Reception(refusal=in_words_of_options(condition.message))


async def _without_pods(api: Api, job_path: str, namespace: str, uid: str) -> Reception | None:
    query = {"fieldSelector": f"involvedObject.uid={uid},reason=FailedCreate"}
    for event in json.loads(await api.get(f"/api/v1/namespaces/{namespace}/events", query))[
        "items"
    ]:
        cause = event["message"].removeprefix("Error creating: ")
        if "exceeded quota" in cause:
            return Reception(
                warning=f"the job joins the queue once its namespace has room: {cause}"
            )
        return Reception(refusal=f"the cluster refuses its pods: {cause}")
    job = await api.find(job_path)
    if job is None or job["spec"].get("suspend") or ENDED in job["metadata"]["annotations"]:
        return Reception()
    return None
