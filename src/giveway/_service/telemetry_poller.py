"""This module follows Prometheus for a cluster's server, which says whose use each series is."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from giveway._model.events import Event, Measured
from giveway._protocol.errors import UserError
from giveway._service.loop import LiveLoop
from giveway._service.monitoring import Monitoring
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess, QueryRange
from giveway._sources.telemetry.series import Span, Telemetry

log = logging.getLogger(__name__)

_POLLS_PER_IDLE_PERIOD = 20
_LONGEST_POLL_INTERVAL = 60
_SCRAPES_ARRIVE_WITHIN = 10
_IDLE_PERIODS_TO_LOOK_BACK = 1.05
_MAX_SPANS_PER_QUERY = 30
_LONGEST_SPAN = 240
_NO_SERIES = "Prometheus has no recent series from dcgm-exporter, so no job's GPU use is known."


class TelemetryPoller(ABC):
    """This polls Prometheus, and passes each job's GPU use to the engine and the ledger.

    It begins by reading a whole idle period of the past, so a new server knows what the last did.
    """

    def __init__(self, access: PrometheusAccess, loop: LiveLoop, monitoring: Monitoring) -> None:
        self._access = access
        self._loop = loop
        self._monitoring = monitoring
        self._read_until = 0
        """The end of the last span that has been read."""
        self._problem: str | None = None

    @abstractmethod
    def _knows_the_jobs(self) -> bool:
        """Say whether the driver's view is current. Nothing is read unless it is."""

    @abstractmethod
    async def _apply(self, telemetry: Telemetry) -> None:
        """Work out each job's use, and pass it to `_report`."""

    async def run(self, wait_for_lull: Callable[[float], Awaitable[None]] | None = None) -> None:
        """Poll until cancelled. `wait_for_lull` may put a poll off by up to so many seconds."""
        async with Prometheus(self._access) as prometheus:
            while True:
                idle_period = self._loop.engine.policy.idle.after
                interval = max(idle_period / _POLLS_PER_IDLE_PERIOD, 1)
                interval = int(min(interval, _LONGEST_POLL_INTERVAL))
                if wait_for_lull:
                    await wait_for_lull(interval)
                is_behind = await self._poll(prometheus, idle_period, interval)
                if not is_behind:
                    await asyncio.sleep(interval)

    async def _poll(self, prometheus: Prometheus, idle_period: float, interval: int) -> bool:
        """Read the next spans, and say whether there are more to read at once."""
        until = int(self._loop.clock.now()) - min(interval, _SCRAPES_ARRIVE_WITHIN)
        look_back = math.ceil(idle_period * _IDLE_PERIODS_TO_LOOK_BACK) + interval
        since = max(self._read_until, until - look_back)
        span_length = min(max(interval, (until - since) // _MAX_SPANS_PER_QUERY), _LONGEST_SPAN)
        spans = min((until - since) // span_length, _MAX_SPANS_PER_QUERY)
        if spans <= 0 or not self._loop.steps or not self._knows_the_jobs():
            return False
        query = QueryRange(since, span_length, spans)
        try:
            await self._apply(await prometheus.read(query))
        except UserError as error:
            self._loop.post([])  # A step lets the engine see that its measurements are stale.
            self._set_problem(f"{error} Meanwhile nothing is reclaimed.")
            return False
        self._read_until = query.until
        return until - self._read_until >= interval

    def _events_for(
        self, job_id: str, spans: list[Span], usage: list[SpanUsage | None]
    ) -> list[Measured]:
        """Return an event for each span. One with gaps can show work, but never idleness."""
        idle_below = self._loop.engine.policy.idle.below
        return [
            Measured(job_id, since, until, used.peak)
            for (since, until), used in zip(spans, usage, strict=True)
            if used and (used.is_complete or used.peak >= idle_below)
        ]

    def _report(
        self,
        telemetry: Telemetry,
        events: list[Event],
        utilisation: dict[str, float],
        warnings: list[str],
        has_jobs: bool,
    ) -> None:
        self._loop.post(events)
        self._monitoring.set_utilisation(utilisation)
        problem = " ".join(telemetry.all_warnings() + warnings)
        if not problem and has_jobs and not telemetry.all_series():
            problem = _NO_SERIES
        self._set_problem(problem or None)

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
        self._monitoring.telemetry_problem = problem
