"""This module checks and applies the requests that change a job that has not ended.

Each change has taken effect by the time that its function returns.
"""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from giveway._drivers.local.api import deadlines, requests, updates
from giveway._drivers.local.api.refusals import raise_if_not_stored, raise_if_too_many_jobs
from giveway._drivers.local.api.targets import Target, find
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.state.journal import Journal
from giveway._model import events
from giveway._model.gates import Gate
from giveway._model.reasons import Cancelled, Requeued
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.task_numbers import split_task_id
from giveway._store.records import JobState

log = logging.getLogger(__name__)


def apply(driver: LocalDriver, caller: User, request: requests.JobChange) -> list[str]:
    """Make a change, and return the warnings about it."""
    warnings = _CHANGES[type(request)](driver, caller, request)
    log.info("%s asked for %s", caller.name, one_line(str(msgspec.to_builtins(request))))
    return warnings or []


def _cancel(driver: LocalDriver, caller: User, request: requests.Cancel) -> None:
    target = find(driver.journal, request.job)
    caller.must_manage(driver.loop.engine.policy, target.record, "cancel it")
    live = target.live_ids()
    if not target.has_ended:
        batch: list[events.Event] = [events.CancelRequested(each, caller.name) for each in live]
        if tasks := target.tasks:
            tasks.cancel_early(target.numbers, Cancelled(caller.name), driver.clock.now())
            driver.journal.mark_changed(tasks.record)
            batch.insert(0, events.SweepChanged(tasks.record.id, tasks.for_engine()))
        if target.is_whole_sweep:
            driver.journal.record_reason(
                target.record, "stop", Cancelled(caller.name), driver.clock.now()
            )
        driver.loop.step(batch)
        driver.wake_watchers(target.id)
    if target.record.id in driver.journal.jobs or target.tasks:
        raise_if_not_stored(driver, f"job {target.id} is being cancelled")


def _hold_or_release(driver: LocalDriver, caller: User, request: requests.Hold) -> None:
    journal = driver.journal
    target = _find_changeable(driver, caller, request.job)
    if request.held:
        batch = _hold(journal, target, caller)
    else:
        _check_may_release(driver, caller, target)
        batch = _release(journal, target)
    driver.loop.step(batch)
    raise_if_not_stored(driver, f"job {target.id} is {'on hold' if request.held else 'released'}")


def _hold(journal: Journal, target: Target, caller: User) -> list[events.Event]:
    if target.is_whole_sweep:  # Its own gate covers all of its tasks.
        return _set_holder(journal, [target.id], caller.name)
    batch = _create_tasks(journal, target)
    return batch + _set_holder(journal, target.live_ids(), caller.name)


def _check_may_release(driver: LocalDriver, caller: User, target: Target) -> None:
    """An admin's hold would mean nothing if the job's owner could undo it."""
    if caller.is_admin_of(driver.loop.engine.policy, target.record.spec.team):
        return
    for record in [target.record, *map(driver.journal.jobs.__getitem__, target.live_ids())]:
        if record.gate and record.gate.held_by not in (None, caller.name):
            message = (
                f"{record.gate.held_by} put job {record.id} on hold. Only an admin may release it."
            )
            raise UserError(message, NOT_ALLOWED)


def _release(journal: Journal, target: Target) -> list[events.Event]:
    if target.is_whole_sweep:
        return _set_holder(journal, [target.id, *target.live_ids()], None)
    sweep_id, tasks = split_task_id(target.id)
    gate = journal.jobs[sweep_id].gate
    if tasks and gate and gate.held_by:
        raise UserError(f"all of sweep {sweep_id} is on hold. Write: giveway release {sweep_id}")
    return _set_holder(journal, target.live_ids(), None)


def _set_holder(journal: Journal, job_ids: list[str], user: str | None) -> list[events.Event]:
    batch: list[events.Event] = []
    for record in map(journal.jobs.__getitem__, job_ids):
        gate = record.gate or Gate()
        if bool(gate.held_by) != bool(user):
            gate = replace(gate, held_by=user)
            record.gate = None if record.id in journal.runs and gate == Gate() else gate
            journal.mark_changed(record)
            batch.append(events.GateChanged(record.id, gate))
    return batch


