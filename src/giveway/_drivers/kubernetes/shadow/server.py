"""This module runs shadow mode, with its ledger, dashboard, metrics and status file."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Coroutine, Iterator
from functools import partial

from giveway._drivers.kubernetes.declared.policy_objects import PolicyObjects
from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.metering.telemetry import PodTelemetryPoller
from giveway._drivers.kubernetes.shadow.judge import Judge
from giveway._drivers.kubernetes.shadow.listed_jobs import ShadowJobs
from giveway._drivers.kubernetes.shadow.runs import RealRuns
from giveway._drivers.kubernetes.shadow.status import Estimator, contents_of
from giveway._drivers.kubernetes.status.report import problems_of
from giveway._drivers.kubernetes.sync.desired_jobs import SNOOZE_COMMAND
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._kube.stored.shadow_status import shadow_home
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, find_home
from giveway._service.home_lock import AlreadyServing, lock_state_folder
from giveway._service.lazy_dashboard import LazyDashboard
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.shadow.recorder import ShadowRecorder
from giveway._service.status_files import StatusFiles
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway._store.ledger import shadow
from giveway._store.ledger.rows import VerdictKind

log = logging.getLogger(__name__)

_LOCK_TIMEOUT = 3.0
_POLL_EVERY = 0.05
_PUBLISH_EVERY = 1.0
_ANSWER_WITHIN = 30.0
_NOTE = (
    "this is shadow mode, in which Giveway changes nothing. The fleet and the queue are drawn as "
    "they would be. Jobs' states and past use are real."
)


async def run_in_shadow(
    api: Api,
    cluster: ClusterConfig,
    policy_file: PolicyFile,
    sinks: Sinks,
    prometheus: PrometheusAccess | None,
    stopping: asyncio.Event,
) -> None:
    """Run until `stopping` is set, and then log a summary."""
    home = _lock_home(api, cluster)
    try:
        objects = await PolicyObjects.load(api, policy_file, checks_file=False)
        source = await _source_of(api)
    except ApiError as error:
        raise api.explain(error) from None
    await _Server(api, home, source, objects, sinks, prometheus).run(stopping)


def _lock_home(api: Api, cluster: ClusterConfig) -> Home:
    parent = find_home()
    home = shadow_home(parent, cluster)
    with contextlib.suppress(OSError):  # The lock says what is wrong.
        parent.path.mkdir(mode=0o700, parents=True)
    try:
        lock_state_folder(home, shared=False, timeout=_LOCK_TIMEOUT)
    except AlreadyServing:
        raise UserError(
            f"shadow mode already runs for {api.address}, in {home.path}. For a second one, set "
            "GIVEWAY_HOME to another folder."
        ) from None
    return home


async def _source_of(api: Api) -> str:
    """Name the cluster in the ledger. A laptop and a pod know it by different addresses."""
    query = {"fieldSelector": "metadata.name=kube-system"}
    found = json.loads(await api.get("/api/v1/namespaces", query, _ANSWER_WITHIN))["items"]
    return f"shadow of {found[0]['metadata']['uid'] if found else api.address}"


class _Server:
    """A server holds the parts, and runs each as a task."""

    def __init__(
        self,
        api: Api,
        home: Home,
        source: str,
        objects: PolicyObjects,
        sinks: Sinks,
        prometheus: PrometheusAccess | None,
    ) -> None:
        self._home = home
        self._source = source
        self._objects = objects
        self._sinks = sinks
        self._prometheus = prometheus
        policy_file = objects.policy_file
        informers = InformerCache(api, WATCHED)
        driver = KubernetesDriver(informers, policy_file, None, RestartHistory(), objects)
        self._driver = driver
        info = DriverInfo(
            "Kubernetes (shadow mode)",
            SNOOZE_COMMAND,
            lambda: problems_of(driver, [_NOTE, *self._problems()], driver.loop.calendar()),
            policy_is_refused=lambda: bool(policy_file.problem or objects.refusals),
            why_not_started=self._verdict_on,
            cluster_is_unread=lambda: not driver.is_ready(),
            is_shadow=True,
        )
        self._monitoring = monitoring = Monitoring(
            sinks, source, driver.engine, driver.clock, driver.loop.post, info
        )
        monitoring.has_telemetry = prometheus is not None
        self._judge = judge = Judge(driver, monitoring)
        monitoring.job_source = ShadowJobs(driver, judge)
        # The runs go first, so as not to see a pod before the engine has it on its real node.
        driver.listeners += [RealRuns(driver, monitoring.ledger_writer.meter), judge]
        title = f"Kubernetes at {api.address}"
        self._recorder = ShadowRecorder(
            monitoring, source, title, judge.verdicts, judges_order=True
        )
        self._estimator = estimator = Estimator(driver, monitoring)
        self._files = StatusFiles(lambda: contents_of(driver, judge, estimator, self._problems()))

    async def run(self, stopping: asyncio.Event) -> None:
        driver, monitoring = self._driver, self._monitoring
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(monitoring.ledger_writer.close)
            cleanup.callback(driver.claims.offers.close)
            cleanup.callback(self._home.status_file.unlink, missing_ok=True)
            metrics = self._sinks.metrics(lambda: monitoring if driver.loop.steps else None)
            await cleanup.enter_async_context(metrics)
            link = await LazyDashboard(self._home, self._sinks, monitoring, cleanup).link()
            async with asyncio.TaskGroup() as tasks:
                services = [tasks.create_task(service) for service in self._services(link)]
                await stopping.wait()
                for service in services:
                    service.cancel()
            if driver.loop.steps:
                await self._recorder.write_the_last()
                await monitoring.ledger_writer.write_the_last()
        log.info("%s", self._judge.summary())

    def _services(self, dashboard_link: str) -> Iterator[Coroutine[None, None, None]]:
        yield self._driver.informers.run()
        yield self._objects.informers.run()
        yield self._driver.loop.run()
        yield self._monitor(dashboard_link)
        if self._prometheus:
            yield PodTelemetryPoller(self._prometheus, self._driver, self._monitoring).run()

    async def _monitor(self, dashboard_link: str) -> None:
        while not self._driver.loop.steps:
            await asyncio.sleep(_POLL_EVERY)
        await asyncio.gather(
            self._monitoring.run(),
            self._record(),
            self._estimator.run(),
            self._files.keep(self._home.status_file, 0o600, _PUBLISH_EVERY, dashboard_link),
        )

    async def _record(self) -> None:
        """A start is judged only once, so the verdicts on earlier ones are taken over."""
        query = partial(shadow.last_standing, source=self._source, kind=VerdictKind.KEPT_WAITING)
        with contextlib.suppress(UserError):  # The first write says what is wrong.
            spans = await self._monitoring.ledger_writer.ask(query)
            self._judge.kept_by_last_server = {span.subject: span.reason for span in spans}
        await self._recorder.run()

    def _verdict_on(self, job_id: str) -> str | None:
        desired = self._driver.jobs.known.get(job_id)
        return self._judge.describe(desired, self._driver.clock.now()) if desired else None

    def _problems(self) -> list[str]:
        problems = [
            self._driver.loop.policy_file.problem,
            *self._objects.problems(),
            self._recorder.problem,
            *self._files.problems.values(),
        ]
        return [*filter(None, problems), *self._monitoring.problems()]
