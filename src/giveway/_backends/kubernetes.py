"""The Kubernetes backend reads what the scheduler has written in a cluster.

It uses the API server alone, with the user's own rights, and needs no route to the scheduler.
"""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, cast
from urllib.parse import quote, urlsplit

import msgspec

from giveway._backends import kube_owners, node_drains
from giveway._backends.job_spec import JobSpec
from giveway._backends.protocol import (
    AttemptOutput,
    DrainSpec,
    DrainTargets,
    JobChanges,
    Remark,
    SnoozeResult,
    StopResult,
    UsageQuery,
)
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig, load_config
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import RECORD, BindingRecord, peek
from giveway._kube.stored.deadline_note import DEADLINE_NOTE, DeadlineNote, decode_note
from giveway._kube.stored.state_store import DEFAULT_NAMESPACE, STATUS, TOKEN, StateStore
from giveway._kube.stored.status import (
    LEASE,
    REPORT,
    START_ESTIMATES,
    StartEstimates,
    key_of,
    lease_path,
)
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME
from giveway._kube.translate.maintenance import Window, parse_window
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._model.calendar import DeadlineState
from giveway._model.status import checkpoint_status
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._protocol.periods import periods_of
from giveway._protocol.quoting import quoted
from giveway._protocol.status import (
    BookingStatus,
    DeadlineStatus,
    DecisionStatus,
    DisplacedStatus,
    DrainResult,
    DryRunStatus,
    JobFilter,
    JobStatus,
    JobStory,
    ReasonStatus,
    RepeatStatus,
    SchedulerStatus,
    StartEstimateStatus,
)

T = TypeVar("T")

_MAX_CLOCK_SKEW = 30
_WRITE_WITHIN = 30.0
_NO_SCHEDULER = 69
_DRAIN_SEEN_WITHIN = 10.0
_POLL_EVERY = 0.25


