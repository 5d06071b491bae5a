"""This module works out what `giveway update` makes of one job, and refuses what may not be."""

from msgspec import UNSET
from msgspec.structs import replace

from giveway._drivers.local.api import deadlines, requests
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._model.job import Job
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.dates import show_moment
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.units import show_duration
from giveway._store.records import JobRecord


def updated_spec(driver: LocalDriver, record: JobRecord, request: requests.Update) -> Job:
    policy = driver.loop.engine.policy
    job = record.spec
    if request.tier or request.time_limit:
        job = _with_tier_and_limit(driver, record, request)
    if request.deadline is not UNSET:
        job = replace(job, deadline=request.deadline)
    deadlines.check_time_limit(job)

    if request.escalate is not UNSET:
        job = replace(job, escalate_to=request.escalate)
        deadlines.check_escalation(policy, job)
    elif request.time_limit and job.deadline and _can_rise(driver, job):
        deadlines.check_escalation(policy, job)
    return job if job.deadline and _can_rise(driver, job) else replace(job, escalate_to=None)


def _can_rise(driver: LocalDriver, job: Job) -> bool:
    return deadlines.is_above(driver.loop.engine.policy, job.escalate_to or "", job.tier)


def _with_tier_and_limit(driver: LocalDriver, record: JobRecord, request: requests.Update) -> Job:
    tier = tier_for(driver.loop.engine.policy, record.spec.team, request.tier or record.spec.tier)
    limit = time_limit_for(tier, request.time_limit or record.launch["time_limit"])
    run = driver.journal.runs.get(record.id)
    if limit and run and not request.time_limit and run.started_at + limit < driver.clock.now():
        raise UserError(
            f"job {record.id} is past the {show_duration(limit)} that it would get in tier "
            f"'{tier.name}', and would be stopped. To move it anyway, give --time-limit too."
        )
    return replace(record.spec, tier=tier.name, time_limit=limit)


def check_calendar(driver: LocalDriver, caller: User, record: JobRecord, job: Job) -> list[str]:
    """Return warnings if a running job's new time limit puts it in the way of the calendar."""
    loop = driver.loop
    warnings = []
    for period, would_stay in loop.engine.periods_outlasted(record.id, job.time_limit):
        what = f"{'reservation' if period.team else 'maintenance'} '{period.name}'"
        start = show_moment(round(period.starts_at + loop.date_ahead, 3))
        problem = f"that time limit puts job {record.id} in the way of {what}, from {start}."
        if not would_stay:
            warnings.append(f"{problem} It will be stopped for that, if it still runs.")
        elif caller.manages_gpus(loop.engine.policy):
            warnings.append(f"{problem} It will not be stopped, and so may keep those GPUs.")
        else:
            message = f"{problem} It would not be stopped for that, so only an admin may do this."
            raise UserError(message, NOT_ALLOWED)
    return warnings
