"""This module reports what has been found of a job in the shapes that the commands print."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, cast

from giveway._backends.slurm.finding import BLANK_JOB, Finder, Found, Part, job_of_run
from giveway._backends.slurm.ids import Target
from giveway._backends.slurm.records import Record
from giveway._model.reasons import DependencyFailed
from giveway._protocol.status import (
    DecisionStatus,
    JobStatus,
    JobStory,
    ReasonStatus,
    RunStatus,
    StartEstimateStatus,
)
from giveway._protocol.task_numbers import TaskNumbers
from giveway._slurm import reasons
from giveway._slurm.commands import SlurmError
from giveway._slurm.jobs import Job
from giveway._slurm.places import is_in_line, outlook_of, places_of

LIVE = ("running", "stopping", "waiting")
STATES = (*LIVE, "failed", "timed-out", "preempted", "reclaimed", "cancelled", "done")
"""A sweep is in the first of these that any of its tasks is in."""

FAILED_DEPENDENCY = "failed-dependency"
"""This note names the job that had already failed when one was submitted to run after it."""

_ENDED_BY_A_STOP = {"time-limit": "timed-out", "preempted": "preempted", "requeued": "preempted"}
_MOST_DECISIONS = 50


def status_of(found: Found) -> JobStatus:
    statuses = [status_of_part(found, part) for part in found.parts]
    return _sweep_of(found, statuses) if found.is_sweep else statuses[0]


def unseen_status(job_id: str) -> JobStatus:
    """Return a job that has been submitted, and of which Slurm has said nothing since."""
    job = BLANK_JOB._replace(id=job_id, state="PENDING", priority=1, submit=time.time())
    return status_of(Found(Target(job_id), [Part(job, None)], None))


def status_of_part(found: Found, part: Part) -> JobStatus:
    """Return a job, or the first of some tasks that are all alike."""
    job, task, record = part.job, part.task, found.record
    attempts = record.attempts(task) if record and (job.restarts or job.nodelist) else []
    notes = [attempt.read() for attempt in attempts]
    state = reasons.state_of(job)
    has_started = bool(job.start) and not job.is_pending
    # A job that Slurm is cleaning up after may have been requeued, and counted, already.
    count = max(job.restarts, 1) if job.state == "COMPLETING" else job.restarts + has_started
    count = max(count, attempts[-1].number if attempts else 0)
    status: JobStatus = {
        "id": found.target.job if task is None else f"{found.target.job}.{task}",
        "state": state,
        "reason": reasons.reason_of(job),
        "name": job.name,
        "user": job.user,
        "team": job.account or None,
        "tier": job.qos or None,
        "gpus": job.tres.gpus,
        "time_limit": job.time_limit,
        "node_names": job.nodes,
        "submitted_at": job.submit or 0,
        "waiting_since": job.submit if job.is_pending else None,
        "started_at": job.start if has_started else None,
        "stop_at": job.end if state == "stopping" else None,
        "ended_at": (job.end or job.submit or time.time()) if job.has_ended else None,
        "exit_code": reasons.exit_code_of(job),
        "attempts": count,
        "held": job.priority == 0 and not job.has_ended,
        "preemptions": sum((note.get("stop") or {}).get("kind") == "preempted" for note in notes),
        "ran": sum(map(_time_of, notes)) or (_run_time(job) if has_started else None),
        "peak_memory_mib": max((note.get("peak_memory", 0) for note in notes), default=0) or None,
        "checkpoint": record.plan.spec.checkpoint if record else "unknown",
        "at_notice": next(filter(None, (note.get("at_notice") for note in notes[::-1])), None),
        "command": record.command(task) if record else None,
        "values": (record.values(task) or None) if record else None,
        "sweep": None if task is None else found.target.job,
        "tasks": None,
        "standing": None,
        "over_cap": False,
        "idle": None,
        "deadline": None,
        "lost": None,
    }
    if record:
        is_current = attempts and attempts[-1].number == count
        status.update(_from_record(job, record, notes[-1] if is_current else {}))
    return status


def _from_record(job: Job, record: Record, note: dict[str, Any]) -> Any:
    """Return what the job's own notes tell better than Slurm, which sees only an exit code."""
    stop = note.get("stop")
    if job.state == "RUNNING" and stop:
        return {"state": "stopping", "reason": stop, "stop_at": note["stop_at"]}
    if job.has_ended and not job.start:
        for failed in record.notes(FAILED_DEPENDENCY):
            text = DependencyFailed(failed).describe(0)
            return {"state": "cancelled", "reason": {"kind": "dependency-failed", "text": text}}
    if job.state != "FAILED":
        return {}
    if stop:
        return {"state": _ENDED_BY_A_STOP[stop["kind"]], "reason": stop, "exit_code": None}
    if (code := note.get("exit_code")) is not None:
        reason = reasons.reason_of_exit(code, note.get("signal"))
        return {"state": "failed" if code else "done", "reason": reason, "exit_code": code}
    if job.start and record.plan.is_supervised and not note:
        text = f"it could not start. Its nodes need this Python, and the folder {record.path}"
        return {"reason": {"kind": "run-lost", "text": text}}
    return {}


def _time_of(note: dict[str, Any]) -> float:
    return float(note["ended_at"] - note["started_at"]) if "ended_at" in note else 0


def _run_time(job: Job) -> float:
    return ((job.end if job.has_ended else time.time()) or job.start or 0) - (job.start or 0)