class _PodName(NamedTuple):
    """This is a pod's namespace and name. A gang's id parses to a name with a slash in it."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_gang(self) -> bool:
        return "/" in self.name

    @property
    def namespace_path(self) -> str:
        return f"/api/v1/namespaces/{quote(self.namespace, safe='')}"

    @property
    def path(self) -> str:
        return f"{self.namespace_path}/pods/{quote(self.name, safe='')}"


class KubernetesBackend:
    """This is the Backend for a Giveway that runs in `namespace` of a cluster.

    A job's id is POD, NAMESPACE/POD, or a gang's id as `status` shows it. `why` also takes a
    workload's name in a pod's place, with or without its kind, as in NAMESPACE/job/NAME.
    """

    how_to_submit = f"A pod opts in with: schedulerName: {SCHEDULER_NAME}"

    def __init__(
        self, kubeconfig: Path | None, context: str | None, namespace: str | None, remark: Remark
    ) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._namespace = namespace or DEFAULT_NAMESPACE
        self._remark = remark

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
    ) -> SchedulerStatus:
        """The scheduler publishes no job that has ended, so `all_jobs` adds none."""
        if job_ids or wanted:
            _refuse("list only some jobs", "Use --json, or ask 'giveway why'")
        return self._call(self._read_status)

    def why(self, job_id: str) -> JobStory:
        pod_name = self._parse_id(job_id)
        if kube_owners.is_kind(pod_name.namespace) and not pod_name.is_gang:
            return self._call(lambda api: self._story_of_kind_or_namespace(api, pod_name))
        if pod_name.is_gang:
            return self._call(lambda api: self._gang_story(api, pod_name))
        return self._call(lambda api: self._story(api, pod_name))

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        """Annotate the pod. The scheduler then caps the time by its policy."""
        pod_name = self._parse_id(job_id)
        if pod_name.is_gang:
            raise UserError(f"{job_id} is a gang. Name one of its pods, which snoozes all of them.")
        until = datetime.fromtimestamp(math.ceil(time.time() + seconds), UTC)
        annotations = {f"{PREFIX}snooze-until": until.strftime("%Y-%m-%dT%H:%M:%SZ")}

        async def annotate(api: Api) -> None:
            if await api.find(pod_name.path) is None:
                raise _no_such_pod(pod_name)
            await api.patch(pod_name.path, {"metadata": {"annotations": annotations}})

        self._call(annotate, may_write=True)
        return {"subject": f"pod {pod_name}", "seconds": seconds, "is_confirmed": False}

    def drain(self, spec: DrainSpec) -> DrainResult:
        """Annotate the nodes. With none named, those are all that the cluster has now."""
        _refuse_cards(spec)
        window = _window_of(spec)

        async def annotate(api: Api) -> DrainResult:
            nodes = await node_drains.read_nodes(api, spec["nodes"])
            if not nodes:
                raise UserError("the cluster has no nodes.")
            before = {each["name"]: each for each in await self._read_calendar(api) or ()}
            await node_drains.add_window(api, nodes, window)
            booking = node_drains.booking_of(window, nodes)
            calendar = await self._confirm(
                api, [window.name], lambda name, node_count: node_count >= len(nodes)
            )
            displaced: list[DisplacedStatus] = [
                {"name": each["name"], "gpus": taken, "starts_at": each["starts_at"]}
                for each in calendar
                if (taken := each["missing"] - before.get(each["name"], each)["missing"]) > 0
            ]
            seen = next((each for each in calendar if each["name"] == window.name), booking)
            return {"drains": [seen], "calendar": calendar, "displaced": displaced}

        result = self._call(annotate, may_write=True)
        if not spec["nodes"]:
            self._remark(
                "this does not cover nodes that join later. "
                "Maintenance in the policy that names no nodes does"
            )
        return result

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        _refuse_cards(targets)
        return self._undo(targets["nodes"], name=None)

    def undo_drain_named(self, name: str) -> DrainResult:
        result = self._undo([], name)
        if not result["drains"]:
            raise UserError(
                f"no node has a drain named {quoted(name)}. 'giveway status' lists them."
            )
        return result

    def dashboard_link(self) -> str:
        server = self.status()["server"]
        leader = server["leader"]
        if not leader:
            raise UserError("no scheduler is leading, so there is no dashboard.", _NO_SCHEDULER)
        secret = self._call(lambda api: StateStore(api, self._namespace).secret())
        url = urlsplit(server["dashboard"])
        if url.hostname == "127.0.0.1":
            pod, _, _ = leader.rpartition("_")
            forward = f"kubectl port-forward --namespace {self._namespace} pod/{pod} {url.port}"
            self._remark(f"if the scheduler is in a pod, first run: {forward}")
        return f"{server['dashboard']}/?token={secret.get(TOKEN, b'').decode()}"

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        return None

    def ledger_address(self) -> str:
        """Return the file that `serve --kubernetes` keeps, if it runs on this host."""
        return str(find_home().cluster_ledger)

    def mig_apply_command(self, node: str, config: str) -> str:
        return f"kubectl label node {node} nvidia.com/mig.config={config} --overwrite"

    # In a cluster, the rest is done with kubectl.

    def submit(self, spec: JobSpec) -> JobStatus:
        _refuse("submit a job", f"Create a pod with schedulerName: {SCHEDULER_NAME}")

    def dry_run(self, spec: JobSpec) -> DryRunStatus:
        _refuse("make a dry run", "Create the pod, and ask 'giveway why'")

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        _refuse("follow a job", "Use 'kubectl wait' or 'kubectl logs'")

    def open_output(self, job_id: str, attempt: int) -> AttemptOutput:
        _refuse("read a job's output", "Use 'kubectl logs'")

    def attach(self, job_id: str) -> bool:
        _refuse("attach to a job", "Use 'kubectl attach'")

    def cancel(self, job_id: str) -> JobStatus:
        _refuse("cancel a job", "Use 'kubectl delete'")

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        _refuse("choose jobs by a filter", "Use kubectl's selectors")

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        _refuse("hold or release a job", "Suspend or resume its workload with kubectl")

    def requeue(self, job_id: str) -> JobStatus:
        _refuse("requeue a job", "Delete its pod, and its owner makes another")

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        _refuse("rerun a job", "Create its workload again")

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        _refuse("resume a job", "Create its workload again")

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        _refuse("change a job", "Change its workload with kubectl")

    def stop(self) -> StopResult:
        _refuse("stop the scheduler", "Scale its Deployment to 0")

    @cached_property
    def _config(self) -> ClusterConfig:
        return load_config(self._kubeconfig, self._context)

    def _call(self, request: Callable[[Api], Awaitable[T]], *, may_write: bool = False) -> T:
        """Run `request` with a new connection, and turn the API server's errors into UserError."""
        credentials = Credentials(self._config)

        async def permit_write() -> float:
            return _WRITE_WITHIN

        async def connect_and_request() -> T:
            async with Api(credentials, permit_write if may_write else None) as api:
                try:
                    return await request(api)
                except ApiError as error:
                    raise api.explain(error) from None

        return asyncio.run(connect_and_request())

    def _undo(self, node_names: Sequence[str], name: str | None) -> DrainResult:
        async def remove(api: Api) -> DrainResult:
            calendar = await self._read_calendar(api) or []
            in_policy = {each["name"] for each in calendar if each["in_policy"]}
            for word in in_policy.intersection([name] if name else node_names):
                if not await node_drains.is_node(api, word):
                    raise UserError(
                        f"{quoted(word)} is the policy's, and no drain. "
                        "To end it, remove it from the policy's reservations."
                    )
            nodes = await node_drains.read_nodes(api, node_names)
            before = {each["name"]: _nodes_in(each) for each in calendar}
            undone = await node_drains.remove_windows(api, nodes, name)
            left = {
                each["name"]: max(0, before.get(each["name"], 0) - _nodes_in(each))
                for each in undone
            }
            calendar = await self._confirm(
                api, left, lambda name, node_count: node_count <= left[name]
            )
            return {"drains": undone, "calendar": calendar}

        return self._call(remove, may_write=True)

    async def _read_calendar(self, api: Api) -> list[BookingStatus] | None:
        """Return None if no scheduler with a calendar leads, or this user may not see that."""
        with contextlib.suppress(ApiError):
            status = await self._read_published(api)
            if status and await self._read_leader(api):
                return status.get("calendar")
        return None

    async def _confirm(
        self, api: Api, names: Collection[str], is_current: Callable[[str, int], bool]
    ) -> list[BookingStatus]:
        """Return the calendar once these drains are on as many nodes as they should be.

        If that is not seen in time, say so, and leave them out.
        """
        give_up_at = time.monotonic() + _DRAIN_SEEN_WITHIN
        while (calendar := await self._read_calendar(api)) is not None:
            node_counts = {each["name"]: _nodes_in(each) for each in calendar}
            if all(is_current(name, node_counts.get(name, 0)) for name in names):
                return calendar
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(_POLL_EVERY)
        self._remark(
            "the nodes' annotations are written, but no scheduler has confirmed it, so what that "
            "means for jobs is not known. Check with 'giveway status --kubernetes'"
        )
        return [each for each in calendar or () if each["name"] not in names]

    def _parse_id(self, job_id: str) -> _PodName:
        if "/" in job_id:
            pod_name = _PodName(*job_id.split("/", 1))
        else:
            pod_name = _PodName(self._config.namespace, job_id)
        # An empty name, or one of dots, would lead to another path of the API.
        if not pod_name.is_gang and not all(word.strip(".") for word in pod_name):
            raise UserError(f"'{job_id}' names no pod. Write POD or NAMESPACE/POD.")
        return pod_name

    async def _read_published(self, api: Api) -> SchedulerStatus | None:
        text = (await StateStore(api, self._namespace).read(STATUS)).get(REPORT)
        return json.loads(text) if text else None

    async def _read_status(self, api: Api) -> SchedulerStatus:
        status = await self._read_published(api)
        if status is None:
            raise UserError(
                f"Giveway has published no status in namespace {self._namespace} of "
                f"{api.address}. Check that it runs, or name its namespace with --namespace.",
                _NO_SCHEDULER,
            )
        leader = await self._read_leader(api)
        if not leader:
            status["problems"].insert(0, "no scheduler is leading, so this may be out of date.")
        status["server"]["leader"] = leader
        status["server"]["now"] = time.time()
        return status

    async def _read_leader(self, api: Api) -> str | None:
        """Return who holds the lease, unless it has expired."""
        lease = await api.find(f"{lease_path(self._namespace)}/{LEASE}") or {}
        spec = lease.get("spec", {})
        holder: str | None = spec.get("holderIdentity")
        if not holder:
            return holder
        age = time.time() - datetime.fromisoformat(spec["renewTime"]).timestamp()
        return holder if age < spec["leaseDurationSeconds"] + _MAX_CLOCK_SKEW else None

    async def _read_estimates(self, api: Api) -> StartEstimates:
        try:
            published = await StateStore(api, self._namespace).read(STATUS)
        except ApiError:
            return StartEstimates()  # This user may read pods, but not the status.
        return msgspec.json.decode(published.get(START_ESTIMATES, "{}"), type=StartEstimates)

    async def _waiting_gang_of(self, api: Api, pod: Pod) -> str | None:
        """Return the gang that has a pod's place in the queue. Only a gang's key has a slash."""
        places = (await self._read_estimates(api)).of
        place = places.get(key_of(pod.metadata.uid))
        return next((key for key, its in places.items() if its == place and "/" in key), None)

    async def _read_start_estimate(self, api: Api, key: str) -> StartEstimateStatus | None:
        estimates = await self._read_estimates(api)
        if key not in estimates.of:
            return None
        place, start_at = estimates.of[key]
        report: StartEstimateStatus = {
            "place": place,
            "waiting": estimates.waiting,
            "start_at": start_at,
        }
        if start_at is not None and estimates.rough_from and place >= estimates.rough_from:
            report["rough"] = True
        for like_jobs, places in estimates.like_jobs:
            if place in places:
                report["like_jobs"] = like_jobs
        for verdict, places in estimates.deadlines:
            if place in places:
                report["deadline"] = verdict
        return report

    async def _story_of_kind_or_namespace(self, api: Api, words: _PodName) -> JobStory:
        """Read job/NAME as kubectl does, unless there is no such Job."""
        named = _PodName(self._config.namespace, words.name)
        with contextlib.suppress(UserError):
            if story := await self._owner_story(api, named, kind=words.namespace):
                return story
        return await self._story(api, words)

    async def _gang_story(self, api: Api, gang: _PodName) -> JobStory:
        job_id = str(gang)
        status = await self._read_published(api)
        if status:
            for job in status["jobs"]:
                if job["id"] == job_id:
                    story = cast(JobStory, {**job, "decisions": []})
                    story["outlook"] = await self._read_start_estimate(api, job_id)
                    story["periods"] = periods_of(status.get("calendar", ()), {job_id})
                    return story
        kind, _, name = gang.name.partition("/")
        if gang.namespace.strip(".") and name:
            owners_story = await self._owner_story(api, _PodName(gang.namespace, name), kind)
            if owners_story:
                return owners_story
        raise UserError(f"'giveway status' lists no job {job_id}. Name one of its pods instead.")

    async def _story(self, api: Api, named: _PodName) -> JobStory:
        """Tell of the pod of this name; else of the workload; else of a pod that has gone."""
        if document := await api.find(named.path):
            return await self._pod_story(api, named, msgspec.convert(document, Pod))
        decisions = await _read_decisions(api, named, "Pod", uid=None)
        if not decisions:
            if story := await self._owner_story(api, named):
                return story
            raise UserError(f"there is no pod or workload {named}. Write NAMESPACE/NAME.")
        reason = decisions[-1]["reason"]
        return {"id": str(named), "state": "gone", "reason": reason, "decisions": decisions}

    async def _owner_story(self, api: Api, named: _PodName, kind: str = "") -> JobStory | None:
        """Tell of a workload by the pod that it has most cause to ask about."""
        owner = await kube_owners.find_owner(api, named.namespace, named.name, kind)
        if owner is None:
            return None
        decisions = await _read_decisions(api, named, owner.reference.kind, owner.reference.uid)
        if owner.document:
            state, text = kube_owners.state_without_pods(owner.document)
            reason: ReasonStatus = {"kind": "no-pods", "text": text}
            return {"id": str(named), "state": state, "reason": reason, "decisions": decisions}

        states = [(_story_from_pod("", pod, [])["state"], pod) for pod in owner.pods]
        state, pod = min(states, key=lambda each: _rank_in_a_workload(*each))
        story = await self._pod_story(api, _PodName(named.namespace, pod.metadata.name), pod)
        if len(states) > 1 and story["reason"]:
            count = sum(its_state == state for its_state, _ in states)
            story["reason"]["text"] = (
                f"{count} of its {len(states)} pods {'is' if count == 1 else 'are'} {state}. "
                f"For {pod.metadata.name}: {story['reason']['text']}"
            )
        live = [each for each in owner.pods if not each.has_ended] or [pod]
        story["gpus"] = sum(sum(gpus_in(requests_of(each)).values()) for each in live)
        story["id"] = str(named)
        story["decisions"] = decisions or story["decisions"]
        return story

    async def _pod_story(self, api: Api, pod_name: _PodName, pod: Pod) -> JobStory:
        decisions = await _read_decisions(api, pod_name, "Pod", pod.metadata.uid)
        story = _story_from_pod(str(pod_name), pod, decisions)
        if story["state"] in ("waiting", "running", "stopping"):
            await self._add_dates(api, story, pod)
        if story["state"] == "waiting":
            story["outlook"] = await self._read_start_estimate(api, key_of(pod.metadata.uid))
        return story

    async def _add_dates(self, api: Api, story: JobStory, pod: Pod) -> None:
        """Add what the status says of a pod's deadline and periods, or else what the pod shows."""
        record = peek(pod.metadata.annotations.get(RECORD, ""))
        note = decode_note(pod.metadata.annotations.get(DEADLINE_NOTE, ""))
        story["deadline"] = _deadline_from_pod(record, note)
        if note and note.promoted_from:
            story.setdefault("tier", note.promoted_to)
        job_id = (record.gang if record and record.in_core else None) or story["id"]
        if story["state"] == "waiting":
            job_id = await self._waiting_gang_of(api, pod) or job_id
        with contextlib.suppress(ApiError):
            status = await self._read_published(api)
            story["periods"] = periods_of(status.get("calendar", ()) if status else (), {job_id})
            for job in status["jobs"] if status else ():
                if job["id"] == job_id and job.get("deadline"):
                    story["deadline"] = job["deadline"]
                    story["tier"] = job["tier"]


