"""This module reports when a job is likely to start, for `giveway why` and for a dry run."""

from collections.abc import Sequence

from giveway._drivers.local.api.outside_use import current_reason
from giveway._drivers.local.api.targets import Target
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.machine import Machine
from giveway._model.events import Event, Submitted
from giveway._model.resources import WHOLE, Binding
from giveway._protocol.status import DryRunStatus, StartEstimateStatus
from giveway._protocol.task_numbers import TaskNumbers, split_task_id
from giveway._protocol.units import show_memory
from giveway._service.reports import deadline_report, in_gpus, reason_report
from giveway._service.start_estimates import StartEstimates, estimate_starts, start_estimate_report
from giveway._service.start_estimates.deadlines import ONLY_THE_FIRST_TASK
from giveway._store.records import JobRecord, JobState


async def estimate(driver: LocalDriver, target: Target) -> StartEstimateStatus | None:
    """Return a job's place in the queue and its likely start, or None if it is not waiting."""
    # A sweep starts when its first task does.
    job_id = next(iter(target.live_ids()), target.id)
    if target.state is not JobState.WAITING or driver.loop.engine.job(job_id) is None:
        return None
    async with driver.estimating:
        forecast = await _estimate(driver, job_id)
    return start_estimate_report(forecast, job_id)


async def dry_run(driver: LocalDriver, record: JobRecord) -> DryRunStatus:
    """Return what would happen to a job, or a sweep's first task, if it were submitted now."""
    job = record.spec
    live_jobs = dict(driver.journal.jobs)  # Some may end while the forecast is being made.
    news: list[Event] = [Submitted(job, gate=record.gate)]
    news += driver.journal.ended_dependencies([record])
    forecast = await _estimate(driver, job.id, news)
    outlook = start_estimate_report(forecast, job.id)
    for victim in outlook["giving_way"]:
        # A task may be created, and give way, in the forecast.
        other = live_jobs.get(victim["id"]) or live_jobs[split_task_id(victim["id"])[0]]
        victim["name"] = other.name
        victim["user"] = other.spec.user
        victim["tier"] = other.spec.tier
    if record.sweep and "deadline" in outlook and outlook["deadline"]["verdict"] == "safe":
        outlook["deadline"] = ONLY_THE_FIRST_TASK
    expected = forecast.estimate_of(job.id)
    start = expected.start
    prospect = forecast.prospects.get(job.id)
    view = prospect.view if prospect else None
    deadline = deadline_report(view, driver.loop.date_ahead)
    if view and deadline and view.tier != job.tier:  # The forecast has promoted it at once.
        deadline["escalate_to"] = view.tier
        deadline["promote_at"] = forecast.at + driver.loop.date_ahead
    return {
        "now": forecast.at,
        "tasks": len(TaskNumbers.parse(record.sweep.numbers)) if record.sweep else None,
        "team": job.team,
        "tier": job.tier,
        "virtual": driver.machine.virtual,
        "reason": current_reason(driver, expected.reason, forecast.at, job.request),
        "standing": reason_report(start.reason, forecast.at) if start else None,
        "cards": list(start.placement[0].devices) if start else None,
        "portion": _describe_portion(driver.machine, start.placement[0]) if start else None,
        "outlook": outlook,
        "deadline": deadline,
    }


async def _estimate(driver: LocalDriver, job_id: str, news: Sequence[Event] = ()) -> StartEstimates:
    past_waits = driver.monitoring.ledger_writer.recent_waits
    return await estimate_starts(driver.loop.engine, driver.clock.now(), [job_id], news, past_waits)


def _describe_portion(machine: Machine, binding: Binding) -> str | None:
    """Describe the share or slice that a job would get. Return None for whole GPUs."""
    task = binding.task
    if not binding.devices or task.share == WHOLE:
        return None
    portion = str(task.slice) or f"a share of {in_gpus(task.share)}"
    memory = show_memory(machine.memory_allowance(binding.devices[0], task.share))
    return f"{portion}, {memory}"
