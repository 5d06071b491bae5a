"""This module says in which state a workload is, and why, in the words of one machine's jobs."""

import re
import time
from datetime import datetime
from signal import Signals
from typing import NamedTuple

from giveway._backends.exit_codes import NOT_EXECUTABLE, NOT_FOUND
from giveway._backends.kubernetes.owners import SUCCESS, final_condition, is_suspended
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._kube.stored.ending import ending_of
from giveway._kube.stored.suspension_mark import SUSPENDED
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.reasons import Cancelled, Deleted, Exited, OnHold, Reason
from giveway._protocol.quoting import one_line
from giveway._protocol.status import ReasonStatus

LIVE = ("running", "stopping", "waiting")
UNSUCCESSFUL = ("failed", "timed-out", "preempted", "reclaimed", "cancelled")
STATES = (*LIVE, *UNSUCCESSFUL, "done")
"""A sweep is in the first of these that any of its tasks is in."""

_KINDS_AT_GATES: dict[str, str] = {
    PendingReason.ON_HOLD: "on-hold",
    PendingReason.WAITING_FOR_JOBS: "dependency",
    PendingReason.WAITING_TO_BEGIN: "not-before",
    PendingReason.WAITING_FOR_TURN: "sweep-turn",
}
_ENDED_BY_A_STOP = {"time-limit": "timed-out", "preempted": "preempted", "reclaimed": "reclaimed"}
_STARTING = ("", "ContainerCreating", "PodInitializing")
_NOT_STARTED = ("StartError", "ContainerCannotRun")
_KILLED = 128 + Signals.SIGKILL


class State(NamedTuple):
    """This is how a workload stands."""

    name: str
    reason: ReasonStatus
    ended_at: float | None = None
    exit_code: int | None = None


def state_of(work: WorkloadWithPods) -> State:
    running = [member for member in work.members if member.is_running]
    ended = _ended_by_itself(work)
    if ended and ended.name == "done" and not (running and work.kind == "Job"):
        return ended
    if stopped := _ended_by_request(work):
        return State("stopping", stopped.reason) if running else stopped
    if ended:
        return ended
    if work.is_gone:
        text = f"its {work.kind} was deleted before it had ended"
        return State("failed", {"kind": "exit-unknown", "text": text}, time.time())
    if not running and _is_about_to_end(work):
        text = "its command has exited, and its Job is about to end"
        return State("running", {"kind": "admitted", "text": text})
    if not running:
        return State("waiting", _reason_to_wait(work))
    stops = [reason_to_stop(member) for member in running]
    if stops[0] and all(stops):
        return State("stopping", stops[0])
    nodes = sorted({member.pod.spec.node_name for member in running})
    text = f"it is on node {nodes[0]}" if len(nodes) == 1 else f"it is on {len(nodes):,} nodes"
    if trouble := trouble_of(work):
        text += f", but {trouble}"
    return State("running", {"kind": "admitted", "text": text})


def has_finished(work: WorkloadWithPods) -> bool:
    """Say whether Kubernetes takes it for ended, so that it cannot be started again."""
    return _ended_by_itself(work) is not None


def trouble_of(work: WorkloadWithPods) -> str | None:
    """Return why a pod that has its GPUs does not start, as when its image cannot be pulled."""
    for member in work.members:
        for state in member.states.values() if member.is_running else ():
            if state.waiting and state.waiting.reason not in _STARTING:
                details = state.waiting.message or state.waiting.reason
                return one_line(f"pod {member.pod.metadata.name} cannot start: {details}")
    return None


def start_error_of(member: MemberPod) -> str | None:
    """Return why a pod's command could not be run. Its log has nothing on that."""
    ending = member.state.terminated
    return ending.message if ending and ending.reason in _NOT_STARTED else None


def reason_to_stop(member: MemberPod) -> ReasonStatus | None:
    if member.record and member.record.stopping:
        return _report(member.record.stopping.reason)
    return _report(Deleted()) if member.pod.metadata.deletion_timestamp else None


def end_of(members: list[MemberPod]) -> tuple[int | None, ReasonStatus | None]:
    """Return an attempt's exit code and why it ended. The pod that failed first speaks for it."""
    failed = [each for each in members if each.pod.status.phase == "Failed"]
    by_itself = [each for each in failed if not reason_to_stop(each)]
    if not by_itself:
        if stop := next(filter(None, map(reason_to_stop, members)), None):
            return None, stop
        is_success = bool(members) and all(each.pod.status.phase == "Succeeded" for each in members)
        return (0, _report(Exited(0))) if is_success else (None, None)
    member = min(by_itself, key=lambda each: each.ended_at or 0)
    states = (member.state, *member.states.values())
    endings = (state.terminated for state in states if state.terminated)
    ending = next((each for each in endings if each.exit_code), None)
    if ending is None:
        status = member.pod.status
        text = one_line(status.message or f"its pod failed ({status.reason or 'no reason given'})")
        return None, {"kind": "exit-unknown", "text": text}
    code = ending.exit_code
    if ending.reason in _NOT_STARTED:
        code = NOT_FOUND if re.search("not found|no such file", ending.message) else NOT_EXECUTABLE
    if ending.reason == "OOMKilled" and code == _KILLED:
        text = "it was killed for using more memory than its limit, or than its node had"
        return code, {"kind": "exited", "text": text, "signal": Signals.SIGKILL.value}
    return code, _report(Exited(code))


