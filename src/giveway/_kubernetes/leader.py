"""One term as leader, from an empty mind: all that it knows, it reads from the API server."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from giveway._kubernetes.accounts import Accounts
from giveway._kubernetes.driver import WATCHED, Driver, Together
from giveway._kubernetes.enforcer import SNOOZE, Enforcer
from giveway._kubernetes.histories import Histories
from giveway._kubernetes.measuring import Measuring
from giveway._kubernetes.policy_source import PolicySource
from giveway._kubernetes.publisher import HISTORIES, MEMORY, POLICY, Publisher
from giveway._kubernetes.records import Sealer
from giveway._kubernetes.report_desk import ReportDesk
from giveway._kubernetes.shelf import STATE, Shelf
from giveway._model.events import Memory
from giveway._service.overseer import Outlets, Overseer, Voice
from giveway._sources.kubernetes.api import Api, ApiError
from giveway._sources.kubernetes.mirror import Mirror
from giveway._sources.telemetry.prometheus import Access

log = logging.getLogger(__name__)

_TRY_AGAIN_AFTER = 1.0
_FINISH_WITHIN = 10.0
_LOOK_EVERY = 0.05


@dataclass
class Office:
    """What a replica has, whether or not it leads. It has an `overseer` while it does."""

    namespace: str
    policy_path: Path | None
    desk: ReportDesk
    outlets: Outlets
    prometheus: Access | None
    overseer: Overseer | None = None


async def lead(api: Api, office: Office, stopping: asyncio.Event) -> bool:
    """Until it is cancelled or `stopping` is set. True if it left no bind in flight."""
    shelf = Shelf(api, office.namespace)
    sealer, token, stored = await _open(api, shelf)
    policy = PolicySource(office.policy_path, stored.get(POLICY) or None)
    driver = _driver(api, sealer, policy, stored)
    publisher = Publisher(api, driver, shelf, stored, policy)
    voice = Voice("Kubernetes", SNOOZE, publisher.all_problems)
    source = f"cluster {sealer.cluster_id}"
    overseer = Overseer(office.outlets, source, driver.engine, driver.clock, driver.tell, voice)
    publisher.overseer = overseer
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(overseer.books.close)
        cleanup.callback(setattr, office, "overseer", None)
        dashboard = office.outlets.dashboard(overseer, token)
        publisher.dashboard = await cleanup.enter_async_context(dashboard)
        async with asyncio.TaskGroup() as tasks:
            enforcer = Enforcer(api, driver, sealer, publisher, tasks, office.desk.url)
            deciding = tasks.create_task(driver.run(Together(Accounts(driver, overseer), enforcer)))
            work = (driver.mirror.follow(), publisher.run(), policy.follow(driver))
            rest = [tasks.create_task(w) for w in (*work, _oversee(office, driver, overseer))]
            with office.desk.open_for(api, driver):
                await stopping.wait()
            deciding.cancel()
            if enforcer.binds:
                await asyncio.wait(enforcer.binds, timeout=_FINISH_WITHIN)
            finished = not enforcer.binds
            for task in (*rest, *enforcer.binds, *enforcer.others):
                task.cancel()
        if driver.steps:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_WITHIN / 2):
                    await publisher.marks.settle(clear=True)
                    await publisher.store(with_memory=True)
            await overseer.books.write_the_last()
    return finished


def _driver(api: Api, sealer: Sealer, policy: PolicySource, stored: dict[str, str]) -> Driver:
    try:
        histories = Histories(stored.get(HISTORIES, ""))
        memory = msgspec.json.decode(stored.get(MEMORY) or "null", type=Memory | None)
    except msgspec.MsgspecError as error:
        log.warning("ConfigMap %s cannot be read, so past use is forgotten: %s", STATE, error)
        histories, memory = Histories(), None
    driver = Driver(Mirror(api, WATCHED), policy.current, sealer, histories)
    driver.tell([memory] if memory else [])
    return driver


async def _oversee(office: Office, driver: Driver, overseer: Overseer) -> None:
    while not driver.steps:
        await asyncio.sleep(_LOOK_EVERY)
    office.overseer = overseer
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(overseer.run())
        if office.prometheus:
            tasks.create_task(Measuring(office.prometheus, driver, overseer).run())
        else:
            overseer.is_blind = True


async def _open(api: Api, shelf: Shelf) -> tuple[Sealer, str, dict[str, str]]:
    while True:
        try:
            return await shelf.sealer(), await shelf.dashboard_token(), await shelf.read(STATE)
        except ApiError as error:
            if not error.is_passing and error.status not in (409, 500):
                raise api.explain(error) from None
        await asyncio.sleep(_TRY_AGAIN_AFTER)
