"""What commands read from a cluster, and `snooze` writes. They need no route to the scheduler."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import msgspec

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import RECORD, peek
from giveway._kube.stored.state_store import STATUS, TOKEN, StateStore
from giveway._kube.stored.status import (
    LEASE,
    REPORT,
    START_ESTIMATES,
    StartEstimates,
    key_of,
    lease_path,
)
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._protocol.errors import UserError
from giveway._service.reports import Report, saving_report

_CLOCKS_DIFFER_BY = 30
_WRITE_WITHIN = 30.0


def _ask(
    target: ClusterConfig, question: Callable[[Api], Awaitable[Report]], *, may_write: bool = False
) -> Report:
    async def at_once() -> float:
        return _WRITE_WITHIN

    async def ask() -> Report:
        async with Api(Credentials(target), at_once if may_write else None) as api:
            try:
                return await question(api)
            except ApiError as error:
                raise api.explain(error) from None

    return asyncio.run(ask())


async def _published(api: Api, namespace: str) -> Report | None:
    text = (await StateStore(api, namespace).read(STATUS)).get(REPORT)
    return json.loads(text) if text else None


def status(target: ClusterConfig, namespace: str) -> Report:
    async def question(api: Api) -> Report:
        report = await _published(api, namespace)
        if report is None:
            raise UserError(
                f"Giveway has published no status in namespace {namespace} of {api.address}. "
                "Check that it runs, or name its namespace with --namespace.",
                exit_code=69,
            )
        lease = ((await api.find(f"{lease_path(namespace)}/{LEASE}")) or {}).get("spec", {})
        leader = lease.get("holderIdentity")
        if leader:
            silent = time.time() - datetime.fromisoformat(lease["renewTime"]).timestamp()
            leader = leader if silent < lease["leaseDurationSeconds"] + _CLOCKS_DIFFER_BY else None
        if not leader:
            report["problems"].insert(
                0, "no scheduler is leading, so this is how things last were."
            )
        report["server"] |= {"leader": leader, "now": time.time()}
        return report

    return _ask(target, question)


def why(target: ClusterConfig, namespace: str, name: str) -> Report:
    """`name` is a pod's, with or without its namespace, or a gang's as `status` shows it."""
    pod_namespace, _, pod_name = (
        name.partition("/") if "/" in name else (target.namespace, "", name)
    )

    async def question(api: Api) -> Report:
        root = f"/api/v1/namespaces/{quote(pod_namespace, safe='')}"
        if "/" in pod_name:
            return await _why_gang(api, namespace, name)
        if not pod_namespace.strip(".") or not pod_name.strip("."):
            raise UserError(f"'{name}' names no pod. Write POD or NAMESPACE/POD.")
        found = await api.find(f"{root}/pods/{quote(pod_name, safe='')}")
        pod = msgspec.convert(found, Pod) if found else None
        fields = f"involvedObject.kind=Pod,involvedObject.name={pod_name}"
        fields += f",involvedObject.uid={pod.metadata.uid}" if pod else ""
        events = json.loads(await api.get(f"{root}/events", {"fieldSelector": fields}))["items"]
        decisions = _decisions(events)
        if pod is None and not decisions:
            raise UserError(f"there is no pod {pod_namespace}/{pod_name}. Write NAMESPACE/POD.")
        story = _story(pod) if pod else {"state": "gone", "reason": decisions[-1]["reason"]}
        if pod and story["state"] == "waiting":
            story["outlook"] = await _outlook(api, namespace, key_of(pod.metadata.uid))
        return {"id": f"{pod_namespace}/{pod_name}", **story, "decisions": decisions}

    return _ask(target, question)


def snooze(target: ClusterConfig, name: str, until: float) -> str:
    """With the user's own right to patch the pod. Returns its id."""
    space, _, pod = name.partition("/") if "/" in name else (target.namespace, "", name)
    if "/" in pod:
        raise UserError(f"{name} is a gang. Name one of its pods, which snoozes all of them.")
    if not space.strip(".") or not pod.strip("."):
        raise UserError(f"'{name}' names no pod. Write POD or NAMESPACE/POD.")
    path = f"/api/v1/namespaces/{quote(space, safe='')}/pods/{quote(pod, safe='')}"
    moment = datetime.fromtimestamp(math.ceil(until), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    async def request(api: Api) -> Report:
        if await api.find(path) is None:
            raise UserError(f"there is no pod {space}/{pod}. Write NAMESPACE/POD.")
        await api.patch(path, {"metadata": {"annotations": {f"{PREFIX}snooze-until": moment}}})
        return {}

    _ask(target, request, may_write=True)
    return f"{space}/{pod}"


def dashboard(target: ClusterConfig, namespace: str) -> Report:
    server = status(target, namespace)["server"]

    async def question(api: Api) -> Report:
        return {"token": (await StateStore(api, namespace).secret()).get(TOKEN, b"").decode()}

    if not server["leader"]:
        raise UserError("no scheduler is leading, so there is no dashboard.", exit_code=69)
    return {"address": server["dashboard"], "leader": server["leader"], **_ask(target, question)}


async def _outlook(api: Api, namespace: str, key: str) -> Report | None:
    """None also for a user who may read pods, but not the status."""
    try:
        text = (await StateStore(api, namespace).read(STATUS)).get(START_ESTIMATES, "{}")
    except ApiError:
        return None
    outlooks = msgspec.json.decode(text, type=StartEstimates)
    if key not in outlooks.of:
        return None
    place, start_at = outlooks.of[key]
    return {"place": place, "waiting": outlooks.waiting, "start_at": start_at}


async def _why_gang(api: Api, namespace: str, name: str) -> Report:
    for job in ((await _published(api, namespace)) or {}).get("jobs", ()):
        if job["id"] == name:
            return {**job, "outlook": await _outlook(api, namespace, name), "decisions": []}
    raise UserError(f"'giveway status' lists no job {name}. Name one of its pods instead.")


def _decisions(events: list[dict[str, Any]]) -> list[Report]:
    ours = [e for e in events if e.get("source", {}).get("component") == SCHEDULER_NAME]
    ours.sort(key=lambda event: (event["lastTimestamp"], int(event["metadata"]["resourceVersion"])))
    return [
        {
            "at": datetime.fromisoformat(event["lastTimestamp"]).timestamp(),
            "action": event["reason"],
            "reason": {"kind": event["reason"], "text": event["message"]},
        }
        for event in ours
    ]


def _story(pod: Pod) -> Report:
    record, condition = (
        peek(pod.metadata.annotations.get(RECORD, "")),
        pod.condition("PodScheduled"),
    )
    story: Report = {"gpus": sum(gpus_in(requests_of(pod)).values())}
    if record:
        traits = record.traits
        story |= {"team": traits.team, "tier": traits.tier, "preemptions": record.preemptions}
        story |= saving_report(traits.checkpointing, record.saving)
    state, kind, text = "waiting", "unseen", "Giveway has not looked at it yet. Is it running?"
    if pod.spec.scheduler_name != SCHEDULER_NAME:
        state, kind = "not ours", "other-scheduler"
        text = f"its scheduler is {pod.spec.scheduler_name}. Set schedulerName: {SCHEDULER_NAME}"
    elif pod.has_ended:
        state, kind, text = (
            "done",
            "exited",
            pod.status.message or f"its phase is {pod.status.phase}",
        )
    elif record and record.stopping and pod.spec.node_name:
        reason = record.stopping.reason
        state, kind, text = "stopping", reason.kind, reason.describe(time.time())
    elif pod.spec.node_name:
        state, kind = "running", "admitted"
        protection = "protected" if record and record.protected else "unprotected"
        text = f"it is on node {pod.spec.node_name}, {protection}"
    elif gates := pod.spec.scheduling_gates:
        kind, text = "SchedulingGated", f"it has gates: {', '.join(gate.name for gate in gates)}"
    elif condition and condition.reason != "SchedulingGated":
        kind, text = condition.reason, condition.message
    return {**story, "state": state, "reason": {"kind": kind, "text": text}}
