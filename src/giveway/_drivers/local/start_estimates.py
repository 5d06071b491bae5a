"""What is likely to become of a job that waits, or that has not been submitted."""

from giveway._drivers.local.driver import Driver
from giveway._engine import ALLOCATED
from giveway._model.job import Job
from giveway._model.resources import WHOLE, Binding
from giveway._protocol.units import show_memory
from giveway._service.reports import Report, in_gpus, reason_report
from giveway._service.start_estimates import estimate_starts, start_estimate_report


async def of_waiting(driver: Driver, job_id: str) -> Report | None:
    view = driver.loop.engine.job(job_id)
    if view is None or view.phase in ALLOCATED:
        return None
    made = await estimate_starts(driver.loop.engine, driver.clock.now(), [job_id])
    return start_estimate_report(made, job_id)


async def of_newcomer(driver: Driver, job: Job) -> Report:
    others = dict(driver.journal.jobs)
    made = await estimate_starts(driver.loop.engine, driver.clock.now(), [job.id], job)
    outlook, report = made.estimates[job.id], start_estimate_report(made, job.id)
    for each in report["giving_way"]:
        record = others[each["id"]]
        each |= {"name": record.name, "user": record.spec.user, "tier": record.spec.tier}
    start = outlook.start
    return {
        "now": made.at,
        "team": job.team,
        "tier": job.tier,
        "virtual": driver.machine.virtual,
        "reason": reason_report(outlook.reason, made.at),
        "standing": start and reason_report(start.reason, made.at),
        "cards": start and start.placement[0].devices,
        "portion": start and _portion(driver, start.placement[0]),
        "outlook": report,
    }


def _portion(driver: Driver, spot: Binding) -> str | None:
    """For a job that would have less than whole cards."""
    part = spot.task
    if not spot.devices or part.share == WHOLE:
        return None
    memory = show_memory(driver.machine.allowance(spot.devices[0], part.share))
    return f"{str(part.slice) or f'a share of {in_gpus(part.share)}'}, {memory}"
