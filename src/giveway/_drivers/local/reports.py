"""What the server shows, as JSON. A job's command is shown to its owner alone."""

import os

import msgspec

import giveway
from giveway._drivers.local.callers import Caller
from giveway._drivers.local.driver import Driver
from giveway._drivers.local.machine import NODE, Slot
from giveway._engine import MigCard, MigNeed, MigNode, MigState
from giveway._model.mig import family_of
from giveway._model.resources import WHOLE
from giveway._service.mig_needs import waiting_needs
from giveway._service.reports import (
    Report,
    idle_report,
    in_gpus,
    reason_report,
    saving_report,
    team_reports,
)
from giveway._store.records import JobRecord, JobState, RunRecord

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
        "gpus": len(driver.machine.cards),
        "policy": str(policy_file.path) if policy_file.in_use else None,
        "prices": policy_file.policy.prices,
        "currency": policy_file.policy.currency,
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
        "standing": view.quota_class if view and run else None,
        "over_cap": bool(view and view.over_cap),
        "reason": reason,
        "gpus": in_gpus(view.gpus if view else _gpus_last_held(driver, record)),
        "elastic": job.max_devices and [job.request.tasks[0].devices, job.max_devices],
        "gpu_memory_mib": run and _allowance(driver, run),
        "cards": driver.machine.slot_numbers(run.devices) if run else [],
        "virtual": driver.machine.virtual,
        **saving_report(job.checkpointing, record.saving),
        "idle": idle_report(view, now),
        "utilisation": driver.overseer.utilisation.get(record.id),
        "time_limit": job.time_limit,
        "attempts": record.attempts,
        "preemptions": record.preemptions,
        "submitted_at": job.submitted_at,
        "waiting_since": record.waiting_since if record.state is JobState.WAITING else None,
        "overdue_at": view and view.starving_at,
        "started_at": run and run.started_at,
        "stop_at": run and run.stopping and run.stopping.deadline,
        "ended_at": record.ended_at,
        "exit_code": record.exit_code,
        "command": record.launch["command"] if caller.owns(record) else None,
    }


def _gpus_last_held(driver: Driver, record: JobRecord) -> int:
    job = record.spec
    varies = job.max_devices or job.request.tasks[0].device_request
    runs = driver.journal.store.runs_of(record.id) if varies else []
    return runs[-1].placement[0].task.gpus if runs else job.request.gpus


def _allowance(driver: Driver, run: RunRecord) -> int | None:
    """Of each device, for a job that has less than whole cards."""
    share = run.placement[0].task.share
    return driver.machine.least_allowance(run.devices, share) if share < WHOLE else None


def story_report(driver: Driver, caller: Caller, record: JobRecord) -> Report:
    store = driver.journal.store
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
            for run in store.runs_of(record.id)
        ],
        "decisions": [
            {"at": made.at, "action": made.action, "reason": reason_report(made.reason, made.at)}
            for made in store.decisions_on(record.id, _DECISIONS_SHOWN)
        ],
    }


def gpu_reports(driver: Driver) -> list[Report]:
    machine, reports = driver.machine, []
    for number, slot in enumerate(machine.slots):
        if slot.parent and not slot.cut.size:
            continue
        runs = {job: run for job, run in driver.journal.runs.items() if slot.device in run.devices}
        given = sum(run.placement[0].task.share for run in runs.values())
        reports.append(
            {
                "index": number,
                "uuid": None if machine.virtual else slot.device,
                "model": slot.model,
                "virtual": machine.virtual,
                "mig_on": not slot.cut.size,
                "mig_profile": slot.cut.profile or None,
                "slice_of": slot.parent and machine.slots.index(slot.parent),
                "state": machine.state_of(slot),
                "fault": slot.fault,
                "jobs": list(runs),
                "share_given": in_gpus(given * WHOLE // max(slot.cut.size, 1)),
                "outside": [
                    {"user": use.user, "team": use.team, "pids": pids}
                    for use, pids in driver.outside.pids.items()
                    if use.card == number
                ],
                "utilisation": slot.reading and slot.reading.utilisation,
                "memory_used_mib": slot.reading and slot.reading.memory_used_mib,
                "memory_mib": slot.reading and slot.reading.memory_mib,
            }
        )
    return reports


def _mig_state(driver: Driver) -> MigState:
    machine, cards = driver.machine, []
    listed = (card for card in machine.cards if card.position is not None)
    for card in sorted(listed, key=lambda card: card.position or 0):
        slices = [slot for slot in machine.slots if slot.parent is card and slot.cut.size]
        held = [slot for slot in (card, *slices) if _is_held(driver, slot)]
        profiles = None if card.cut.size else tuple(slot.cut.profile for slot in slices)
        running = tuple(MigNeed(slot.cut.profile) for slot in held if slot.parent)
        cards.append(MigCard(card.model, profiles, bool(held or card.fault), running))
    nodes = (MigNode(NODE, tuple(cards)),) * any(family_of(card.model) for card in cards)
    return MigState(nodes, waiting_needs(driver.loop.engine))


def _is_held(driver: Driver, slot: Slot) -> bool:
    in_use = bool(slot.reading and slot.reading.processes)
    return in_use or any(slot.device in run.devices for run in driver.journal.runs.values())


def status_report(driver: Driver, caller: Caller, all_jobs: bool) -> Report:
    journal = driver.journal
    ended = journal.store.ended_jobs(None if all_jobs else _RECENT_JOBS)
    records = sorted([*ended, *journal.jobs.values()], key=lambda record: record.serial)
    return {
        "server": server_report(driver),
        "problems": driver.problems(),
        "gpus": gpu_reports(driver),
        "mig": msgspec.to_builtins(_mig_state(driver)),
        "teams": team_reports(driver.loop.engine),
        "jobs": [job_report(driver, caller, record) for record in records],
    }
