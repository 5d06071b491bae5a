"""This module tells the engine which deadlines the forecast puts in danger.

The engine then reports and flags them as it does any other, so that commands, pages, hooks and the
webhook all say the same.
"""

import asyncio
import heapq
import time
from collections.abc import Iterable, Mapping

from giveway._model.calendar import DeadlineState
from giveway._model.events import DeadlineForecast, Event
from giveway._model.job import Job
from giveway._protocol.status import DeadlineVerdict
from giveway._service.monitoring import Monitoring
from giveway._service.start_estimates.deadlines import NOT_WORKED_OUT, danger_in
from giveway._service.start_estimates.verdicts import deadline_verdicts

MOST_DEADLINES = 500
"""Only so many of the earliest deadlines are judged."""
_LOOK_EVERY = 1.0
_JUDGE_AGAIN_AFTER = 30.0
_GIVE_UP_AFTER = 30.0
_PAUSE_PER_SECOND_OF_WORK = 20


async def watch_deadlines(monitoring: Monitoring) -> None:
    watch = DeadlineWatch(monitoring)
    pause = _LOOK_EVERY
    while True:
        await asyncio.sleep(pause)
        began = time.monotonic()
        await watch.look()
        pause = max(_LOOK_EVERY, (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK)


class DeadlineWatch:
    """This judges deadlines when their jobs or the calendar change, and from time to time."""

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring
        self._seen: object = None
        self._judged_at = 0.0

    async def look(self) -> None:
        monitoring = self._monitoring
        ahead = monitoring.engine.deadlines_ahead()
        earliest = heapq.nsmallest(MOST_DEADLINES, ahead, key=lambda each: each[0].deadline or 0)
        seen = earliest, [booking.period for booking in monitoring.bookings]
        now = monitoring.clock.now()
        if not earliest or (seen == self._seen and now < self._judged_at + _JUDGE_AGAIN_AFTER):
            return
        self._seen, self._judged_at = seen, now
        jobs = [job for job, _ in earliest]
        verdicts = await deadline_verdicts(monitoring, [job.id for job in jobs], _GIVE_UP_AFTER)
        tell_engine(monitoring, jobs, verdicts)


def tell_engine(
    monitoring: Monitoring, jobs: Iterable[Job], verdicts: Mapping[str, DeadlineVerdict]
) -> None:
    """Pass on the verdicts that are news. `jobs` are as they were when they were judged."""
    news: list[Event] = []
    for job in jobs:
        view = monitoring.engine.job(job.id)
        verdict = verdicts.get(job.id, NOT_WORKED_OUT)
        if verdict is NOT_WORKED_OUT or not (view and view.deadline and view.job == job):
            continue
        danger = danger_in(verdict)
        deadline = view.deadline
        is_engines_own = (
            deadline.state is not DeadlineState.ON_TRACK and not deadline.is_only_forecast
        )
        if job.deadline and not is_engines_own and (danger or "") != deadline.danger:
            news.append(DeadlineForecast(job.id, job.deadline, danger))
    if news:
        monitoring.send_events(news)
