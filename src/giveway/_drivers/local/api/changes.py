"""This module checks and applies the requests that change a live job, or a GPU.

Each change has taken effect by the time that its function returns.
"""

import os
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.targets import Target, find
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.state.journal import Journal
from giveway._model import events
from giveway._model.gates import Gate
from giveway._model.reasons import Cancelled, Requeued
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.errors import TRY_AGAIN, UserError
from giveway._protocol.units import show_duration
from giveway._store.records import JobRecord, JobState

_MAX_JOBS_PER_USER = 50_000


def apply(driver: LocalDriver, caller: User, request: requests.JobChange) -> None:
    _CHANGES[type(request)](driver, caller, request)


def _cancel(driver: LocalDriver, caller: User, request: requests.Cancel) -> None:
    target = find(driver.journal, request.job)
    caller.must_manage(driver.loop.engine.policy, target.record, "cancel it")
    live = target.live_ids()
    if not target.has_ended:
        batch: list[events.Event] = [events.CancelRequested(each, caller.name) for each in live]
        if tasks := target.tasks:
            tasks.drop(target.numbers, Cancelled(caller.name), driver.clock.now())
            driver.journal.mark_changed(tasks.record)
            batch.insert(0, events.SweepChanged(tasks.record.id, tasks.for_engine()))
        if target.is_whole_sweep:
            driver.journal.record_reason(
                target.record, "stop", Cancelled(caller.name), driver.clock.now()
            )
        driver.loop.step(batch)
        driver.wake_watchers(target.id)
    if target.record.id in driver.journal.jobs or target.tasks:
        must_be_stored(driver, f"job {target.id} is being cancelled")


def _hold(driver: LocalDriver, caller: User, request: requests.Hold) -> None:
    """Put jobs on hold or release them. A sweep's own hold covers all of its tasks."""
    journal = driver.journal
    target = _find_changeable(driver, caller, request.job)
    sweep = journal.jobs.get(target.id.partition(".")[0])
    is_part = sweep is not None and sweep.id != target.id
    if is_part and not request.held and sweep and sweep.gate and sweep.gate.held_by:
        raise UserError(f"all of sweep {sweep.id} is on hold. Write: giveway release {sweep.id}")
    batch = make_tasks(journal, target) if request.held and is_part else []
    records = [target.record] if target.is_whole_sweep else []
    if not (target.is_whole_sweep and request.held):
        records += [journal.jobs[job_id] for job_id in target.live_ids()]
    for record in records:
        gate = record.gate or Gate()
        # A job that passes a gate is new to the queue, so one that is not held is left alone.
        if bool(gate.held_by) != request.held:
            gate = replace(gate, held_by=caller.name if request.held else None)
            record.gate = None if record.id in journal.runs and gate == Gate() else gate
            journal.mark_changed(record)
            batch.append(events.GateChanged(record.id, gate))
    driver.loop.step(batch)
    must_be_stored(driver, f"job {target.id} is {'on hold' if request.held else 'released'}")


def _requeue(driver: LocalDriver, caller: User, request: requests.Requeue) -> None:
    target = _find_changeable(driver, caller, request.job)
    if not target.record.spec.comes_back:
        raise UserError(f"job {target.id} has -it or --no-requeue, so it would not run again.")
    jobs = driver.journal.jobs
    running = [job_id for job_id in target.live_ids() if jobs[job_id].state is JobState.RUNNING]
    driver.loop.step([events.StopRequested(job_id, Requeued(caller.name)) for job_id in running])
    must_be_stored(driver, f"job {target.id} is being requeued")


def _snooze(driver: LocalDriver, caller: User, request: requests.Snooze) -> None:
    target = _find_changeable(driver, caller, request.job)
    until = driver.clock.now() + request.seconds
    batch = [] if target.is_whole_sweep else make_tasks(driver.journal, target)
    for job_id in target.live_ids():
        record = driver.journal.jobs[job_id]
        record.launch["snoozed_until"] = until
        driver.journal.mark_changed(record)
        batch.append(events.Snoozed(job_id, until))
    driver.loop.step(batch)
    must_be_stored(driver, f"job {target.id} has the new snooze")


