"""This module starts the server for a Slurm cluster, and stops it. Slurm carries on either way."""

import asyncio
import contextlib
import hashlib
import logging
import os
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import NamedTuple

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.forecast import Forecaster
from giveway._drivers.slurm.listed_jobs import SlurmJobs
from giveway._drivers.slurm.poller import Poller
from giveway._drivers.slurm.publisher import Publisher
from giveway._drivers.slurm.reclaimer import SNOOZE_COMMAND, Reclaimer
from giveway._drivers.slurm.rights import Rights, read_rights, why_status_is_private
from giveway._drivers.slurm.runs import RunRecorder
from giveway._drivers.slurm.state import StateFile
from giveway._drivers.slurm.telemetry import JobTelemetryPoller
from giveway._drivers.slurm.translate import key_of
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.units import count_of
from giveway._service.home_lock import AlreadyServing, lock_state_folder
from giveway._service.lazy_dashboard import LazyDashboard
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.shadow.recorder import ShadowRecorder
from giveway._service.shadow.verdicts import IdleRuns
from giveway._service.signals import stop_on_signals
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import NoAccountingError
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway._store.ledger.rows import SLURM_SOURCE, Verdict

log = logging.getLogger(__name__)

_LOCK_TIMEOUT = 3.0
_COMMANDS_FINISH_WITHIN = 3.0
_POLLS_MISSED = 2
_POLL_TAKES = 30.0


class Options(NamedTuple):
    """These are the flags of `giveway serve --slurm`."""

    policy: Path | None
    shadow: bool
    interval: float
    """The seconds between polls."""
    publish: Path | None
    sinks: Sinks
    prometheus: PrometheusAccess | None


def serve(parent: Home, options: Options) -> None:
    """Run until SIGTERM or SIGINT. A wrong policy, path or right is an error at the start."""
    cluster = Cluster()
    rights = read_rights(cluster)
    rights.require_sight()
    if not options.shadow:
        rights.require_operator()
    if (path := options.publish) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise UserError(f"--publish: {path} must be a file in a folder that you can write to.")
    home = parent.of_slurm
    with contextlib.suppress(OSError):  # The lock says what is wrong.
        parent.path.mkdir(mode=0o700, parents=True)
    try:
        lock_state_folder(home, shared=False, timeout=_LOCK_TIMEOUT)
    except AlreadyServing:
        raise UserError(f"a server for Slurm is already running in {home.path}.") from None
    server = Server(home, options, cluster, rights)

    async def run_until_signalled() -> None:
        await server.run(stop_on_signals())

    asyncio.run(run_until_signalled())


