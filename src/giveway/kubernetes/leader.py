"""One term as leader, from an empty mind: all that it knows, it reads from the API server."""

import asyncio
import contextlib
import logging
from pathlib import Path

import msgspec

from giveway.kubernetes.driver import WATCHED, Driver
from giveway.kubernetes.enforcer import Enforcer
from giveway.kubernetes.histories import Histories
from giveway.kubernetes.policy_source import PolicySource
from giveway.kubernetes.publisher import HISTORIES, MEMORY, POLICY, Publisher
from giveway.kubernetes.records import Sealer
from giveway.kubernetes.report_desk import ReportDesk
from giveway.kubernetes.shelf import STATE, Shelf
from giveway.model.events import Memory
from giveway.sources.kubernetes.api import Api, ApiError
from giveway.sources.kubernetes.mirror import Mirror

log = logging.getLogger(__name__)

_TRY_AGAIN_AFTER = 1.0
_FINISH_WITHIN = 10.0


async def lead(
    api: Api, namespace: str, policy_path: Path | None, desk: ReportDesk, stopping: asyncio.Event
) -> bool:
    """Until it is cancelled or `stopping` is set. True if it left no bind in flight."""
    shelf = Shelf(api, namespace)
    sealer, stored = await _open(api, shelf)
    policy = PolicySource(policy_path, stored.get(POLICY) or None)
    mirror = Mirror(api, WATCHED)
    try:
        histories = Histories(stored.get(HISTORIES, ""))
        memory = msgspec.json.decode(stored.get(MEMORY) or "null", type=Memory | None)
    except msgspec.MsgspecError as error:
        log.warning("ConfigMap %s cannot be read, so past use is forgotten: %s", STATE, error)
        histories, memory = Histories(), None
    driver = Driver(mirror, policy.current, sealer, histories)
    if memory:
        driver.remember(memory)
    publisher = Publisher(api, driver, shelf, stored, policy)
    async with asyncio.TaskGroup() as tasks:
        enforcer = Enforcer(api, driver, sealer, publisher, tasks, desk.url)
        deciding = tasks.create_task(driver.run(enforcer))
        rest = [
            tasks.create_task(w) for w in (mirror.follow(), publisher.run(), policy.follow(driver))
        ]
        with desk.open_for(api, driver):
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
    return finished


async def _open(api: Api, shelf: Shelf) -> tuple[Sealer, dict[str, str]]:
    while True:
        try:
            return await shelf.sealer(), await shelf.read(STATE)
        except ApiError as error:
            if not error.is_passing and error.status not in (409, 500):
                raise api.explain(error) from None
        await asyncio.sleep(_TRY_AGAIN_AFTER)
