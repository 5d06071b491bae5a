"""This module checks a submission, and makes it a job or a sweep."""

import math

from msgspec.structs import replace

from giveway._drivers.local.api import deadlines, requests
from giveway._drivers.local.api.refusals import raise_if_too_many_jobs
from giveway._drivers.local.api.resource_request import (
    build_request,
    explain_refusal,
    max_devices_of,
    sharing_warning,
    visibility_warnings,
    without_sharing,
)
from giveway._drivers.local.api.targets import Target, find, target_of
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.host.visibility import Visibility
from giveway._drivers.local.runs.launchers import check_command
from giveway._model.gates import Gate
from giveway._model.job import Checkpointing, Job
from giveway._model.progress import JobProgress
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.errors import UserError
from giveway._protocol.task_numbers import MOST_TASKS, TaskNumbers, task_id
from giveway._protocol.units import show_duration
from giveway._store.job_store import StoreError
from giveway._store.records import JobRecord, SweepRecord
from giveway._supervisor.surroundings import Surroundings

_AT_ONCE_WITHOUT_RESOURCES = 64
"""Nothing else bounds tasks that ask for no GPU and no CPU, which would swamp the machine."""
_LATE_BY = 60.0
_OPTIONS_FOR_LAUNCH = (
    "checkpoint_dir",
    "output",
    "error_output",
    "on_exit",
    "hook",
    "variables",
    "scripts",
)


def submit(
    driver: LocalDriver, caller: User, request: requests.Submit, surroundings: Surroundings
) -> tuple[Target, list[str]]:
    """Queue a job, and return it with warnings. A repeated request returns the same job."""
    journal = driver.journal
    if existing := journal.store.job_with_token(_token(caller, request)):
        return find(journal, existing.id), []
    raise_if_too_many_jobs(journal, caller.name, 1)
    record, warnings = build_record(driver, caller, request)
    record.launch["surroundings"] = surroundings
    try:
        journal.add_job(record)
    except StoreError as error:
        raise UserError(
            f"the job was not accepted, because {driver.home.database} cannot be "
            f"written ({error}). Free some space there, and submit it again."
        ) from None
    driver.loop.step([journal.submitted(record), *journal.ended_dependencies([record])])
    return target_of(journal, record), warnings


def build_record(
    driver: LocalDriver, caller: User, request: requests.Submit
) -> tuple[JobRecord, list[str]]:
    """Return the job that a request describes, with warnings. Refuse one that can never run."""
    job, warnings = _build_job(driver, caller, request)
    _refuse_clashes(request, job)
    if job.deadline is not None:
        deadlines.raise_if_past(job.deadline)
    deadlines.check_time_limit(job)
    policy = driver.loop.engine.policy
    deadlines.check_escalation(policy, job)
    if job.escalate_to == job.tier:
        warnings.append(deadlines.needless_escalation_warning(policy, job))
        job = replace(job, escalate_to=None)
    warnings += deadlines.nearness_warnings(job)
    gate = _gate(driver, request)
    if gate.not_before is not None and gate.not_before < job.submitted_at - _LATE_BY:
        ago = show_duration(job.submitted_at - gate.not_before)
        warnings.append(f"the time of --begin was {ago} ago, so the job does not wait for it.")
    options = {name: getattr(request, name) for name in _OPTIONS_FOR_LAUNCH}
    options |= {"after": gate.after, "after_any": gate.after_any, "begin": gate.not_before}
    record = JobRecord(
        id=job.id,
        serial=int(job.id),
        token=_token(caller, request),
        name=request.name,
        uid=caller.uid,
        spec=job,
        sweep=_sweep(request, job),
        gate=None if gate == Gate() else gate,
        launch={
            "gid": caller.gid,
            "command": request.command,
            "folder": request.folder,
            "umask": request.umask,
            "signal": request.signal,
            "time_limit": request.time_limit,
            **{name: value for name, value in options.items() if value},
        },
        environment=request.environment,
        progress=JobProgress(waiting_since=job.submitted_at),
    )
    return record, warnings


def _token(caller: User, request: requests.Submit) -> str:
    return f"{caller.uid}:{request.token}"


