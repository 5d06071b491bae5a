"""This module reports workloads and sweeps as jobs. `_protocol.status` describes the keys."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import msgspec

from giveway._backends.kubernetes.admission import admitted_as
from giveway._backends.kubernetes.pod_gpus import gpus_of, is_sized_by_scheduler
from giveway._backends.kubernetes.states import LIVE, STATES, end_of, state_of
from giveway._backends.kubernetes.targets import Target, sweep_id_of
from giveway._backends.kubernetes.workloads import USER, WorkloadWithPods
from giveway._kube.objects.core import Pod
from giveway._kube.translate import steering
from giveway._kube.translate.keys import PREFIX, parse_date
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.job import Checkpointing
from giveway._model.reasons import TasksEnded
from giveway._model.status import checkpoint_status
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.status import DeadlineStatus, JobStatus, RunStatus
from giveway._protocol.units import parse_duration

T = TypeVar("T")


class Reports:
    """This makes reports from workloads' own objects, and from the jobs that the scheduler lists.

    Those add what only the policy decides, such as the team of a job that has yet to start.
    """

    def __init__(self, listed: Iterable[JobStatus] = (), rules: Policy | None = None) -> None:
        self._rules = rules
        self._listed = {job["id"]: job for job in listed}

    def listed_for(self, work: WorkloadWithPods) -> list[JobStatus]:
        """Return the scheduler's own jobs that are parts of a workload."""
        ids = [member.pod.id for member in work.members]
        ids += [member.record.gang or "" for member in work.members if member.record]
        if gang := work.keys.get(f"{PREFIX}gang"):
            ids.append(f"{work.metadata.namespace}/gang/{gang}")
        ids.append(f"{work.metadata.namespace}/{work.kind.lower()}/{work.metadata.name}")
        return [self._listed[each] for each in dict.fromkeys(ids) if each in self._listed]

    def of(self, target: Target) -> JobStatus:
        tasks = [self.of_work(work) for work in target.works]
        return sum_up(target.id, tasks) if target.is_group else tasks[0]

    def of_work(self, work: WorkloadWithPods) -> JobStatus:
        state = state_of(work)
        keys = work.keys
        running = [member for member in work.members if member.is_running]
        if state.name == "running" and not running:  # It is about to end.
            running = work.attempts.get(work.last_attempt, [])
        records = [member.record for member in work.attempts.get(work.last_attempt, ())]
        record = next(filter(None, records), None)
        attributes = record.attributes if record else None
        stops = (member.record.stopping for member in running if member.record)
        created = work.metadata.creation_timestamp
        submitted_at = created.timestamp() if created else time.time()
        runs = runs_of(work)
        checkpointing = _read(keys, "checkpoint", Checkpointing.parse) or Checkpointing()
        saves = record.progress.checkpoints if record else NO_CHECKPOINTS
        tier = keys.get(steering.NEW_TIER) or keys.get(f"{PREFIX}tier")
        time_limit = _read(keys, "new-time-limit", parse_duration)
        time_limit = time_limit or _read(keys, "time-limit", parse_duration)
        if attributes:  # These are what the policy has made of the keys.
            tier = attributes.tier if running or not tier else tier
            time_limit = attributes.time_limit if running or not time_limit else time_limit
        last_end = (runs[-1]["ended_at"] if runs else None) or 0
        report: JobStatus = {
            "id": work.id,
            "name": keys.get(f"{PREFIX}name"),
            "command": _command_of(work),
            "pods": len(running) or work.pods_at_once,
            "node_names": sorted({member.pod.spec.node_name for member in running}),
            "user": keys.get(USER, work.metadata.namespace),
            "team": attributes.team if attributes else keys.get(f"{PREFIX}team"),
            "tier": tier,
            "state": state.name,
            "reason": state.reason,
            "standing": None,
            "over_cap": False,
            "gpus": gpus_of(_pods_of(work), self.listed_for(work)),
            **cast(JobStatus, checkpoint_status(checkpointing, saves)),
            "idle": None,
            "time_limit": time_limit,
            # A job that has ended so has run, though no pod may be left to show it.
            "attempts": work.last_attempt or int(state.name in ("done", "failed", "timed-out")),
            "preemptions": record.progress.preemptions if record else 0,
            "submitted_at": submitted_at,
            "waiting_since": max(submitted_at, last_end) if state.name == "waiting" else None,
            "started_at": min((member.started_at for member in running), default=None),
            "stop_at": next((stop.deadline for stop in stops if stop), None),
            "ended_at": state.ended_at,
            "exit_code": state.exit_code,
            "deadline": None,
            "held": state.name in LIVE and bool(work.held_by),
            "tasks": None,
            "sweep": sweep_id_of(work),
            "values": _read(keys, "values", _parse_values),
        }
        report["deadline"] = _deadline_of(work, report)
        if state.name in LIVE:
            self._add_schedulers_view(report, work)
        if work.kind == "Job" and not (report["team"] and report["tier"]):
            self._add_what_the_rules_say(report, work)
        return report

    def _add_what_the_rules_say(self, report: JobStatus, work: WorkloadWithPods) -> None:
        """This is for a Job that neither a pod nor the scheduler's list tells of."""
        with contextlib.suppress(UserError):
            if admitted := admitted_as(work.document, self._rules):
                report["team"] = report["team"] or admitted.team
                report["tier"] = report["tier"] or admitted.tier

    def _add_schedulers_view(self, report: JobStatus, work: WorkloadWithPods) -> None:
        """What it has published may be some seconds old, so the objects' own word comes first."""
        for job in self.listed_for(work)[:1]:
            report["team"] = job["team"]
            if not (report["tier"] and (report["node_names"] or steering.NEW_TIER in work.keys)):
                report["tier"] = job["tier"]
            report["over_cap"] = job["over_cap"]
            report["preemptions"] = max(report["preemptions"], job["preemptions"])
            report["attempts"] = max(report["attempts"], job["preemptions"])
            own, theirs = report["deadline"], job.get("deadline")
            if own and theirs and own["at"] == theirs["at"]:
                report["deadline"] = theirs
            if job["state"] == report["state"]:
                report["standing"] = job["standing"]
                report["idle"] = job["idle"]
                report["waiting_since"] = job["waiting_since"]


