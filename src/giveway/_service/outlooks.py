"""Forecasts, made without holding up the scheduler."""

import asyncio
from collections.abc import Collection

from giveway._engine.engine import Engine
from giveway._engine.forecast import Forecast, forecast, snapshot
from giveway._model.job import Job
from giveway._service.reports import Report, reason_report


async def look_ahead(
    engine: Engine, now: float, job_ids: Collection[str], newcomer: Job | None = None
) -> Forecast:
    return await asyncio.to_thread(forecast, snapshot(engine, now), job_ids, newcomer)


def outlook_report(made: Forecast, job_id: str) -> Report:
    outlook = made.outlooks[job_id]
    return {
        "place": made.places.get(job_id),
        "waiting": len(made.places),
        "start_at": outlook.start_at,
        "giving_way": [
            {"id": victim, "reason": reason_report(reason, made.at)}
            for victim, reason in outlook.giving_way.items()
        ]
        if outlook.start
        else [],
    }