def _build_job(
    driver: LocalDriver, caller: User, request: requests.Submit
) -> tuple[Job, list[str]]:
    policy = driver.loop.engine.policy
    team, warnings = caller.choose_team(policy, request.team)
    tier = tier_for(policy, team, request.tier)
    try:
        checkpointing = Checkpointing.parse(request.checkpoint)
    except ValueError as error:
        raise UserError(f"--checkpoint: {error}") from None
    machine = driver.machine
    resources = build_request(request, tier)
    if warning := sharing_warning(resources, machine, request.environment):
        resources = without_sharing(resources)
        warnings.append(warning)
    if resources.gpus:
        own = Visibility.of(request.environment, driver.home)
        warnings += visibility_warnings(own, machine)
    job = Job(
        id=str(driver.journal.last_serial + 1),
        team=team,
        user=caller.name,
        tier=tier.name,
        request=resources,
        max_devices=max_devices_of(request, checkpointing),
        submitted_at=driver.clock.now(),
        checkpointing=checkpointing,
        grace=request.grace,
        time_limit=time_limit_for(tier, request.time_limit),
        deadline=request.deadline,
        escalate_to=request.escalate,
        interactive=request.interactive,
        requeue=request.requeue,
        serving=request.serving,
        retries=request.retries,
        requeue_at_limit=request.requeue_at_limit,
    )
    if reason := driver.loop.engine.why_never(job):
        raise UserError(explain_refusal(reason, job.request, machine))
    check_command(request.command, job.request.tasks[0].devices)
    max_grace = max(map(policy.grace_cap, policy.tiers))
    if (job.grace or 0) > max_grace:
        warnings.append(f"the policy allows a grace of {show_duration(max_grace)} at most.")
    return job, warnings


def _refuse_clashes(request: requests.Submit, job: Job) -> None:
    is_sweep = bool(request.array or request.each)
    if request.interactive and (is_sweep or request.retries or request.requeue_at_limit):
        raise UserError("a job with -it runs once, so it cannot be a sweep, or be queued again.")
    if request.array and request.each:
        raise UserError("--array and --each cannot go together. For seeds: --each seed=1,2,3")
    if request.at_once and not is_sweep:
        raise UserError("--at-once is for a sweep. Add --array or --each.")
    if request.requeue_at_limit and not request.requeue:
        raise UserError("--requeue-at-limit and --no-requeue cannot go together. Drop one.")
    if request.requeue_at_limit and job.time_limit is None:
        raise UserError("--requeue-at-limit is for a job with a time limit. Add --time-limit.")


def _sweep(request: requests.Submit, job: Job) -> SweepRecord | None:
    if request.array:
        try:
            size = len(TaskNumbers.parse(request.array))
        except ValueError as error:
            raise UserError(f"--array: {error}.") from None
    elif request.each:
        size = math.prod(len(values) for _, values in request.each)
    else:
        return None
    if size > MOST_TASKS:
        count = f"{size:,}" if size < 10**18 else "far more"
        raise UserError(f"a sweep has at most {MOST_TASKS:,} tasks, and this one has {count}.")
    task = job.request.tasks[0]
    default_cap = None if task.devices or task.cpu else _AT_ONCE_WITHOUT_RESOURCES
    numbers = request.array or f"1-{size}"
    return SweepRecord(numbers=numbers, each=request.each, at_once=request.at_once or default_cap)


def _gate(driver: LocalDriver, request: requests.Submit) -> Gate:
    after = _awaited(driver, request.after)
    after_any = tuple(each for each in _awaited(driver, request.after_any) if each not in after)
    gate = Gate(after=after, after_any=after_any)
    if request.begin is None:
        return gate
    return replace(gate, not_before=driver.clock.from_wall(request.begin))


def _awaited(driver: LocalDriver, job_ids: list[str]) -> tuple[str, ...]:
    """Return these ids, with each range replaced by its tasks."""
    found: dict[str, None] = {}
    for target in (find(driver.journal, job_id) for job_id in job_ids):
        if target.is_whole_sweep or not target.group:
            found[target.id] = None
        elif len(found) + len(target.numbers) > requests.MOST_IDS:
            raise UserError(
                f"a job can wait for {requests.MOST_IDS:,} tasks at most, or for their whole sweep."
            )
        else:
            found |= {task_id(target.record.id, number): None for number in target.numbers}
    return tuple(found)
