"""This module puts a job's state, and Slurm's reason for it, in the words of Giveway's own jobs."""

import re
import time

from giveway._protocol.command.exits import describe_exit
from giveway._protocol.quoting import one_line
from giveway._protocol.status import ReasonStatus
from giveway._protocol.units import show_duration
from giveway._slurm.jobs import Job

_ENDINGS = {
    "TIMEOUT": ("timed-out", "time-limit", "it reached its time limit"),
    "DEADLINE": ("timed-out", "time-limit", "Slurm removed it, since it would miss its deadline"),
    "PREEMPTED": ("preempted", "preempted", "Slurm preempted it"),
    "CANCELLED": ("cancelled", "cancelled", "it was cancelled"),
    "REVOKED": ("cancelled", "cancelled", "it went to another cluster of the federation"),
    "NODE_FAIL": ("failed", "run-lost", "one of its nodes failed"),
    "BOOT_FAIL": ("failed", "run-lost", "one of its nodes failed to boot"),
    "REQUEUED": ("waiting", "requeued", "it was queued again"),
}
"""For each way to end that leaves no exit code: the state, the reason's kind, and its text."""

_LAUNCH_FAILED = 53
_NOT_ALLOWED = "no-node-takes-it"
_WAITS = {
    "": ("eligible", "Slurm has yet to look at it"),
    "SchedDefer": ("eligible", "Slurm has yet to look at it"),
    "Resources": ("no-room", "it is next in line, and waits for GPUs, CPUs or memory to come free"),
    "Priority": ("behind", "jobs of higher priority are ahead of it"),
    "JobHeldUser": ("on-hold", "it is on hold, until 'giveway release'"),
    "JobHeldAdmin": ("on-hold", "it is on a hold that only an administrator can release"),
    "JobHoldMaxRequeue": ("on-hold", "it is on hold, since it failed to launch too often"),
    "DependencyNeverSatisfied": (
        "dependency-failed",
        "it was to run after a job that did not succeed",
    ),
    "JobArrayTaskLimit": ("sweep-turn", "as many of its sweep's tasks run as may run at once"),
    "Cleaning": ("back-off", "Slurm is cleaning up after its last attempt"),
    "Prolog": ("eligible", "its nodes are being prepared"),
    "Licenses": ("no-room", "a licence that it needs is in use"),
    "Reservation": ("not-before", "its reservation has not begun, or is full"),
    "ReservationDeleted": ("on-hold", "its reservation has been deleted"),
    "NodeDown": ("cards-closed", "a node that it needs is down"),
    "ReqNodeNotAvail": ("cards-closed", "nodes that it needs are down, drained or reserved"),
    "PartitionDown": ("cards-closed", "its partition is down"),
    "PartitionInactive": ("cards-closed", "its partition starts no jobs now"),
    "PartitionTimeLimit": (
        "larger-than-limit",
        "its time limit is longer than its partition allows",
    ),
    "PartitionNodeLimit": (
        "larger-than-limit",
        "its partition does not allow, or lacks, so many nodes",
    ),
    "PartitionConfig": ("fits-no-node", "it asks for more than its partition has"),
    "BadConstraints": ("fits-no-node", "no node has what it asks for"),
    "MaxMemPerLimit": ("larger-than-limit", "it asks for more memory than its partition allows"),
    "InvalidAccount": (_NOT_ALLOWED, "its account does not exist, or is not its owner's"),
    "InvalidQOS": (_NOT_ALLOWED, "its QOS does not exist, or is closed to its account"),
    "AccountNotAllowed": (_NOT_ALLOWED, "its partition is closed to its account"),
    "QOSNotAllowed": (_NOT_ALLOWED, "its partition is closed to its QOS"),
    "QOSUsageThreshold": ("at-limit", "its account has used too much of its share for this QOS"),
}

# Slurm has some 170 names for limits, which it builds from these parts.
_LIMIT = re.compile(
    r"(?P<level>QOS|Association|Assoc|)(?P<bound>Grp|Max|Min|)"
    r"(?P<what>GRES|Cpu|CPU|Mem|Node|Job|Submit|Wall|Time|Billing|License|Energy|BB|Resource|Unknown)"
    r"(?P<rest>\w*)"
)
_RESOURCES = {
    "GRES": "GPUs",
    "Cpu": "CPUs",
    "CPU": "CPUs",
    "Mem": "memory",
    "Node": "nodes",
    "Job": "running jobs",
    "Submit": "submitted jobs",
    "Wall": "run time",
    "Time": "run time",
    "Billing": "billing units",
    "License": "licences",
    "Energy": "energy",
    "BB": "burst buffers",
}


def state_of(job: Job) -> str:
    """Return the job's state, as in "waiting", "running" or "timed-out"."""
    if job.is_pending:
        return "waiting"
    if job.is_running:
        return "stopping" if job.preempt_time and job.state == "RUNNING" else "running"
    if job.state in _ENDINGS:
        return _ENDINGS[job.state][0]
    return "done" if job.state == "COMPLETED" else "failed"


def exit_code_of(job: Job) -> int | None:
    """Return the code with which a job ended by itself, as a shell would give it."""
    if not job.has_ended or job.state in _ENDINGS or _was_not_launched(job) or _was_refused(job):
        return None
    if job.state == "OUT_OF_MEMORY":
        return 137  # Slurm has a made-up signal for this, where the kernel sent SIGKILL.
    code = 128 + job.signal if job.signal else job.exit_code
    return code or (0 if job.state == "COMPLETED" else None)


