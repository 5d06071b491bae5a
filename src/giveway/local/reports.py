"""What the server shows, as JSON. A job's command is shown to its owner alone."""

import os

import giveway
from giveway.local.callers import Caller
from giveway.local.driver import Driver
from giveway.service.reports import Report, in_gpus, reason_report, team_reports
from giveway.store.records import JobRecord, JobState

_RECENT_JOBS = 10
_DECISIONS_SHOWN = 50


def server_report(driver: Driver) -> Report:
    policy_file = driver.loop.policy_file
    return {
        "version": giveway.__version__,
        "pid": os.getpid(),
        "home": str(driver.home.path),
        "shared": driver.home.is_shared,
        "virtual": driver.machine.virtual,
        "gpus": len(driver.machine.slots),
        "policy": str(policy_file.path) if policy_file.in_use else None,
        "now": driver.clock.now(),
    }


def job_report(driver: Driver, caller: Caller, record: JobRecord) -> Report:
    job, now = record.spec, driver.clock.now()
    view, run = driver.loop.engine.job(record.id), driver.journal.runs.get(record.id)
    reason = reason_report(view.reason if view else record.reason, now)
    if record.state is JobState.FAILED and record.exit_code is None:
        text = "its supervisor was killed, so how it ended is unknown"
        reason = {"kind": "exit-unknown", "text": text}
    return {
        "id": record.id,
        "name": record.name,
        "user": job.user,
        "team": job.team,
        "tier": view.tier if view else job.tier,
        "state": record.state,
        "standing": view.standing if view and run else None,
        "over_cap": bool(view and view.over_cap),
        "reason": reason,
        "gpus": in_gpus(job.demand.gpus),
        "cards": driver.machine.slot_numbers(run.devices) if run else [],
        "virtual": driver.machine.virtual,
        "checkpoint": str(job.checkpointing),
        "time_limit": job.time_limit,
        "attempts": record.attempts,
        "preemptions": record.preemptions,
        "submitted_at": job.submitted_at,
        "waiting_since": record.waiting_since if record.state is JobState.WAITING else None,
        "overdue_at": view and view.overdue_at,
        "started_at": run and run.started_at,
        "stop_at": run and run.stopping and run.stopping.deadline,
        "ended_at": record.ended_at,
        "exit_code": record.exit_code,
        "command": record.launch["command"] if caller.owns(record) else None,
    }


def story_report(driver: Driver, caller: Caller, record: JobRecord) -> Report:
    ledger = driver.journal.ledger
    return job_report(driver, caller, record) | {
        "now": driver.clock.now(),
        "runs": [
            {
                "attempt": run.attempt,
                "cards": driver.machine.slot_numbers(run.devices),
                "started_at": run.started_at,
                "ended_at": run.ended_at,
                "exit_code": run.exit_code,
            }
            for run in ledger.runs_of(record.id)
        ],
        "decisions": [
            {"at": made.at, "action": made.action, "reason": reason_report(made.reason, made.at)}
            for made in ledger.decisions_on(record.id, _DECISIONS_SHOWN)
        ],
    }


def gpu_reports(driver: Driver) -> list[Report]:
    machine = driver.machine
    return [
        {
            "index": number,
            "model": slot.model,
            "virtual": machine.virtual,
            "state": machine.state_of(slot),
            "fault": slot.fault,
            "jobs": [job for job, run in driver.journal.runs.items() if slot.device in run.devices],
            "outside": [
                {"user": use.user, "team": use.team, "pids": pids}
                for use, pids in driver.outside.pids.items()
                if use.card == number
            ],
            "utilisation": slot.reading and slot.reading.utilisation,
            "memory_used_mib": slot.reading and slot.reading.memory_used_mib,
            "memory_mib": slot.reading and slot.reading.memory_mib,
        }
        for number, slot in enumerate(machine.slots)
    ]


def status_report(driver: Driver, caller: Caller, all_jobs: bool) -> Report:
    journal = driver.journal
    ended = journal.ledger.ended_jobs(None if all_jobs else _RECENT_JOBS)
    records = sorted([*ended, *journal.jobs.values()], key=lambda record: record.serial)
    return {
        "server": server_report(driver),
        "problems": driver.problems(),
        "gpus": gpu_reports(driver),
        "teams": team_reports(driver.loop.engine),
        "jobs": [job_report(driver, caller, record) for record in records],
    }
