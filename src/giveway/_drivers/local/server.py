"""The local server's life: start, serve, and stop with the jobs left running."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from giveway._drivers.local.api import Api
from giveway._drivers.local.dashboard import Dashboard
from giveway._drivers.local.driver import Driver
from giveway._drivers.local.lock import occupy
from giveway._protocol import sockets
from giveway._protocol.client import LARGEST_REQUEST
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._protocol.units import count_of
from giveway._service.monitoring import Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.signals import stop_on_signals
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._store.job_store import JobStore

log = logging.getLogger(__name__)

_WAIT_FOR_LAST_SERVER = 3.0
_OPEN_FILES = 65536


class Options(NamedTuple):
    """An `automatic` server is one that `giveway run` started, with what the last `remembered`.

    Without `has_dashboard`, that listens only once its link has been asked for.
    """

    virtual_gpus: int | None
    policy: Path | None
    shared: bool
    automatic: bool
    outlets: Sinks
    has_dashboard: bool
    remembered: dict[str, object]


Hook = Callable[[], None]


def serve(
    home: Home, options: Options, before: Hook = lambda: None, after: Hook = lambda: None
) -> None:
    """The hooks run before and after it takes over the state folder, if the options are sound."""
    path = options.policy or home.default_policy
    policy_file = PolicyFile(path, optional=not options.policy, last_good=_last_good(home, path))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    asyncio.run(_serve(home, options, policy_file, before, after))


def _last_good(home: Home, path: Path) -> str | None:
    with contextlib.suppress(OSError):
        text = (read_json(str(home.accepted_policy)) or {}).get(str(path))
        return text if isinstance(text, str) else None
    return None


async def _serve(
    home: Home, options: Options, policy_file: PolicyFile, before: Hook, after: Hook
) -> None:
    async with contextlib.AsyncExitStack() as cleanup:
        nvml, reading = None, NvmlReading()
        if options.virtual_gpus is None:
            nvml = Nvml()
            cleanup.push_async_callback(nvml.aclose)
            reading = await nvml.read()
            if not reading.cards and not options.automatic:
                raise UserError(
                    f"no NVIDIA GPU was found ({reading.error or 'NVML lists none'}). Check that "
                    "nvidia-smi works, or serve without any: giveway serve --virtual-gpus 4"
                )
        before()
        occupy(home, shared=options.shared, patience=_WAIT_FOR_LAST_SERVER)
        store = JobStore(home.database)
        cleanup.callback(store.close)
        after()
        if not options.automatic:
            with contextlib.suppress(OSError):
                write_json(str(home.options), options.remembered)

        stopping = stop_on_signals()
        tasks = asyncio.TaskGroup()
        driver = Driver(home, store, policy_file, options.virtual_gpus, options.outlets, tasks)
        await cleanup.enter_async_context(options.outlets.metrics(lambda: driver.overseer))
        dashboard = Dashboard(home, options.outlets, driver.overseer, cleanup)
        if options.has_dashboard:
            await dashboard.link()
        async with tasks:
            driver.start(nvml, reading)
            api = Api(driver, dashboard, options.automatic, stopping.set)
            listener = sockets.listen(str(home.socket), 0o666 if options.shared else 0o600)
            server = await asyncio.start_unix_server(
                api.serve, sock=listener, limit=LARGEST_REQUEST, backlog=socket.SOMAXCONN
            )
            _announce(driver)
            await stopping.wait()
            home.socket.unlink(missing_ok=True)
            server.close()
            await driver.stop()
            log.info("stopped, leaving %s running", count_of(len(driver.runs), "job"))


def _announce(driver: Driver) -> None:
    machine, home = driver.machine, driver.home
    gpus = count_of(len(machine.cards), "virtual GPU" if machine.virtual else "GPU")
    audience = "every user of this machine" if home.is_shared else "you alone"
    log.info("serving %s to %s, on %s", gpus, audience, home.socket)
    driver.loop.log_policy_warnings()
