"""This module says quickly whether the deadlines of a live server's jobs look safe."""

import asyncio
import contextlib
from collections.abc import Iterable

from giveway._engine import Phase
from giveway._protocol.status import DeadlineVerdict
from giveway._service.monitoring import Monitoring
from giveway._service.start_estimates.deadlines import (
    NOT_WORKED_OUT,
    plain_verdict,
    verdict_if_undisturbed,
)
from giveway._service.start_estimates.estimator import estimate_starts

ANSWER_WITHIN = 1.5


async def deadline_verdicts(
    monitoring: Monitoring, job_ids: Iterable[str], within: float | None = None
) -> dict[str, DeadlineVerdict]:
    """Return a verdict for each of these jobs or sweeps that has a deadline, and has not ended."""
    engine = monitoring.engine
    views = [view for view in map(engine.job, job_ids) if view and view.deadline]
    has_calendar = bool(views and engine.bookings())
    verdicts = {}
    open_ids = []
    for view in views:
        verdict = plain_verdict(view)
        if verdict is None and view.phase is Phase.RUNNING and not has_calendar:
            verdict = verdict_if_undisturbed(view)
        if verdict is None:
            open_ids.append(view.job.id)
        verdicts[view.job.id] = verdict or NOT_WORKED_OUT
    if open_ids:
        past_waits = monitoring.ledger_writer.recent_waits
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within or ANSWER_WITHIN):
                now = monitoring.clock.now()
                made = await estimate_starts(engine, now, open_ids, past_waits=past_waits)
            verdicts |= {each: found for each in open_ids if (found := made.verdict_on(each))}
    return verdicts
