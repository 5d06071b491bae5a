"""One term as leader, from an empty mind: all that it knows, it reads from the API server."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._drivers.kubernetes.driver import WATCHED, Driver, Together
from giveway._drivers.kubernetes.execute.executor import SNOOZE, Executor
from giveway._drivers.kubernetes.metering.runs import Accounts
from giveway._drivers.kubernetes.metering.telemetry import Measuring
from giveway._drivers.kubernetes.status.publisher import HISTORIES, MEMORY, POLICY, Publisher
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.state_store import STATE, StateStore
from giveway._model.events import PersistentState
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._sources.telemetry.prometheus import PrometheusAccess

log = logging.getLogger(__name__)

_TRY_AGAIN_AFTER = 1.0
_FINISH_WITHIN = 10.0
_LOOK_EVERY = 0.05


@dataclass
class ReplicaContext:
    """What a replica has, whether or not it leads. It has an `overseer` while it does."""

    namespace: str
    policy_path: Path | None
    desk: CheckpointEndpoint
    outlets: Sinks
    prometheus: PrometheusAccess | None
    overseer: Monitoring | None = None


async def lead(api: Api, office: ReplicaContext, stopping: asyncio.Event) -> bool:
    """Until it is cancelled or `stopping` is set. True if it left no bind in flight."""
    shelf = StateStore(api, office.namespace)
    sealer, token, stored = await _open(api, shelf)
    policy = PolicyFile(office.policy_path, last_good=stored.get(POLICY) or None)
    driver = _driver(api, sealer, policy, stored)
    publisher = Publisher(api, driver, shelf, stored)
    voice = DriverInfo("Kubernetes", SNOOZE, publisher.all_problems)
    source = f"cluster {sealer.cluster_id}"
    overseer = Monitoring(
        office.outlets, source, driver.engine, driver.clock, driver.loop.post, voice
    )
    publisher.overseer = overseer
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(overseer.ledger_writer.close)
        cleanup.callback(setattr, office, "overseer", None)
        dashboard = office.outlets.dashboard(overseer, token)
        publisher.dashboard = await cleanup.enter_async_context(dashboard)
        async with asyncio.TaskGroup() as tasks:
            enforcer = Executor(api, driver, sealer, publisher, tasks, office.desk.url)
            driver.actor = Together(Accounts(driver, overseer), enforcer)
            work = (driver.mirror.run(), publisher.run(), driver.loop.run())
            rest = [tasks.create_task(w) for w in (*work, _oversee(office, driver, overseer))]
            with office.desk.open_for(api, driver):
                await stopping.wait()
            driver.loop.close()
            if enforcer.binds:
                await asyncio.wait(enforcer.binds, timeout=_FINISH_WITHIN)
            finished = not enforcer.binds
            for task in (*rest, *enforcer.binds, *enforcer.others):
                task.cancel()
        if driver.loop.steps:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_WITHIN / 2):
                    await publisher.marks.settle(clear=True)
                    await publisher.store()
            await overseer.ledger_writer.write_the_last()
    return finished


def _driver(api: Api, sealer: Signer, policy: PolicyFile, stored: dict[str, str]) -> Driver:
    try:
        histories = RestartHistory(stored.get(HISTORIES, ""))
        memory = msgspec.json.decode(stored.get(MEMORY) or "null", type=PersistentState | None)
    except msgspec.MsgspecError as error:
        log.warning("ConfigMap %s cannot be read, so past use is forgotten: %s", STATE, error)
        histories, memory = RestartHistory(), None
    driver = Driver(InformerCache(api, WATCHED), policy, sealer, histories)
    driver.loop.post([memory] if memory else [])
    return driver


async def _oversee(office: ReplicaContext, driver: Driver, overseer: Monitoring) -> None:
    while not driver.loop.steps:
        await asyncio.sleep(_LOOK_EVERY)
    office.overseer = overseer
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(overseer.run())
        if office.prometheus:
            tasks.create_task(Measuring(office.prometheus, driver, overseer).run())
        else:
            overseer.has_telemetry = False


async def _open(api: Api, shelf: StateStore) -> tuple[Signer, str, dict[str, str]]:
    while True:
        try:
            return await shelf.signer(), await shelf.dashboard_token(), await shelf.read(STATE)
        except ApiError as error:
            if not error.is_transient and error.status not in (409, 500):
                raise api.explain(error) from None
        await asyncio.sleep(_TRY_AGAIN_AFTER)