def _requeue(driver: LocalDriver, caller: User, request: requests.Requeue) -> None:
    target = _find_changeable(driver, caller, request.job)
    if not target.record.spec.comes_back:
        raise UserError(f"job {target.id} has -it or --no-requeue, so it would not run again.")
    jobs = driver.journal.jobs
    running = [job_id for job_id in target.live_ids() if jobs[job_id].state is JobState.RUNNING]
    driver.loop.step([events.StopRequested(job_id, Requeued(caller.name)) for job_id in running])
    raise_if_not_stored(driver, f"job {target.id} is being requeued")


def _snooze(driver: LocalDriver, caller: User, request: requests.Snooze) -> None:
    target = _find_changeable(driver, caller, request.job)
    until = driver.clock.now() + request.seconds
    batch = [] if target.is_whole_sweep else _create_tasks(driver.journal, target)
    for job_id in target.live_ids():
        record = driver.journal.jobs[job_id]
        record.launch["snoozed_until"] = until
        driver.journal.mark_changed(record)
        batch.append(events.Snoozed(job_id, until))
    driver.loop.step(batch)
    raise_if_not_stored(driver, f"job {target.id} has the new snooze")


def _update(driver: LocalDriver, caller: User, request: requests.Update) -> list[str]:
    """Change a job's tier, time limit or deadline. The tier's own limits then apply to it."""
    journal = driver.journal
    target = _find_changeable(driver, caller, request.job)
    if isinstance(request.deadline, float):
        deadlines.raise_if_past(request.deadline)
    # All are checked first, so that a refusal changes none.
    warnings: list[str] = []
    for record in [target.record, *map(journal.jobs.__getitem__, target.live_ids())]:
        spec = updates.updated_spec(driver, record, request)
        warnings += updates.check_calendar(driver, caller, record, spec)
    batch = [] if target.is_whole_sweep else _create_tasks(journal, target)
    job_ids = [target.id] if target.is_whole_sweep else []
    records = [journal.jobs[job_id] for job_id in job_ids + target.live_ids()]
    for record in records:
        before = record.spec
        record.spec = spec = updates.updated_spec(driver, record, request)
        record.launch["time_limit"] = request.time_limit or record.launch["time_limit"]
        if request.tier:
            record.launch.pop("promoted_from", None)  # It has that tier by choice now.
        journal.mark_changed(record)
        if request.tier or request.time_limit:
            batch.append(events.JobUpdated(record.id, spec.tier, spec.time_limit))
        if (spec.deadline, spec.escalate_to) != (before.deadline, before.escalate_to):
            batch.append(events.DeadlineChanged(record.id, spec.deadline, spec.escalate_to))
    if records and request.escalate == records[0].spec.tier:
        policy = driver.loop.engine.policy
        warnings.append(deadlines.needless_escalation_warning(policy, records[0].spec))
    driver.loop.step(batch)
    for record in records:
        driver.metering.job_changed(record)
    raise_if_not_stored(driver, f"job {target.id} has the new settings")
    return warnings


_CHANGES: dict[type, Callable[[LocalDriver, User, Any], list[str] | None]] = {
    requests.Cancel: _cancel,
    requests.Hold: _hold_or_release,
    requests.Requeue: _requeue,
    requests.Snooze: _snooze,
    requests.Update: _update,
}


def _find_changeable(driver: LocalDriver, caller: User, job_id: str) -> Target:
    target = find(driver.journal, job_id)
    caller.must_manage(driver.loop.engine.policy, target.record, "change it")
    if target.has_ended:
        raise UserError(
            f"job {target.id} has ended ({target.state}). To repeat it: giveway rerun {target.id}"
        )
    return target


def _create_tasks(journal: Journal, target: Target) -> list[events.Event]:
    """Create a target's uncreated tasks, so that they can differ from their sweep.

    They still wait for their turn. Return the events for the engine.
    """
    tasks = target.tasks
    if tasks is None or not (numbers := target.numbers & tasks.uncreated):
        return []
    raise_if_too_many_jobs(journal, tasks.record.spec.user, len(numbers))
    records = [tasks.new_record(number) for number in numbers]
    for record in records:
        record.gate = Gate()
        journal.make_live(record)
    sweep_changed = events.SweepChanged(tasks.record.id, tasks.for_engine())
    return [sweep_changed, *map(journal.submitted, records)]