def _ended_by_request(work: WorkloadWithPods) -> State | None:
    if ending := ending_of(work.metadata.annotations):
        return State(str(ending.outcome), _report(ending.reason), ending.at)
    if user := work.cancelled_by:  # The scheduler has yet to mark it, and will start no pod.
        return State("cancelled", _report(Cancelled(user)), time.time())
    return None


def _ended_by_itself(work: WorkloadWithPods) -> State | None:
    if work.kind == "Pod":
        return _end_of_pod(work.members[0])
    condition = final_condition(work.document.get("status", {}))
    if condition is None:
        return None
    moment = condition.get("lastTransitionTime")
    ended_at = datetime.fromisoformat(moment).timestamp() if moment else time.time()
    if condition["type"] in SUCCESS:
        return State("done", _report(Exited(0)), ended_at, 0)
    message = one_line(condition.get("message") or condition.get("reason") or "it has failed")
    if condition.get("reason") == "DeadlineExceeded":
        return State("timed-out", {"kind": "time-limit", "text": message}, ended_at)
    code, reason = end_of(work.attempts.get(work.last_attempt, []))
    if not code and (match := re.search("failed with exit code ([0-9]{1,3})", message)):
        code, reason = int(match[1]), _report(Exited(int(match[1])))
    if reason is None or code == 0:
        code, reason = None, {"kind": "exit-unknown", "text": f"no failed pod is left: {message}"}
    return State(_ENDED_BY_A_STOP.get(reason["kind"], "failed"), reason, ended_at, code)


def _is_about_to_end(work: WorkloadWithPods) -> bool:
    """Say whether a Job's pods have decided its end. Its controller takes a moment to write it."""
    if work.kind != "Job" or work.spec.get("suspend"):
        return False
    own = _own(work.members)
    if not own or not all(member.is_over for member in own):
        return False
    codes = [end_of([member])[0] for member in own]
    needed: int = work.spec.get("completions", 1)
    retries: int = work.spec.get("backoffLimit", 0)
    return codes.count(0) >= needed or sum(map(bool, codes)) > retries


def _own(members: list[MemberPod]) -> list[MemberPod]:
    """Leave out the pods that were kept from before a rerun, which have no controller."""
    return [member for member in members if member.pod.metadata.controller]


def _end_of_pod(member: MemberPod) -> State | None:
    code, reason = end_of([member])
    if not member.is_over or reason is None:
        return None
    state = "done" if code == 0 else _ENDED_BY_A_STOP.get(reason["kind"], "failed")
    return State(state, reason, member.ended_at, code)


def _reason_to_wait(work: WorkloadWithPods) -> ReasonStatus:
    if not work.is_ours:
        text = f"its scheduler is {work.template.spec.scheduler_name}, and not {SCHEDULER_NAME}"
        return {"kind": "other-scheduler", "text": text}
    if user := work.held_by:
        return _report(OnHold(user))
    waiting = [member.pod for member in work.members if member.is_waiting]
    for pod in waiting:
        if gates := ", ".join(gate.name for gate in pod.spec.scheduling_gates):
            return {"kind": "SchedulingGated", "text": f"it has gates: {gates}"}
        condition = pod.condition("PodScheduled")
        # The condition of a hold outlasts its release by a moment.
        if condition and condition.reason not in ("SchedulingGated", PendingReason.ON_HOLD):
            kind = _KINDS_AT_GATES.get(condition.reason, condition.reason)
            return {"kind": kind, "text": condition.message}
    if waiting:
        return {"kind": "unseen", "text": "Giveway has not looked at it yet"}
    if is_suspended(work.spec) and SUSPENDED not in work.metadata.annotations:
        return {"kind": "no-pods", "text": "it is suspended, so it has no pods"}
    code, _ = end_of(_own(work.attempts.get(work.last_attempt, [])))
    if code:
        text = f"it exited with code {code}, and its {work.kind} has yet to try again or give up"
        return {"kind": "back-off", "text": text}
    text = f"its {work.kind} has yet to make its pods. If that lasts, see 'kubectl describe'"
    return {"kind": "no-pods", "text": text}


def _report(reason: Reason) -> ReasonStatus:
    return {"kind": reason.kind, "text": reason.describe(time.time())}
