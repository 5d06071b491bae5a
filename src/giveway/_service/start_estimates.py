"""This module estimates when jobs will start, without holding up the scheduler."""

import asyncio
from collections.abc import Collection

from giveway._engine import Engine, Forecast, make_forecast
from giveway._model.job import Job
from giveway._protocol.status import StartEstimateStatus
from giveway._service.reports import reason_report


async def estimate_starts(
    engine: Engine, now: float, job_ids: Collection[str], new_job: Job | None = None
) -> Forecast:
    """Run a copy of the engine forward on another thread, as if `new_job` had been submitted."""
    return await asyncio.to_thread(make_forecast, engine.snapshot(now), job_ids, new_job)


def start_estimate_report(forecast: Forecast, job_id: str) -> StartEstimateStatus:
    estimate = forecast.estimates[job_id]
    victims = estimate.victims if estimate.start else {}
    return {
        "place": forecast.places.get(job_id),
        "waiting": len(forecast.places),
        "start_at": estimate.start_at,
        "giving_way": [
            {"id": victim, "reason": reason_report(reason, forecast.at)}
            for victim, reason in victims.items()
        ],
    }
