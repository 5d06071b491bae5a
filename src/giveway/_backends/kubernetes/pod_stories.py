"""This module tells what `giveway why` says of a pod, a gang, or a workload's pods."""

import contextlib
import json
import re
import time
from datetime import datetime
from typing import cast
from urllib.parse import quote

import msgspec

from giveway._backends.kubernetes import owners
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.names import Name
from giveway._backends.kubernetes.pod_gpus import devices_of, gpus_of, is_sized_by_scheduler
from giveway._backends.kubernetes.published import Published
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import ResourceClaim, claims_path
from giveway._kube.stored.binding_record import RECORD, BindingRecord, peek
from giveway._kube.stored.deadline_note import DEADLINE_NOTE, DeadlineNote, decode_note
from giveway._kube.stored.status import (
    NODES_WOULD_NOT_HELP,
    SERVICES_ARE_EXEMPT,
    checksum_of_condition,
    key_of,
)
from giveway._kube.translate.dra.holdings import claim_names_of
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._model.calendar import DeadlineState
from giveway._model.status import checkpoint_status
from giveway._protocol.errors import UserError
from giveway._protocol.periods import periods_of
from giveway._protocol.status import (
    DeadlineStatus,
    DecisionStatus,
    JobStatus,
    JobStory,
    ReasonStatus,
)

_EVENTS_ON_SAVING = ("DidNotSave", "NoSaveReported")
_KINDS_WITH_COUNTS = (
    "no-room",
    "preemption-off",
    "victims-cannot-save",
    "at-limit",
    "at-user-limit",
    "not-lent",
)
_ADVICE = re.compile(rf"({SERVICES_ARE_EXEMPT}|{NODES_WOULD_NOT_HELP}|\. |\.$).*")
"""This finds all that a condition has after the engine's reason."""