def _update(driver: LocalDriver, caller: User, request: requests.Update) -> None:
    """Change a job's tier or time limit. The tier's own limits then apply to it."""
    journal = driver.journal
    target = _find_changeable(driver, caller, request.job)
    # All are checked first, so that a refusal changes none.
    for record in [target.record, *map(journal.jobs.__getitem__, target.live_ids())]:
        _new_settings(driver, record, request)
    batch = [] if target.is_whole_sweep else make_tasks(journal, target)
    job_ids = [target.id] if target.is_whole_sweep else []
    records = [journal.jobs[job_id] for job_id in job_ids + target.live_ids()]
    for record in records:
        tier, limit = _new_settings(driver, record, request)
        record.spec = replace(record.spec, tier=tier, time_limit=limit)
        record.launch["time_limit"] = request.time_limit or record.launch["time_limit"]
        journal.mark_changed(record)
        batch.append(events.JobUpdated(record.id, tier, limit))
    driver.loop.step(batch)
    for record in records:
        driver.metering.tier_changed(record)
    must_be_stored(driver, f"job {target.id} has the new settings")


def _new_settings(
    driver: LocalDriver, record: JobRecord, request: requests.Update
) -> tuple[str, float | None]:
    tier = tier_for(driver.loop.engine.policy, record.spec.team, request.tier or record.spec.tier)
    limit = time_limit_for(tier, request.time_limit or record.launch["time_limit"])
    run = driver.journal.runs.get(record.id)
    if limit and run and not request.time_limit and run.started_at + limit < driver.clock.now():
        raise UserError(
            f"job {record.id} is past the {show_duration(limit)} that it would get in tier "
            f"'{tier.name}', and would be stopped. To move it anyway, give --time-limit too."
        )
    return tier.name, limit


_CHANGES: dict[type, Callable[[LocalDriver, User, Any], None]] = {
    requests.Cancel: _cancel,
    requests.Hold: _hold,
    requests.Requeue: _requeue,
    requests.Snooze: _snooze,
    requests.Update: _update,
}


def drain(driver: LocalDriver, caller: User, request: requests.Drain) -> None:
    caller.must_manage_gpus(driver.loop.engine.policy, "drain a GPU")
    slots = driver.machine.slots
    for number in request.gpus:
        if not (0 <= number < len(slots) and slots[number].is_served):
            raise UserError(f"there is no GPU {number}. 'giveway status' lists their numbers.")
    driver.set_drained([slots[number].device for number in request.gpus], request.drained)
    must_be_stored(driver, f"the GPUs are {'drained' if request.drained else 'open'}")


def _find_changeable(driver: LocalDriver, caller: User, job_id: str) -> Target:
    target = find(driver.journal, job_id)
    caller.must_manage(driver.loop.engine.policy, target.record, "change it")
    if target.has_ended:
        raise UserError(
            f"job {target.id} has ended ({target.state}). To repeat it: giveway rerun {target.id}"
        )
    return target


def make_tasks(journal: Journal, target: Target) -> list[events.Event]:
    """Make jobs of a target's tasks that are none yet, so that they can differ from their sweep.

    They still wait for their turn. Return the events for the engine.
    """
    tasks = target.tasks
    if tasks is None or not (numbers := target.numbers & tasks.unmade):
        return []
    must_have_room(journal, tasks.record.spec.user, len(numbers))
    records = [tasks.new_task(number) for number in numbers]
    for record in records:
        record.gate = Gate()
        journal.make_live(record)
    sweep_changed = events.SweepChanged(tasks.record.id, tasks.for_engine())
    return [sweep_changed, *map(journal.submitted, records)]


def must_have_room(journal: Journal, user: str, more_jobs: int) -> None:
    if journal.job_count_by_user[user] + more_jobs > _MAX_JOBS_PER_USER:
        raise UserError(
            f"that would make more than {_MAX_JOBS_PER_USER:,} jobs of {user} waiting or running, "
            "which is the limit. Try again when some have ended, or with fewer tasks.",
            TRY_AGAIN,
        )


def must_be_stored(driver: LocalDriver, change: str) -> None:
    """Fail a command whose change is only in memory."""
    if problem := driver.store_problem:
        raise UserError(
            f"{change}, but a restart of the server would undo that, because {problem} "
            f"Make room in {driver.home.path}.",
            os.EX_IOERR,
        )
