"""This module runs the loops that write the scheduler's view to the cluster between steps."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.state_saver import StateSaver
from giveway._drivers.kubernetes.status.calendar import (
    CalendarAnnouncer,
    nodes_about_to_be_reserved,
)
from giveway._drivers.kubernetes.status.conditions import ConditionWriter, pending_statuses
from giveway._drivers.kubernetes.status.failed_gpus import FailureAnnouncer
from giveway._drivers.kubernetes.status.node_taints import NodeMarker
from giveway._drivers.kubernetes.status.report import status_of
from giveway._drivers.kubernetes.status.start_estimates import is_too_soon, make_estimates
from giveway._drivers.kubernetes.status.team_queue_writer import TeamQueueWriter
from giveway._kube.client.api import Api
from giveway._kube.client.informer import Lister
from giveway._kube.stored.admission_rules import ADMISSION_RULES, encode_rules
from giveway._kube.stored.state_store import STATUS, StateStore
from giveway._kube.stored.status import (
    CURRENT_CONDITIONS,
    MEANS,
    REPORT,
    START_ESTIMATES,
    StartEstimates,
)
from giveway._kube.translate.shares.means import as_table
from giveway._service.monitoring import Monitoring

_CONDITIONS_EVERY = 0.25
_NODE_MARKS_EVERY = 0.5
_STATUS_EVERY = 1.0
_TEAM_QUEUES_EVERY = 1.0
"""A round has one write for a team at most, so this bounds how often a team is written."""
_CALENDAR_EVERY = 1.0
_ESTIMATES_EVERY = 2.0
_ESTIMATES_STALE_AFTER = 60.0
"""What like jobs tell changes with how long a job has waited, even if nothing else does."""
_STATE_EVERY = 1.0
_PAUSE_PER_SECOND_OF_WORK = 20
_PUT_OFF_FOR = 5.0
"""How long a burst of binds and evictions may hold up what is only there to be read."""


class Publisher:
    """This keeps pods' conditions, nodes' marks, TeamQueues and our ConfigMaps up to date."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        store: StateStore,
        writer: BackgroundWriter,
        saver: StateSaver,
        marker: NodeMarker,
        problems: Callable[[], list[str]],
    ) -> None:
        self._driver = driver
        self._store = store
        self._writer = writer
        self._saver = saver
        self._marker = marker
        self._problems = problems
        self._conditions = ConditionWriter(api, driver, writer)
        self._announcer = CalendarAnnouncer(driver, writer)
        self._failures = FailureAnnouncer(driver, writer)
        self._estimates: StartEstimates | None = None
        self.team_queues = TeamQueueWriter(api, driver)
        self.dashboard_address: str | None = None

    async def run(self, monitoring: Monitoring) -> None:
        while not self._driver.loop.steps:
            await asyncio.sleep(_CONDITIONS_EVERY)
        await asyncio.gather(
            self._writer.run(),
            self._publish_conditions(),
            self._announce_calendar(),
            self._publish_node_marks(),
            self._publish_status(),
            self._publish_admission_rules(),
            self.team_queues.informers.run(),
            self._publish_team_queues(),
            self._save_state(),
            self._publish_start_estimates(monitoring),
        )

    async def _publish_conditions(self) -> None:
        loop = self._driver.loop
        published_step = 0
        while True:
            await self._writer.wait_for_lull(_PUT_OFF_FOR)
            began_at = time.monotonic()
            if published_step != loop.steps or self._conditions.has_backlog:
                published_step = loop.steps
                self._conditions.update(pending_statuses(self._driver))
                self._failures.update()
            await _pause(worked=time.monotonic() - began_at, at_least=_CONDITIONS_EVERY)

    async def _announce_calendar(self) -> None:
        while True:
            began_at = time.monotonic()
            calendar = self._driver.loop.calendar()
            self._announcer.update(calendar)
            self._marker.booked_nodes = nodes_about_to_be_reserved(calendar, time.time())
            # A node that is being cut is empty too, and an autoscaler would remove it.
            self._marker.booked_nodes.update(*(e.nodes for e in self._driver.mig.drains.values()))
            await _pause(worked=time.monotonic() - began_at, at_least=_CALENDAR_EVERY)
            await self._writer.wait_for_lull(_PUT_OFF_FOR)

    async def _publish_node_marks(self) -> None:
        while True:
            await asyncio.sleep(_NODE_MARKS_EVERY)
            if not self._marker.is_contended:
                await self._writer.wait_for_lull(_PUT_OFF_FOR)
            await self._marker.sync()

    async def _save_state(self) -> None:
        while True:
            await self._saver.save()
            await asyncio.sleep(_STATE_EVERY)

    async def _publish_status(self) -> None:
        driver = self._driver
        published: dict[str, str] = {}
        published_inputs: object = None
        means_for_policy = None
        while True:
            await self._writer.wait_for_lull(_PUT_OFF_FOR)
            began_at = time.monotonic()
            problems = self._problems()
            # The status can have changed only if one of these has.
            inputs = (driver.loop.steps, problems, dict(driver.informers.errors))
            data = published if inputs == published_inputs else self._encoded_status(problems)
            worked = time.monotonic() - began_at
            if data[MEANS] != means_for_policy and await self._store.try_write_means(data[MEANS]):
                means_for_policy = data[MEANS]
            if data == published or await self._store.try_write(STATUS, data):
                published = data
                published_inputs = inputs
            await _pause(worked, at_least=_STATUS_EVERY)

    async def _publish_admission_rules(self) -> None:
        published = None
        while True:
            policy = self._driver.engine.policy
            if policy is not published and await self._store.try_write(
                STATUS, {ADMISSION_RULES: encode_rules(policy)}
            ):
                published = policy
            await asyncio.sleep(_STATUS_EVERY)

    def _encoded_status(self, problems: list[str]) -> dict[str, str]:
        pending = pending_statuses(self._driver)
        status = status_of(self._driver, pending, problems)
        listed = {job["id"] for job in status["jobs"]}
        checksums = self._conditions.checksums_of_current(pending, listed)
        status["server"]["dashboard"] = self.dashboard_address
        means = self._driver.claims.means.find(Lister(self._driver.informers))
        return {
            REPORT: msgspec.json.encode(status).decode(),
            CURRENT_CONDITIONS: msgspec.json.encode(sorted(checksums)).decode(),
            MEANS: as_table(means),
        }

    async def _publish_team_queues(self) -> None:
        # A new leader would otherwise wipe the places that the last one wrote, then rewrite them.
        while not (self._estimates or is_too_soon(self._driver)):
            await asyncio.sleep(_CONDITIONS_EVERY)
        while True:
            await self._writer.wait_for_lull(_PUT_OFF_FOR)
            began_at = time.monotonic()
            due = self.team_queues.due(self._estimates or StartEstimates())
            worked = time.monotonic() - began_at
            await self.team_queues.write(due)
            await _pause(worked, at_least=_TEAM_QUEUES_EVERY)

    async def _publish_start_estimates(self, monitoring: Monitoring) -> None:
        published = ""
        published_step = 0
        stale_at = 0.0
        worked = 0.0
        while True:
            await _pause(worked, at_least=_ESTIMATES_EVERY)
            await self._writer.wait_for_lull(_PUT_OFF_FOR)
            worked = 0.0
            step = self._driver.loop.steps
            is_current = step == published_step and time.monotonic() < stale_at
            if is_current or is_too_soon(self._driver):
                continue
            began_at = time.monotonic()
            self._estimates = await make_estimates(self._driver, monitoring)
            text = msgspec.json.encode(self._estimates).decode()
            worked = time.monotonic() - began_at
            if text == published or await self._store.try_write(STATUS, {START_ESTIMATES: text}):
                published = text
                published_step = step
                stale_at = began_at + _ESTIMATES_STALE_AFTER


async def _pause(worked: float, at_least: float) -> None:
    """Sleep in proportion to the work done, so that a long queue takes little from scheduling."""
    await asyncio.sleep(max(at_least, worked * _PAUSE_PER_SECOND_OF_WORK))
