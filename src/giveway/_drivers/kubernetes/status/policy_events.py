"""This module tells of a refused policy in an Event on its ConfigMap, and of the refusal's end."""

import asyncio
import contextlib
from functools import partial

from giveway._drivers.kubernetes.background_writer import BackgroundWriter, timestamp
from giveway._kube.client.api import Api, ApiError
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._service.policy_file import PolicyFile

_CONFIG_MAP = "giveway-policy"
_LOOK_EVERY = 0.5
_MAX_MESSAGE_LENGTH = 1000


async def announce_refusals(
    api: Api, writer: BackgroundWriter, namespace: str, policy_file: PolicyFile
) -> None:
    """Write an Event whenever the policy's problem changes, until cancelled."""
    announced = None
    while True:
        if policy_file.problem != announced:
            announced = policy_file.problem
            writer.enqueue((_CONFIG_MAP, announced), partial(_write, api, namespace, announced))
        await asyncio.sleep(_LOOK_EVERY)


async def _write(api: Api, namespace: str, problem: str | None) -> None:
    root = f"/api/v1/namespaces/{namespace}"
    about = {"apiVersion": "v1", "kind": "ConfigMap", "namespace": namespace, "name": _CONFIG_MAP}
    # Only `kubectl describe` needs the uid. Without the chart there may be no such ConfigMap.
    with contextlib.suppress(ApiError):
        if config_map := await api.find(f"{root}/configmaps/{_CONFIG_MAP}"):
            about["uid"] = config_map["metadata"]["uid"]
    body = {
        "metadata": {"generateName": f"{_CONFIG_MAP}-"},
        "involvedObject": about,
        "type": "Warning" if problem else "Normal",
        "reason": "PolicyRefused" if problem else "PolicyApplied",
        "message": (problem or "the policy is in force.")[:_MAX_MESSAGE_LENGTH],
        "source": {"component": SCHEDULER_NAME},
        "firstTimestamp": timestamp(),
        "lastTimestamp": timestamp(),
        "count": 1,
    }
    await api.send("POST", f"{root}/events", body)