def _refuse_cards(targets: DrainTargets) -> None:
    if targets["cards"]:
        advice = "The device plugin chooses a pod's cards, so name their node, as in n0 or node/7"
        _refuse("drain single GPUs", advice)


def _window_of(spec: DrainSpec) -> Window:
    """Return a drain as the scheduler will read it back."""
    if spec["start"] is None:
        advice = "Add --now or --at to move them off, or use 'kubectl cordon'"
        _refuse("drain a node and leave its pods running", advice)
    # In the annotation, a semicolon would begin another window.
    reason = " ".join(spec["reason"].replace(";", ",").split())
    try:
        return parse_window(
            str(Window(spec["start"], spec["duration"], reason, spec.get("lead_time")))
        )
    except ValueError as error:
        raise UserError(str(error)) from None


def _nodes_in(booking: BookingStatus) -> int:
    return booking.get("node_count", len(booking["devices"]))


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


def _refuse(action: str, advice: str) -> NoReturn:
    raise UserError(f"this command cannot {action} on Kubernetes. {advice}.")


def _no_such_pod(pod_name: _PodName) -> UserError:
    return UserError(f"there is no pod {pod_name}. Write NAMESPACE/POD.")


def _rank_in_a_workload(state: str, pod: Pod) -> tuple[bool, int, float]:
    """Put first the pod that has waited longest, and of those that have ended the latest."""
    position = ("waiting", "stopping", "running", "not ours", "done").index(state)
    created_at = kube_owners.created_at(pod)
    return pod.has_ended, position, -created_at if pod.has_ended else created_at


async def _read_decisions(
    api: Api, named: _PodName, kind: str, uid: str | None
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
        "gpus": sum(gpus_in(requests_of(pod)).values()),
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
