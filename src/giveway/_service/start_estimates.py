"""Forecasts, made without holding up the scheduler."""

import asyncio
from collections.abc import Collection

from giveway._engine import Engine, Forecast, make_forecast, take_snapshot
from giveway._model.job import Job
from giveway._service.reports import Report, reason_report


async def look_ahead(
    engine: Engine, now: float, job_ids: Collection[str], newcomer: Job | None = None
) -> Forecast:
    return await asyncio.to_thread(make_forecast, take_snapshot(engine, now), job_ids, newcomer)


def start_estimate_report(made: Forecast, job_id: str) -> Report:
    outlook = made.estimates[job_id]
    return {
        "place": made.places.get(job_id),
        "waiting": len(made.places),
        "start_at": outlook.start_at,
        "giving_way": [
            {"id": victim, "reason": reason_report(reason, made.at)}
            for victim, reason in outlook.victims.items()
        ]
        if outlook.start
        else [],
    }
