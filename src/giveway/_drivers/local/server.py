"""This module starts the local server, and stops it with its jobs left running."""

import asyncio
import contextlib
import logging
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from giveway._drivers.local.api.handler import RequestHandler
from giveway._drivers.local.api.listed_jobs import LocalJobs
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.survey import node_of
from giveway._drivers.local.host.visibility import Visibility
from giveway._drivers.local.upkeep import Upkeep
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._protocol.units import count_of
from giveway._service.home_lock import lock_state_folder
from giveway._service.lazy_dashboard import LazyDashboard
from giveway._service.monitoring import Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.signals import stop_on_signals
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._store.job_store import JobStore
from giveway._supervisor import surroundings

log = logging.getLogger(__name__)

_LOCK_TIMEOUT = 3.0
"""How long to wait for a server that is still stopping."""


class Options(NamedTuple):
    """These are the settings of a local server."""

    virtual_gpus: int | None
    """How many GPUs to pretend to have. With None, NVML is asked for the real ones."""
    policy: Path | None
    """With None, the state folder's policy is used, if it has one."""
    shared: bool
    """Whether it serves every user of the machine."""
    automatic: bool
    """Whether `giveway run` started it, and not `giveway serve`."""
    sinks: Sinks
    has_dashboard: bool
    """Whether the dashboard listens from the start, and not only once its link is asked for."""
    remembered: dict[str, object]
    """The options that are saved for later automatic servers."""


Hook = Callable[[], None]


def serve(
    home: Home, options: Options, before: Hook = lambda: None, after: Hook = lambda: None
) -> None:
    """Run a server until it is stopped.

    If the options are sound, the hooks are called before and after it locks the state folder.
    """
    if options.automatic:
        surroundings.shed()
    path = options.policy or home.default_policy
    last_good = _last_accepted_policy(home, path)
    policy_file = PolicyFile(path, optional=not options.policy, last_good=last_good)
    _raise_open_file_limit()
    try:
        asyncio.run(_serve(home, options, policy_file, before, after))
    except ExceptionGroup as group:
        # An error that was raised beside the server's tasks, as by a damaged store, is wrapped.
        if isinstance(group.exceptions[0], UserError):
            raise group.exceptions[0] from None
        raise


def _last_accepted_policy(home: Home, path: Path) -> str | None:
    """Return the text that the policy file had when a server last accepted it."""
    try:
        accepted = read_json(str(home.accepted_policy)) or {}
    except OSError:
        return None
    text = accepted.get(str(path))
    return text if isinstance(text, str) else None


def _raise_open_file_limit() -> None:
    # Each running job, and each client that follows one, takes a descriptor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(hard, surroundings.OPEN_FILES)), hard)
    )


async def _serve(
    home: Home, options: Options, policy_file: PolicyFile, before: Hook, after: Hook
) -> None:
    async with contextlib.AsyncExitStack() as cleanup:
        # 1. Find the GPUs.
        nvml = None
        reading = NvmlReading()
        if options.virtual_gpus is None:
            nvml = Nvml()
            cleanup.push_async_callback(nvml.aclose)
            reading = await nvml.read()
            if not reading.cards and not options.automatic:
                raise UserError(
                    f"no NVIDIA GPU was found ({reading.error or 'NVML lists none'}). Run "
                    "'giveway doctor', or serve without any: giveway serve --virtual-gpus 4"
                )
            if not options.automatic:
                _refuse_to_serve_nothing(home, reading)
        if policy_file.policy.reservations:
            policy_file.check_reservations([await node_of(home, options.virtual_gpus, reading)])

        # 2. Take over the state folder.
        before()
        lock = lock_state_folder(home, shared=options.shared, timeout=_LOCK_TIMEOUT)
        store = JobStore(home.database)
        cleanup.callback(store.close)
        after()
        if not options.automatic:
            with contextlib.suppress(OSError):
                write_json(str(home.options), options.remembered)

        # 3. Open the HTTP ports, so that one which is taken is an error before any job starts.
        stopping = stop_on_signals()
        tasks = asyncio.TaskGroup()
        driver = LocalDriver(home, store, policy_file, options.virtual_gpus, options.sinks, tasks)
        if nvml:
            await driver.keep_to_visible_devices(reading, automatic=options.automatic)
        await cleanup.enter_async_context(options.sinks.metrics(lambda: driver.monitoring))
        driver.monitoring.job_source = LocalJobs(driver)
        dashboard = LazyDashboard(home, options.sinks, driver.monitoring, cleanup)
        if options.has_dashboard or dashboard.was_open:
            await dashboard.link()

        # 4. Schedule jobs and answer clients, until told to stop.
        async with tasks:
            driver.start(nvml, reading)
            handler = RequestHandler(driver, dashboard, options.automatic, stopping.set)
            upkeep = Upkeep(driver, lock, handler, options.remembered, shared=options.shared)
            await upkeep.listen()
            _log_start(driver)
            await upkeep.run(stopping)
            await driver.stop()
            log.info("stopped, leaving %s running", count_of(len(driver.executor.runs), "job"))
        if upkeep.loss:
            raise UserError(f"the server has stopped, because {upkeep.loss}.", os.EX_IOERR)


def _refuse_to_serve_nothing(home: Home, reading: NvmlReading) -> None:
    if visibility := Visibility.of(os.environ, home):
        visible = visibility.resolve(reading.cards)
        if not (visible.gpus or visible.slices):
            raise UserError(
                f"{visibility} names none of this machine's GPUs. "
                "Unset it, or name some as 'nvidia-smi -L' lists them."
            )


def _log_start(driver: LocalDriver) -> None:
    machine = driver.machine
    gpus = count_of(len(machine.served_gpus), "virtual GPU" if machine.virtual else "GPU")
    if machine.visibility:
        gpus += f" of {machine.visibility}"
    audience = "every user of this machine" if driver.home.is_shared else "you alone"
    log.info("serving %s to %s, on %s", gpus, audience, driver.home.socket)
    driver.loop.log_policy_warnings()