def _sweep_of(found: Found, statuses: list[JobStatus]) -> JobStatus:
    counts = Counter[str]()
    for part, status in zip(found.parts, statuses, strict=True):
        counts[status["state"]] += len(part.tasks or ())
    first = min(statuses, key=lambda status: STATES.index(status["state"]))
    has_ended = first["state"] not in LIVE
    never_ran = first["reason"] and first["reason"]["kind"] == "dependency-failed"
    ended: ReasonStatus = {"kind": "tasks-ended", "text": "all of its tasks have ended"}
    starts = [status["started_at"] for status in statuses if status["started_at"]]
    return {
        **first,
        "id": found.target.id,
        "tasks": dict(counts),
        "team": first["team"] or next(filter(None, (each["team"] for each in statuses)), None),
        "tier": first["tier"] or next(filter(None, (each["tier"] for each in statuses)), None),
        "reason": ended if has_ended and not never_ran else first["reason"],
        "started_at": min(starts, default=None),
        "ended_at": max(status["ended_at"] or 0 for status in statuses) if has_ended else None,
        "attempts": sum(status["attempts"] for status in statuses),
        "preemptions": sum(status["preemptions"] for status in statuses),
        "ran": sum(status["ran"] or 0 for status in statuses),
        "held": any(status["held"] for status in statuses),
        "command": list(found.record.plan.spec.command) if found.record else None,
        "node_names": sorted({name for status in statuses for name in status["node_names"]}),
        "values": None,
        "sweep": None,
    }


def story_of(finder: Finder, found: Found) -> JobStory:
    record, part = found.record, found.parts[0]
    status = status_of(found)
    story = cast(JobStory, {**status, "decisions": [], "now": time.time(), "runs": []})
    if status["state"] == "waiting":
        waiting = next(part.job for part in found.parts if part.job.is_pending)
        story["outlook"] = _outlook_of(finder, waiting)
    if found.is_sweep:
        by_state, started = defaultdict(list), []
        for each in found.parts:
            own = status_of_part(found, each)
            by_state[own["state"]].append(each.tasks or TaskNumbers())
            started += [each.tasks] if each.tasks and own["attempts"] else []
        story["task_numbers"] = {k: str(TaskNumbers.union(v)) for k, v in by_state.items()}
        story["tasks_started"] = str(TaskNumbers.union(started))
        story["at_once"] = record.plan.spec.at_once if record else None
        return story
    runs = story["runs"] = _runs_of(finder, found, status)
    story["decisions"] = list(_decisions_of(runs))[-_MOST_DECISIONS:]
    story["retries"] = sum(bool(run["exit_code"]) for run in runs[:-1])
    stops = (run["reason"]["kind"] for run in runs if run["reason"])
    story["preemptions"] = sum(kind == "preempted" for kind in stops)
    if runs and not record:  # Only the accounts know how long a job of sbatch ran before.
        story["ran"] = sum((run["ended_at"] or story["now"]) - run["started_at"] for run in runs)
    if record:
        job_id, output = found.target.job, record.plan.spec.output
        story["checkpoint_dir"] = record.checkpoint_folder(job_id, part.task)
        attempt = max(status["attempts"], 1)
        story["output"] = record.path_of(output, job_id, part.task, attempt) if output else None
    return story


def _outlook_of(finder: Finder, job: Job) -> StartEstimateStatus:
    if not is_in_line(job):
        return outlook_of(job, {})
    others = (other for other in finder.cluster.jobs() if other.id != job.id)
    return outlook_of(job, places_of([job, *others]))


def _runs_of(finder: Finder, found: Found, status: JobStatus) -> list[RunStatus]:
    """Return the attempts that the accounts have, with what the job has noted of each."""
    job, task = found.parts[0].job, found.parts[0].task
    runs: dict[int, RunStatus] = {}
    if job.restarts:
        slurm_id = Target(found.target.job, found.parts[0].tasks).slurm_id
        with contextlib.suppress(SlurmError):  # The story is worth having without them.
            history = [run for run in finder.history([slurm_id]) if run.id == slurm_id]
            started = sorted((run for run in history if run.start), key=lambda run: run.start or 0)
            for number, run in enumerate(map(job_of_run, started[: job.restarts]), 1):
                reason = reasons.reason_of_end(run) if run.end else None
                runs[number] = _run(number, run.start, run.end, reasons.exit_code_of(run), reason)
    for attempt in found.record.attempts(task) if found.record else ():
        note, number = attempt.read(), attempt.number
        code, reason = note.get("exit_code"), note.get("stop")
        if code is not None:
            reason = reasons.reason_of_exit(code, note.get("signal"))
        if reason or number not in runs:
            runs[number] = _run(number, note.get("started_at"), note.get("ended_at"), code, reason)
    if status["started_at"] and job.state != "COMPLETING":
        number, end = status["attempts"], status["ended_at"]
        reason = status["reason"] if end else None
        runs[number] = _run(number, status["started_at"], end, status["exit_code"], reason)
    return [runs[number] for number in sorted(runs)]


def _run(
    number: int, start: float | None, end: float | None, code: int | None, why: ReasonStatus | None
) -> RunStatus:
    return {
        "attempt": number,
        "cards": [],
        "started_at": start or 0,
        "ended_at": end,
        "exit_code": code,
        "lost": None,
        "peak_memory_mib": None,
        "reason": why,
    }


def _decisions_of(runs: list[RunStatus]) -> Iterator[DecisionStatus]:
    for run in runs:
        began: ReasonStatus = {
            "kind": "admitted",
            "text": f"Slurm started attempt {run['attempt']}",
        }
        yield {"at": run["started_at"], "action": "start", "reason": began}
        if (reason := run["reason"]) and run["ended_at"]:
            action = "stop" if reason["kind"] in _ENDED_BY_A_STOP else "close"
            is_retried = action == "close" and run is not runs[-1]
            yield {
                "at": run["ended_at"],
                "action": "requeue" if is_retried else action,
                "reason": reason,
            }