class Stories:
    """This reads the stories of one cluster's jobs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._published = Published(cluster.session.api, cluster.scheduler_namespace)

    async def why(self, api: Api, job_id: str) -> JobStory:
        pod_name = self._cluster.parse_id(job_id)
        if owners.is_kind(pod_name.namespace) and not pod_name.is_gang:
            return await self._story_of_kind_or_namespace(api, pod_name)
        if pod_name.is_gang:
            return await self._gang_story(api, pod_name)
        return await self._story(api, pod_name)

    async def _story_of_kind_or_namespace(self, api: Api, words: Name) -> JobStory:
        """Read job/NAME as kubectl does, unless there is no such Job."""
        named = Name(self._cluster.config.namespace, words.name)
        with contextlib.suppress(UserError):
            if story := await self._owner_story(api, named, kind=words.namespace):
                return story
        return await self._story(api, words)

    async def _gang_story(self, api: Api, gang: Name) -> JobStory:
        job_id = str(gang)
        status = None
        with contextlib.suppress(ApiError):  # It may be a workload, which needs no status.
            status = await self._published.read_published()
        if status:
            for job in status["jobs"]:
                if job["id"] == job_id:
                    story = cast(JobStory, {**job, "decisions": []})
                    story["outlook"] = await self._published.read_start_estimate(job_id)
                    story["periods"] = periods_of(status.get("calendar", ()), {job_id})
                    return story
        kind, _, name = gang.name.partition("/")
        if gang.namespace.strip(".") and name:
            if kind == "claim" and (of_claim := await _claim_story(api, gang.namespace, name)):
                return of_claim
            owners_story = await self._owner_story(api, Name(gang.namespace, name), kind)
            if owners_story:
                return owners_story
        raise UserError(f"'giveway status' lists no job {job_id}. Name one of its pods instead.")

    async def _story(self, api: Api, named: Name) -> JobStory:
        """Tell of the pod of this name; else of the workload; else of a pod that has gone."""
        if document := await api.find(named.path):
            return await self._pod_story(api, named, msgspec.convert(document, Pod))
        decisions = await _read_decisions(api, named, "Pod", uid=None)
        if not decisions:
            if story := await self._owner_story(api, named):
                return story
            raise UserError(f"there is no pod or workload {named}. Write NAMESPACE/NAME.")
        # What it did with its notice can be told last, and is not why it has gone.
        causes = [each for each in decisions if each["action"] not in _EVENTS_ON_SAVING]
        reason = (causes or decisions)[-1]["reason"]
        return {"id": str(named), "state": "gone", "reason": reason, "decisions": decisions}

    async def _owner_story(self, api: Api, named: Name, kind: str = "") -> JobStory | None:
        """Tell of a workload by the pod that it has most cause to ask about."""
        owner = await owners.find_owner(api, named.namespace, named.name, kind)
        if owner is None:
            return None
        decisions = await _read_decisions(api, named, owner.reference.kind, owner.reference.uid)
        if owner.document:
            state, text = owners.state_without_pods(owner.document)
            reason: ReasonStatus = {"kind": "no-pods", "text": text}
            return {"id": str(named), "state": state, "reason": reason, "decisions": decisions}

        # A pod that is slow to go may have been replaced already.
        pods = [pod for pod in owner.pods if not pod.metadata.deletion_timestamp] or owner.pods
        states = [(_story_from_pod("", pod, [])["state"], pod) for pod in pods]
        state, pod = min(states, key=lambda each: _rank_in_a_workload(*each))
        story = await self._pod_story(api, Name(named.namespace, pod.metadata.name), pod)
        if len(states) > 1 and story["reason"]:
            count = sum(its_state == state for its_state, _ in states)
            story["reason"]["text"] = (
                f"{count} of its {len(states)} pods {'is' if count == 1 else 'are'} {state}. "
                f"For {pod.metadata.name}: {story['reason']['text']}"
            )
        live = [each for each in pods if not each.has_ended] or [pod]
        if len(live) > 1:
            await self._add_gpus(api, story, live)
        story["id"] = str(named)
        story["decisions"] = decisions or story["decisions"]
        return story

    async def _pod_story(self, api: Api, pod_name: Name, pod: Pod) -> JobStory:
        decisions = await _read_decisions(api, pod_name, "Pod", pod.metadata.uid)
        story = _story_from_pod(str(pod_name), pod, decisions)
        await self._add_gpus(api, story, [pod])
        if story["state"] in ("waiting", "running", "stopping"):
            await self._add_dates(api, story, pod)
        if story["state"] == "waiting":
            story["outlook"] = await self._published.read_start_estimate(key_of(pod.metadata.uid))
        return story

    async def _add_gpus(self, api: Api, story: JobStory, pods: list[Pod]) -> None:
        listed = []
        unbound = (pod for pod in pods if not pod.spec.node_name)
        if waiting := list(filter(is_sized_by_scheduler, unbound)):
            ids = {pod.id for pod in pods}
            if len(pods) > 1:
                ids.add(await self._published.waiting_gang_of(waiting[0]) or "")
            listed = [job for job in await self._published.read_jobs() if job["id"] in ids]
        story["gpus"] = gpus_of(pods, listed)
        if devices := devices_of(pods) or await _read_devices(api, pods[0]):
            story["devices"] = devices

    async def _add_dates(self, api: Api, story: JobStory, pod: Pod) -> None:
        """Add what the status says of a pod's deadline, periods and wait, or else what it shows."""
        record = peek(pod.metadata.annotations.get(RECORD, ""))
        note = decode_note(pod.metadata.annotations.get(DEADLINE_NOTE, ""))
        story["deadline"] = _deadline_from_pod(record, note)
        if note and note.promoted_from:
            story.setdefault("tier", note.promoted_to)
        job_id = (record.gang if record and record.in_core else None) or story["id"]
        if story["state"] == "waiting":
            job_id = await self._published.waiting_gang_of(pod) or job_id
        with contextlib.suppress(ApiError):
            status = await self._published.read_published()
            story["periods"] = periods_of(status.get("calendar", ()) if status else (), {job_id})
            for job in status["jobs"] if status else ():
                if job["id"] == job_id and job.get("deadline"):
                    story["deadline"] = job["deadline"]
                    story["tier"] = job["tier"]
                if job["id"] == job_id and job["state"] == story["state"] == "waiting":
                    self._renew_counts(story["reason"], job)

    def _renew_counts(self, of_pod: ReasonStatus | None, job: JobStatus) -> None:
        """A pod's condition is not written again when only a number changes, but the status is."""
        published = job["reason"]
        if not (of_pod and published and published["kind"] in _KINDS_WITH_COUNTS):
            return
        # If it is not listed, the reason itself may have changed, and either may be the newer.
        if checksum_of_condition(job["id"], of_pod["text"]) in self._published.current_conditions:
            advice = _ADVICE.search(of_pod["text"])
            of_pod["text"] = published["text"] + (advice[0] if advice else "")


def _deadline_from_pod(
    record: BindingRecord | None, note: DeadlineNote | None
) -> DeadlineStatus | None:
    deadline = record.attributes.deadline if record else note.deadline if note else None
    if deadline is None:
        return None
    state = note.flagged if note else DeadlineState.ON_TRACK
    return {
        "at": deadline,
        "state": DeadlineState.MISSED if time.time() > deadline else state,
        "latest_start": None,
        "escalate_to": record.attributes.escalate_to if record else None,
        "promote_at": None,
        "promotion_refused": None,
        "promoted_from": note.promoted_from if note else None,
    }


def _rank_in_a_workload(state: str, pod: Pod) -> tuple[bool, int, float]:
    """Put first the pod that has waited longest, and of those that have ended the latest."""
    position = ("waiting", "stopping", "running", "not ours", "done").index(state)
    created_at = pod.metadata.created_at
    return pod.has_ended, position, -created_at if pod.has_ended else created_at


