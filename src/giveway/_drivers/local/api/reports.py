"""This module builds the server's JSON reports. `_protocol.status` describes their keys."""

import os
from typing import cast

import msgspec

import giveway
from giveway._drivers.local.api.outside_use import current_reason
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.machine import NODE, Slot
from giveway._drivers.local.host.users import User
from giveway._engine import JobView, MigCard, MigNeed, MigNode, MigState
from giveway._model.mig import family_of
from giveway._model.resources import WHOLE
from giveway._model.status import checkpoint_status
from giveway._protocol.status import (
    DecisionStatus,
    GpuStatus,
    JobStatus,
    JobStory,
    ReasonStatus,
    RunStatus,
    SchedulerStatus,
    ServerStatus,
)
from giveway._service.mig_needs import waiting_needs
from giveway._service.reports import idle_report, in_gpus, reason_report, team_reports
from giveway._store.records import JobRecord, JobState, RunRecord

_ENDED_JOBS_SHOWN = 10
_DECISIONS_SHOWN = 50
_EXIT_UNKNOWN = "its supervisor was killed, or its files were removed, so its exit code is unknown"


def status_report(driver: LocalDriver, caller: User, all_jobs: bool) -> SchedulerStatus:
    """Report the whole scheduler. Without `all_jobs`, only the latest ended jobs are listed."""
    journal = driver.journal
    ended = journal.store.ended_jobs(None if all_jobs else _ENDED_JOBS_SHOWN)
    records = sorted([*ended, *journal.jobs.values()], key=lambda record: record.serial)
    return {
        "server": server_report(driver),
        "problems": driver.problems(),
        "gpus": gpu_reports(driver),
        "mig": msgspec.to_builtins(_mig_state(driver)),
        "teams": team_reports(driver.loop.engine),
        "jobs": [job_report(driver, caller, record) for record in records],
    }


def server_report(driver: LocalDriver) -> ServerStatus:
    policy_file = driver.loop.policy_file
    visibility = driver.machine.visibility
    return {
        "version": giveway.__version__,
        "pid": os.getpid(),
        "home": str(driver.home.path),
        "shared": driver.home.is_shared,
        "virtual": driver.machine.virtual,
        "gpus": len(driver.machine.served_gpus),
        "visible_devices": visibility.devices if visibility else None,
        "policy": str(policy_file.path) if policy_file.in_use else None,
        "prices": policy_file.policy.prices,
        "currency": policy_file.policy.currency,
        "now": driver.clock.now(),
    }


def job_report(driver: LocalDriver, caller: User, record: JobRecord) -> JobStatus:
    """Report one job. Its command may hold secrets, so only its owner is shown that."""
    job = record.spec
    progress = record.progress
    now = driver.clock.now()
    view = driver.loop.engine.job(record.id)  # The engine forgets a job that has ended.
    run = driver.journal.runs.get(record.id)
    return {
        "id": record.id,
        "name": record.name,
        "user": job.user,
        "team": job.team,
        "tier": view.tier if view else job.tier,
        "state": record.state,
        "standing": view.quota_class if view and run else None,
        "over_cap": bool(view and view.over_cap),
        "reason": _job_reason(driver, record, view, now),
        "gpus": in_gpus(view.gpus if view else _gpus_last_held(driver, record)),
        "elastic": [job.request.tasks[0].devices, job.max_devices] if job.max_devices else None,
        "gpu_memory_mib": _memory_allowance(driver, run) if run else None,
        "cards": driver.machine.slot_numbers(run.devices) if run else [],
        "virtual": driver.machine.virtual,
        **cast(JobStatus, checkpoint_status(job.checkpointing, progress.checkpoints)),
        "idle": idle_report(view, now),
        "utilisation": driver.monitoring.utilisation.get(record.id),
        "time_limit": job.time_limit,
        "attempts": progress.attempts,
        "preemptions": progress.preemptions,
        "submitted_at": job.submitted_at,
        "waiting_since": progress.waiting_since if record.state is JobState.WAITING else None,
        "overdue_at": view.starving_at if view else None,
        "started_at": run.started_at if run else None,
        "stop_at": run.stopping.deadline if run and run.stopping else None,
        "ended_at": record.ended_at,
        "exit_code": record.exit_code,
        "command": record.launch["command"] if caller.owns(record) else None,
    }


def _job_reason(
    driver: LocalDriver, record: JobRecord, view: JobView | None, now: float
) -> ReasonStatus | None:
    if record.state is JobState.FAILED and record.exit_code is None:
        return {"kind": "exit-unknown", "text": _EXIT_UNKNOWN}
    return current_reason(driver, view.reason if view else record.reason, now)


