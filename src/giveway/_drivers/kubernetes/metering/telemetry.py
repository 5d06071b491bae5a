"""Following how busy each job is, from Prometheus."""

import asyncio
import logging
import math

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.translate.devices import as_bound
from giveway._model.events import Event, Measured
from giveway._protocol.errors import UserError
from giveway._service.monitoring import Monitoring
from giveway._sources.telemetry.attribution import (
    Attribution,
    SpanUsage,
    devices_of_pod,
    gang_usage,
)
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess, QueryRange
from giveway._sources.telemetry.series import Span, Telemetry

log = logging.getLogger(__name__)

_LOOKS_IN_AN_IDLE_SPAN = 20
_SLOWEST_LOOK = 60
_SCRAPES_ARRIVE_WITHIN = 10
_LOOKS_BACK = 1.05
_MOST_SPANS = 30
_LONGEST_SPAN = 240
_GROUPS_BETWEEN_BREATHS = 200
_SILENT = "Prometheus has no recent series of dcgm-exporter, so no job's use is known."


class Measuring:
    def __init__(
        self, access: PrometheusAccess, driver: Driver, overseer: Monitoring | None
    ) -> None:
        self._access, self._driver, self._overseer = access, driver, overseer
        self._problem: str | None = None

    async def run(self) -> None:
        """It first looks back over a whole idle span, so a new leader knows what the last did."""
        read_until = 0
        async with Prometheus(self._access) as prometheus:
            while True:
                after = self._driver.engine.policy.idle.after
                pace = int(min(max(after / _LOOKS_IN_AN_IDLE_SPAN, 1), _SLOWEST_LOOK))
                until = int(self._driver.clock.now()) - min(pace, _SCRAPES_ARRIVE_WITHIN)
                since = max(read_until, until - math.ceil(after * _LOOKS_BACK) - pace)
                length = min(max(pace, (until - since) // _MOST_SPANS), _LONGEST_SPAN)
                steps = QueryRange(since, length, min((until - since) // length, _MOST_SPANS))
                try:
                    if (
                        steps.spans > 0
                        and self._driver.loop.steps
                        and self._driver.mirror.has_synced
                    ):
                        await self._take(await prometheus.read(steps))
                        read_until = steps.until
                        if until - read_until >= pace:
                            continue
                except UserError as error:
                    self._driver.loop.post([])  # So that what was measured grows stale.
                    self._note(f"{error} Meanwhile nothing is reclaimed.")
                await asyncio.sleep(pace)

    def _note(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
        if self._overseer:
            self._overseer.telemetry_problem = problem

    async def _take(self, telemetry: Telemetry) -> None:
        driver, nodes = self._driver, self._driver.fleet.nodes
        bound = [m for m in driver.roster.members.values() if m.pod.spec.node_name in nodes]
        places = {member.pod.id: member.pod.spec.node_name for member in bound}
        attribution = Attribution(telemetry, nodes, places)
        groups: dict[object, list[PodInfo]] = {}
        for member in bound:
            if member.part.devices and not member.pod.has_ended:
                # Another scheduler's gang is not known as one, and is never stopped.
                groups.setdefault(member.group, []).append(member)
        events: list[Event] = []
        uses: dict[str, float] = {}
        for number, members in enumerate(groups.values(), 1):
            each = [self._steps_of(member, attribution) for member in members]
            whole = [gang_usage(steps) for steps in zip(*each, strict=True)]
            for job_id in filter(None, dict.fromkeys(member.job_id for member in members)):
                events += self._events(job_id, telemetry.spans, whole)
                if (last := whole[-1]) and last.mean is not None and last.is_exclusive:
                    uses[job_id] = last.mean
            if number % _GROUPS_BETWEEN_BREATHS == 0:
                await asyncio.sleep(0)
        driver.loop.post(events)
        if self._overseer:
            self._overseer.set_utilisation(uses)
        silent = groups and not telemetry.all_series()
        self._note(
            " ".join(telemetry.all_warnings() + attribution.warnings())
            or (_SILENT if silent else None)
        )

    def _steps_of(self, member: PodInfo, attribution: Attribution) -> list[SpanUsage | None]:
        pod, node = member.pod, self._driver.fleet.nodes.get(member.pod.spec.node_name)
        if node is None:
            return [None] * len(attribution.spans)
        holding = devices_of_pod(pod.id, node, as_bound(member.part, node))
        steps = attribution.usage_of_pod(holding, member.record.started_at if member.record else 0)
        for (since, until), step in zip(attribution.spans, steps, strict=True):
            if (
                self._overseer
                and step
                and step.mean is not None
                and (step.is_exclusive or holding.shared)
            ):
                self._overseer.ledger_writer.meter.measured(
                    pod.metadata.uid, since, until, step.mean
                )
        return steps

    def _events(
        self, job_id: str, spans: list[Span], steps: list[SpanUsage | None]
    ) -> list[Measured]:
        below = self._driver.engine.policy.idle.below
        return [
            Measured(job_id, since, until, step.peak)
            for (since, until), step in zip(spans, steps, strict=True)
            if step and (step.is_complete or step.peak >= below)
        ]