def sum_up(job_id: str, tasks: list[JobStatus]) -> JobStatus:
    """Report several tasks as one job. The first in their common state speaks for them."""
    counts = Counter(task["state"] for task in tasks)
    state = next(state for state in STATES if state in counts)
    in_state = [task for task in tasks if task["state"] == state]
    # A task that only waits for its turn does not say what the sweep waits for.
    first = min(in_state, key=lambda task: _kind_of(task) == "sweep-turn")
    live = [task for task in tasks if task["ended_at"] is None]
    report: JobStatus = {
        **first,
        "id": job_id,
        "tasks": dict(counts),
        "team": next(filter(None, (task["team"] for task in (first, *tasks))), None),
        "tier": next(filter(None, (task["tier"] for task in (first, *tasks))), None),
        "pods": sum(task["pods"] for task in live or tasks),
        "node_names": sorted({node for task in tasks for node in task["node_names"]}),
        "held": bool(live) and all(task["held"] for task in live),
        "submitted_at": min(task["submitted_at"] for task in tasks),
        "attempts": 0,
        "standing": None,
        "idle": None,
        "sweep": None,
        "values": None,
    }
    if report["held"] and state != "waiting":
        report["reason"] = {"kind": "on-hold", "text": "it is on hold, until 'giveway release'"}
    if not live:
        report["ended_at"] = max(task["ended_at"] or 0 for task in tasks)
        if list(counts) != ["cancelled"]:
            reason = TasksEnded(state == "done")
            report["reason"] = {"kind": reason.kind, "text": reason.describe(0)}
    return report


def runs_of(work: WorkloadWithPods) -> list[RunStatus]:
    """Report the attempts of which a pod is known."""
    runs: list[RunStatus] = []
    for number, members in work.attempts.items():
        is_over = all(member.is_over for member in members)
        exit_code, reason = end_of(members) if is_over else (None, None)
        runs.append(
            {
                "attempt": number,
                "cards": [],
                "started_at": members[0].started_at,
                "ended_at": max(member.ended_at or 0 for member in members) if is_over else None,
                "exit_code": exit_code,
                "lost": None,
                "peak_memory_mib": None,
                "reason": reason,
            }
        )
    return runs


def deadline_in(work: WorkloadWithPods) -> float | None:
    name = "new-deadline" if steering.NEW_DEADLINE in work.keys else "deadline"
    return _read(work.keys, name, parse_date)


def _deadline_of(work: WorkloadWithPods, report: JobStatus) -> DeadlineStatus | None:
    at = deadline_in(work)
    if at is None:
        return None
    ended_at = report["ended_at"]
    state = "on-track" if ended_at is None else "met" if report["state"] == "done" else "void"
    escalate_to = work.keys.get(steering.NEW_ESCALATE) or work.keys.get(f"{PREFIX}escalate")
    return {
        "at": at,
        "state": "missed" if (ended_at or time.time()) > at else state,
        "latest_start": None if ended_at else at - (report["time_limit"] or 0),
        "escalate_to": None if ended_at or escalate_to == steering.NONE else escalate_to,
        "promote_at": None,
        "promotion_refused": None,
    }


def _pods_of(work: WorkloadWithPods) -> list[Pod]:
    """Return the pods that it has at once. Claims and parts may differ from pod to pod."""
    live = [member for member in work.members if not member.is_over]
    pods = [member.pod for member in live or work.attempts.get(work.last_attempt, [])]
    if work.kind != "Job":
        return pods
    if any(map(is_sized_by_scheduler, pods)):
        return pods[-work.pods_at_once :]
    return [work.template] * work.pods_at_once


def _command_of(work: WorkloadWithPods) -> list[str] | None:
    container = work.main_container
    words = [*container.get("command", ()), *container.get("args", ())]
    return [word.replace("$$", "$") for word in words] or None  # As the kubelet does.


def _kind_of(job: JobStatus) -> str | None:
    return job["reason"]["kind"] if job["reason"] else None


def _parse_values(text: str) -> dict[str, str]:
    return msgspec.json.decode(text, type=dict[str, str])


def _read(keys: dict[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    """Return None for a key that is wrong too. The job's reason then says what is wrong with it."""
    with contextlib.suppress(KeyError, ValueError, UserError, msgspec.MsgspecError):
        return parse(keys[PREFIX + name])
    return None