def _gpus_last_held(driver: LocalDriver, record: JobRecord) -> int:
    job = record.spec
    size_can_differ = job.max_devices or job.request.tasks[0].device_request
    if size_can_differ and (runs := driver.journal.store.runs_of(record.id)):
        return runs[-1].task.gpus
    return job.request.gpus


def _memory_allowance(driver: LocalDriver, run: RunRecord) -> int | None:
    """Return the MiB that a run may use on each device, or None if it has whole GPUs."""
    if run.task.share >= WHOLE:
        return None
    return driver.machine.min_memory_allowance(run.devices, run.task.share)


def why_report(driver: LocalDriver, caller: User, record: JobRecord) -> JobStory:
    """Report one job, with its runs and the latest decisions about it."""
    store = driver.journal.store
    runs: list[RunStatus] = [
        {
            "attempt": run.attempt,
            "cards": driver.machine.slot_numbers(run.devices),
            "started_at": run.started_at,
            "ended_at": run.ended_at,
            "exit_code": run.exit_code,
        }
        for run in store.runs_of(record.id)
    ]
    decisions: list[DecisionStatus] = [
        {
            "at": decision.at,
            "action": decision.action,
            "reason": reason_report(decision.reason, decision.at),
        }
        for decision in store.decisions_on(record.id, _DECISIONS_SHOWN)
    ]
    report = cast(JobStory, job_report(driver, caller, record))
    reason = report["reason"]
    latest = decisions[-1]["reason"] if decisions else None
    # The stored reason cannot name the outside processes that the job still waits for.
    may_wait_for_them = record.state is JobState.WAITING and driver.external.pids
    if may_wait_for_them and reason and latest and latest["kind"] == reason["kind"]:
        latest["text"] = reason["text"]
    return {**report, "now": driver.clock.now(), "runs": runs, "decisions": decisions}


def gpu_reports(driver: LocalDriver) -> list[GpuStatus]:
    """Report each GPU that is served, and each such MIG slice that has not been deleted."""
    return [
        _gpu_report(driver, number, slot)
        for number, slot in enumerate(driver.machine.slots)
        if slot.is_served and (slot.parent is None or slot.slice.size)
    ]


def _gpu_report(driver: LocalDriver, number: int, slot: Slot) -> GpuStatus:
    machine = driver.machine
    reading = slot.reading
    runs = _runs_on(driver, slot)
    allocated = sum(run.task.share for run in runs)
    return {
        "index": number,
        "uuid": None if machine.virtual else slot.device,
        "model": slot.model,
        "virtual": machine.virtual,
        "mig_on": not slot.slice.size,
        "mig_profile": slot.slice.profile or None,
        "slice_of": machine.slots.index(slot.parent) if slot.parent else None,
        "state": machine.state_of(slot),
        "fault": slot.fault,
        "jobs": [run.job_id for run in runs],
        "share_given": in_gpus(allocated * WHOLE // max(slot.slice.size, 1)),
        "outside": [
            {"user": use.user, "team": use.team, "pids": pids}
            for use, pids in driver.external.pids.items()
            if use.slot_number == number
        ],
        "utilisation": reading.utilisation if reading else None,
        "memory_used_mib": reading.memory_used_mib if reading else None,
        "memory_mib": reading.memory_mib if reading else None,
    }


def _runs_on(driver: LocalDriver, slot: Slot) -> list[RunRecord]:
    return [run for run in driver.journal.runs.values() if slot.device in run.devices]


def _mig_state(driver: LocalDriver) -> MigState:
    """Describe the GPUs' partitions and the waiting jobs, for `giveway mig-plan`."""
    present = [gpu for gpu in driver.machine.gpus if gpu.position is not None]
    present.sort(key=lambda gpu: gpu.position or 0)
    supports_mig = any(family_of(gpu.model) for gpu in present)
    node = MigNode(NODE, tuple(_mig_card(driver, gpu) for gpu in present))
    return MigState((node,) if supports_mig else (), waiting_needs(driver.loop.engine))


def _mig_card(driver: LocalDriver, gpu: Slot) -> MigCard:
    slices = [slot for slot in driver.machine.slots if slot.parent is gpu and slot.slice.size]
    is_mig_on = not gpu.slice.size
    profiles = tuple(slot.slice.profile for slot in slices) if is_mig_on else None
    running = tuple(MigNeed(slot.slice.profile) for slot in slices if _is_in_use(driver, slot))
    is_busy = bool(running or gpu.fault) or _is_in_use(driver, gpu)
    if not driver.machine.serves_all_of(gpu):
        return MigCard("", profiles, busy=True)  # The planner leaves a GPU of no known model alone.
    return MigCard(gpu.model, profiles, is_busy, running, gpu.memory)


def _is_in_use(driver: LocalDriver, slot: Slot) -> bool:
    if slot.reading and (slot.reading.processes or slot.reading.graphics):
        return True
    return bool(_runs_on(driver, slot))