class Server:
    """A Server holds the parts, and runs each as a task."""

    def __init__(self, home: Home, options: Options, cluster: Cluster, rights: Rights) -> None:
        self._home = home
        self._options = options
        self._cluster = cluster
        self._rights = rights
        self._why_private = options.publish and why_status_is_private(cluster, rights.config)
        self._own_copy = home.status_file
        state = StateFile(home.path / "state.json")
        path = options.policy and options.policy.absolute()
        last_good = state.stored.policy_text if state.stored.policy_path == str(path) else None
        self.driver = driver = SlurmDriver(PolicyFile(path, last_good=last_good), state)
        self.poller = Poller(cluster, driver, options.interval)

        name = rights.config.cluster_name
        self._source = f"{SLURM_SOURCE}{name}"
        self._forecaster = forecaster = Forecaster(cluster, driver)
        self._title = title = f"Slurm cluster {name}"
        info = DriverInfo(
            f"{title} (shadow mode)" if options.shadow else title,
            SNOOZE_COMMAND,
            self._problems,
            self._job_name,
            policy_is_refused=lambda: bool(driver.loop.policy_file.problem),
            other_queue=lambda: driver.queue,
            cluster_is_unread=lambda: bool(driver.problem),
            other_forecast=forecaster.forecast,
            is_shadow=options.shadow,
        )
        self.monitoring = monitoring = Monitoring(
            options.sinks, self._source, driver.engine, driver.clock, driver.loop.post, info
        )
        monitoring.has_telemetry = options.prometheus is not None
        monitoring.ledger_writer.enforces_budgets = False
        self._recorder = RunRecorder(driver, monitoring.ledger_writer, self._source)
        identity = os.fsencode(f"{os.uname().nodename} {home.path}")
        self.reclaimer = reclaimer = Reclaimer(
            driver,
            monitoring,
            None if options.shadow else cluster,
            hashlib.sha256(identity).hexdigest()[:6],
            may_notify=rights.may_notify,
        )
        self._idle_runs = IdleRuns(monitoring, self._run_of)
        reclaimer.on_pretended_reclaim = self._idle_runs.note_reclaim
        self.shadow_recorder = ShadowRecorder(
            monitoring, self._source, title, self._verdicts, judges_order=False
        )
        driver.on_decision = reclaimer.on_decision
        monitoring.job_source = jobs = SlurmJobs(driver)
        jobs.is_shadow = options.shadow
        driver.poll_listeners += [self._recorder.take_poll, reclaimer.take_poll, jobs.take_poll]
        self._publisher = Publisher(
            driver, monitoring, lambda: reclaimer.decisions, shadow=options.shadow
        )

    async def run(self, stopping: asyncio.Event) -> None:
        monitoring = self.monitoring
        sinks = self._options.sinks
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(monitoring.ledger_writer.close)
            # The ledger's first batch has to hold every run, so nothing runs before one poll.
            await self.poller.poll()
            await cleanup.enter_async_context(sinks.metrics(lambda: monitoring))
            link = await LazyDashboard(self._home, sinks, monitoring, cleanup).link()
            self._log_start()
            async with asyncio.TaskGroup() as tasks:
                services = [tasks.create_task(service) for service in self._services(link)]
                await stopping.wait()
                self.driver.loop.close()
                # A command that has been sent should be recorded too.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.reclaimer.has_finished(), _COMMANDS_FINISH_WITHIN)
                for service in services:
                    service.cancel()
            if self._options.shadow:
                await self.shadow_recorder.write_the_last()
            await monitoring.ledger_writer.write_the_last()
        with contextlib.suppress(OSError):  # A file that is left tells of a server that has died.
            self._own_copy.unlink()
        log.info("stopped")

    def _services(self, dashboard_link: str) -> Iterator[Coroutine[None, None, None]]:
        options = self._options
        config = self._rights.config
        yield self.driver.loop.run()
        yield self.poller.run()
        yield self.monitoring.run()
        yield self.reclaimer.run()
        yield self._forecaster.follow_reservations(self.monitoring.record_periods, options.interval)
        if options.shadow:
            yield self.shadow_recorder.run()
        yield self._publisher.files.keep(self._own_copy, 0o600, options.interval, dashboard_link)
        if options.publish:
            mode = 0o640 if self._why_private else 0o644
            yield self._publisher.files.keep(options.publish, mode, options.interval)
        if config.accounts_gpus:
            yield self._recorder.follow_accounts(self._cluster, options.interval)
        if access := options.prometheus:
            parts = (self.driver, self.monitoring, self._cluster, self._source)
            yield JobTelemetryPoller(access, *parts).run()

    def _log_start(self) -> None:
        driver = self.driver
        gpus = count_of(sum(len(node.devices) for node in driver.nodes.values()), "GPU")
        log.info("following %s, with %s, as %s", self._title, gpus, self._rights.user)
        if self._options.shadow:
            log.info("in shadow mode: nothing will be changed")
        elif not self._rights.may_notify:
            log.warning(
                "only root and SlurmUser may write to a job's output, so warnings go to the job's "
                "comment, to 'giveway status' and to the webhook alone."
            )
        if cause := self._why_private:
            log.info("only its group can read %s, since %s", self._options.publish, cause)
        if driver.loop.policy_file.policy.reservations:
            log.info("the policy's reservations apply only through 'giveway export slurm'")
        driver.loop.log_policy_warnings()
        for problem in (*self._lacks(), *self.monitoring.problems()):
            log.warning("%s", problem)

    def _lacks(self) -> Iterator[str]:
        if not self.driver.nodes:
            yield "no node has GPUs in its Gres, so there is nothing to follow."
        try:
            self._rights.config.require_gpu_accounting()
        except NoAccountingError as error:
            yield f"the ledger has only the runs that a poll sees, since {error}"

    def _verdicts(self, now: float) -> list[Verdict] | None:
        driver = self.driver
        overdue_after = _POLLS_MISSED * self._options.interval + _POLL_TAKES
        if driver.problem or now - (driver.polled_at or 0) > overdue_after:
            return None
        return list(self._idle_runs.verdicts(now))

    def _run_of(self, job_id: str) -> str | None:
        job = self.driver.jobs.known.get(job_id)
        return key_of(job.record) if job else None

    def _job_name(self, job_id: str) -> str | None:
        job = self.driver.jobs.known.get(job_id)
        return job.record.name if job else None

    def _problems(self) -> list[str]:
        driver = self.driver
        problems = [
            driver.problem,
            driver.loop.policy_file.problem,
            driver.state.problem,
            self._recorder.problem,
            self.reclaimer.problem,
            self.shadow_recorder.problem,
            *self._publisher.files.problems.values(),
            *self._lacks(),
            *driver.loop.fleet_warnings(),
        ]
        return [*filter(None, problems), *self.monitoring.problems()]