def reason_of(job: Job) -> ReasonStatus:
    """Return why a job waits, where it runs, or how it ended."""
    if job.is_pending:
        return _reason_to_wait(job)
    if not job.is_running:
        return reason_of_end(job)
    if state_of(job) == "stopping":
        return {"kind": "preempted", "text": "Slurm is preempting it"}
    doing = {
        "COMPLETING": "Slurm is cleaning up after it",
        "CONFIGURING": "its nodes are being prepared",
        "SUSPENDED": "it is suspended, and keeps its GPUs",
        "STOPPED": "it is stopped by a signal, and keeps its GPUs",
    }
    return {"kind": "admitted", "text": doing.get(job.state, f"it is on {job.nodelist}")}


def reason_of_end(job: Job) -> ReasonStatus:
    """Return how a job ended, or one of its attempts."""
    if job.state == "CANCELLED" and job.reason == "DependencyNeverSatisfied":
        return _reason_to_wait(job)
    if job.state in _ENDINGS:
        _, kind, text = _ENDINGS[job.state]
        return {"kind": kind, "text": text}
    if job.state == "OUT_OF_MEMORY":
        text = "it was killed for using more than its memory; raise --memory"
        return {"kind": "exited", "text": text, "signal": 9}
    if _was_refused(job):
        return {"kind": "fits-no-node", "text": "Slurm refused it, and it never ran"}
    if _was_not_launched(job):
        text = "Slurm could not launch it, as when the folder for its output does not exist"
        return {"kind": "run-lost", "text": text}
    if exit_code_of(job) is None:
        return {"kind": "exit-unknown", "text": "no record says how it ended"}
    return reason_of_exit(job.exit_code, job.signal)


def reason_of_exit(exit_code: int, signal: int | None) -> ReasonStatus:
    reason: ReasonStatus = {"kind": "exited", "text": describe_exit(exit_code, signal)}
    if signal:
        reason["signal"] = signal
    return reason


def _was_not_launched(job: Job) -> bool:
    """Slurm stores an error's number as the exit status, which then reads as this signal."""
    return job.state == "FAILED" and job.signal == _LAUNCH_FAILED


def _was_refused(job: Job) -> bool:
    """Slurm keeps some jobs that it refuses, with a status of 1, which squeue shows as SIGHUP."""
    return job.state == "FAILED" and not job.nodelist and 1 in (job.signal, job.exit_code)


def _reason_to_wait(job: Job) -> ReasonStatus:
    # Slurm may add details after a comma, or give a sentence in place of a name.
    name, _, detail = job.reason.partition(",")
    if name.startswith("Nodes required for job are"):
        name, detail = "ReqNodeNotAvail", ""
    if name in ("", "Dependency") and job.dependency and not job.is_held:
        awaited = re.findall(r":([0-9]+(?:_[0-9]+)?)", job.dependency)
        jobs = ", ".join(each.replace("_", ".") for each in awaited)
        what = f"job{'s' * (len(awaited) > 1)} {jobs}" if awaited else job.dependency
        kind, text = "dependency", f"it is to run after {what}"
    elif name == "BeginTime":
        left = show_duration(max((job.eligible or job.start or 0) - time.time(), 0))
        kind, text = "not-before", f"it may begin in {left}"
        if job.restarts:
            kind, text = "back-off", f"it has been queued again, and Slurm keeps it back for {left}"
    elif name in _WAITS and (name or not job.is_held):
        kind, text = _WAITS[name]
        text += f" ({detail.strip()})" if detail.strip() else ""
    elif job.is_held:
        kind, text = "on-hold", f"it is on hold ({job.reason or 'Slurm gives no reason'})"
    elif limit := reason_of_limit(job, name):
        kind, text = limit["kind"], f"{limit['text']} ({name})"
    else:
        kind, text = "held-back", f"Slurm gives the reason {job.reason}"
    return {"kind": kind, "text": one_line(text)}


def reason_of_limit(job: Job, name: str) -> ReasonStatus | None:
    """Return what Slurm's name for a limit means, or None if the word is no such name."""
    limit = _LIMIT.fullmatch(name)
    if not limit or not (limit["level"] or limit["bound"]):
        return None
    kind, text = _describe_limit(job, **limit.groupdict())
    return {"kind": kind, "text": text}


def _describe_limit(job: Job, level: str, bound: str, what: str, rest: str) -> tuple[str, str]:
    resource = _RESOURCES.get(what, "a resource")
    if "Min" in rest:
        resource = f"the hours of {resource}"
    account = f"account {job.account}" if job.account else "its account"
    qos = f"QOS {job.qos}" if job.qos else "its QOS"
    holder = account if level.startswith("Assoc") else qos
    if bound == "Min":
        return "request-unstated", f"it is below the minimum of {resource} that {holder} sets"
    if "PerJob" in rest or "PerNode" in rest:
        return (
            "larger-than-limit",
            f"it is past the limit on {resource} that {holder} sets for a job",
        )
    if "PerUser" in rest or (level == "Assoc" and bound == "Max"):
        return "at-user-limit", f"it would take {job.user} past the limit on {resource} in {holder}"
    if "PerAccount" in rest:
        holder = f"{account}, in {holder},"
    return "at-limit", f"it would take {holder} past its limit on {resource}"