async def _claim_story(api: Api, namespace: str, name: str) -> JobStory | None:
    """Tell of a ResourceClaim, which reasons and reports name as a job while it has no pod."""
    claim = await _read_claim(api, namespace, name) if name.strip(".") else None
    if claim is None:
        return None
    users = ", ".join(each.name for each in claim.status.reserved_for)
    text = "it is a ResourceClaim that has no devices"
    if users:
        text = f"it is a ResourceClaim, and is reserved for {users}"
    elif claim.results:
        text = "it is a ResourceClaim that no pod uses. Delete it to free its devices"
    return {
        "id": f"{namespace}/claim/{name}",
        "state": "not ours",
        "reason": {"kind": "other-scheduler" if users else "no-pods", "text": text},
        "decisions": [],
        "devices": sorted({each.id for each in claim.results}),
    }


async def _read_claim(api: Api, namespace: str, name: str) -> ResourceClaim | None:
    document = await api.find(f"{claims_path(quote(namespace, safe=''))}/{quote(name, safe='')}")
    return msgspec.convert(document, ResourceClaim) if document else None


async def _read_devices(api: Api, pod: Pod) -> list[str]:
    """Return the devices of a pod that has no record, if this user may read its claims."""
    devices = []
    with contextlib.suppress(ApiError):
        for name in claim_names_of(pod) if pod.spec.node_name and not pod.has_ended else ():
            if claim := await _read_claim(api, pod.metadata.namespace, name):
                devices += [each.id for each in claim.results]
    return sorted(set(devices))


async def _read_decisions(
    api: Api, named: Name, kind: str, uid: str | None
) -> list[DecisionStatus]:
    """Return Giveway's Events on a pod or a workload, oldest first. They outlast it."""
    selector = f"involvedObject.kind={kind},involvedObject.name={named.name}"
    if uid:
        selector += f",involvedObject.uid={uid}"
    listing = await api.get(f"{named.namespace_path}/events", {"fieldSelector": selector})
    events = [
        event
        for event in json.loads(listing)["items"]
        if event.get("source", {}).get("component") == SCHEDULER_NAME
    ]
    events.sort(
        key=lambda event: (event["lastTimestamp"], int(event["metadata"]["resourceVersion"]))
    )
    return [
        {
            "at": datetime.fromisoformat(event["lastTimestamp"]).timestamp(),
            "action": event["reason"],
            "reason": {"kind": event["reason"], "text": event["message"]},
        }
        for event in events
    ]


def _story_from_pod(job_id: str, pod: Pod, decisions: list[DecisionStatus]) -> JobStory:
    record = peek(pod.metadata.annotations.get(RECORD, ""))
    state, reason = _state_and_reason(pod, record)
    story: JobStory = {
        "id": job_id,
        "state": state,
        "reason": reason,
        "decisions": decisions,
    }
    if record:
        story["team"] = record.attributes.team
        story["tier"] = record.attributes.tier
        story["preemptions"] = record.progress.preemptions
        saves = checkpoint_status(record.attributes.checkpointing, record.progress.checkpoints)
        story.update(cast(JobStory, saves))
    return story


def _state_and_reason(pod: Pod, record: BindingRecord | None) -> tuple[str, ReasonStatus]:
    spec = pod.spec
    if spec.scheduler_name != SCHEDULER_NAME:
        text = f"its scheduler is {spec.scheduler_name}. Set schedulerName: {SCHEDULER_NAME}"
        return "not ours", {"kind": "other-scheduler", "text": text}
    if pod.has_ended:
        text = pod.status.message or f"its phase is {pod.status.phase}"
        return "done", {"kind": "exited", "text": text}
    if spec.node_name and record and record.stopping:
        reason = record.stopping.reason
        return "stopping", {"kind": reason.kind, "text": reason.describe(time.time())}
    if spec.node_name and pod.metadata.deletion_timestamp:
        text = f"it has been deleted, and has yet to leave node {spec.node_name}"
        return "stopping", {"kind": "deleted", "text": text}
    if spec.node_name:
        protection = "protected" if record and record.protected else "unprotected"
        text = f"it is on node {spec.node_name}, {protection}"
        return "running", {"kind": "admitted", "text": text}
    if spec.scheduling_gates:
        text = f"it has gates: {', '.join(gate.name for gate in spec.scheduling_gates)}"
        return "waiting", {"kind": "SchedulingGated", "text": text}
    condition = pod.condition("PodScheduled")
    if condition and condition.reason != "SchedulingGated":
        return "waiting", {"kind": condition.reason, "text": condition.message}
    text = "Giveway has not looked at it yet. Is it running?"
    return "waiting", {"kind": "unseen", "text": text}
