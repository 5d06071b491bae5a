"""Keeping the cluster told: conditions, node marks, the status, and state for the next leader."""

import asyncio
import logging
import time

import msgspec

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.execute.writer import Writer
from giveway._drivers.kubernetes.status.conditions import Conditions, verdicts
from giveway._drivers.kubernetes.status.node_taints import NodeMarks
from giveway._drivers.kubernetes.status.report import problems_of, status_of
from giveway._drivers.kubernetes.status.start_estimates import is_too_soon, outlooks_of
from giveway._kube.client.api import Api, ApiError
from giveway._kube.stored.state_store import STATE, STATUS, StateStore
from giveway._kube.stored.status import REPORT, START_ESTIMATES
from giveway._service.monitoring import Monitoring

log = logging.getLogger(__name__)

HISTORIES, MEMORY, POLICY = "histories.json", "memory.json", "policy.yaml"

_SHOW_EVERY, _MARK_EVERY, _PUBLISH_EVERY = 0.25, 0.5, 1.0
_LOOK_AHEAD_EVERY = 2.0
_REST_FOR_EACH_SECOND_OF_WORK = 20
_LARGEST_ITEM = 100_000


class Publisher:
    def __init__(
        self,
        api: Api,
        driver: Driver,
        shelf: StateStore,
        stored: dict[str, str],
    ) -> None:
        self._driver, self._shelf, self._stored = driver, shelf, stored
        self.writer, self.marks = Writer(api), NodeMarks(api, driver)
        self.conditions = Conditions(api, driver, self.writer)
        self._shelf_problem: str | None = None
        self._histories_stored = driver.histories.version
        self._lock = asyncio.Lock()
        self.overseer: Monitoring | None = None
        self.dashboard: str | None = None

    def _own_problems(self) -> list[str]:
        found = filter(
            None, (self._driver.loop.policy_file.problem, self._shelf_problem, self.marks.problem)
        )
        return [*found, *(self.overseer.problems() if self.overseer else ())]

    def all_problems(self) -> list[str]:
        return problems_of(self._driver, self._own_problems())

    async def run(self) -> None:
        while not self._driver.loop.steps:
            await asyncio.sleep(_SHOW_EVERY)
        await asyncio.gather(
            self.writer.run(), self._show(), self._mark(), self._publish(), self._look_ahead()
        )

    async def before_eviction(self) -> None:
        if self._histories_stored != self._driver.histories.version:
            await self.store()
        await self.marks.fence()

    async def store(self) -> None:
        """A failure costs victims their age at a change of leader, and must stop nothing."""
        async with self._lock:
            driver, version = self._driver, self._driver.histories.version
            state = {POLICY: text if len(text := driver.policy_text) <= _LARGEST_ITEM else ""}
            if version != self._histories_stored:
                state[HISTORIES] = driver.histories.encode(driver.clock.now())
            if driver.engine_state:
                memory = msgspec.json.encode(driver.engine_state).decode()
                state[MEMORY] = memory if len(memory) <= _LARGEST_ITEM else ""
            changed = {key: text for key, text in state.items() if self._stored.get(key) != text}
            if not changed or await self._write(STATE, changed):
                self._stored |= changed
                self._histories_stored = version

    async def _write(self, name: str, data: dict[str, str]) -> bool:
        try:
            await self._shelf.write(name, data)
        except ApiError as error:
            if not error.is_transient and self._shelf_problem is None:
                self._shelf_problem = f"cannot write ConfigMap {name}: {error}"
                log.warning("%s", self._shelf_problem)
            return False
        return True

    async def _show(self) -> None:
        steps = 0
        while True:
            began = time.monotonic()
            if steps != self._driver.loop.steps or self.conditions.unsettled:
                steps = self._driver.loop.steps
                self.conditions.show(verdicts(self._driver))
            await _rest(began, _SHOW_EVERY)

    async def _mark(self) -> None:
        while True:
            await asyncio.sleep(_MARK_EVERY)
            await self.marks.settle()

    async def _look_ahead(self) -> None:
        steps, published, began = 0, "", time.monotonic()
        while True:
            await _rest(began, _LOOK_AHEAD_EVERY)
            began = time.monotonic()
            if (seen := self._driver.loop.steps) != steps and not is_too_soon(self._driver):
                text = await outlooks_of(self._driver)
                worked = time.monotonic() - began
                if text == published or await self._write(STATUS, {START_ESTIMATES: text}):
                    steps, published = seen, text
                began = time.monotonic() - worked

    async def _publish(self) -> None:
        seen: object = None
        published = b""
        while True:
            began, driver = time.monotonic(), self._driver
            problems = self._own_problems()
            news = (driver.loop.steps, problems, dict(driver.mirror.errors))
            report = published
            if news != seen:
                status = status_of(driver, verdicts(driver), problems)
                status["server"]["dashboard"] = self.dashboard
                report = msgspec.json.encode(status)
            await _rest(began, 0)
            if report == published or await self._write(STATUS, {REPORT: report.decode()}):
                seen, published = news, report
            await self.store()
            await asyncio.sleep(_PUBLISH_EVERY)


async def _rest(began: float, least: float) -> None:
    """So that a long queue takes a bounded share of the time from scheduling."""
    await asyncio.sleep(max(least, (time.monotonic() - began) * _REST_FOR_EACH_SECOND_OF_WORK))
