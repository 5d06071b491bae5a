"""This module runs one term as leader. Each term starts from what the API server holds."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._drivers.kubernetes.declared.policy_objects import PolicyObjects
from giveway._drivers.kubernetes.declared.verdicts import VerdictWriter
from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.execute.claims.allocation import ClaimBinder
from giveway._drivers.kubernetes.execute.claims.conflicts import DeviceConflicts
from giveway._drivers.kubernetes.execute.executor import Executor
from giveway._drivers.kubernetes.execute.suspension import Suspender
from giveway._drivers.kubernetes.metering.runs import RunRecorder
from giveway._drivers.kubernetes.metering.telemetry import PodTelemetryPoller
from giveway._drivers.kubernetes.mig.changer import LayoutChanger
from giveway._drivers.kubernetes.state_saver import StateSaver, load_dependencies, load_state
from giveway._drivers.kubernetes.status.listed_jobs import KubernetesJobs
from giveway._drivers.kubernetes.status.node_taints import NodeMarker
from giveway._drivers.kubernetes.status.policy_events import announce_refusals
from giveway._drivers.kubernetes.status.publisher import Publisher
from giveway._drivers.kubernetes.status.report import problems_of
from giveway._drivers.kubernetes.sync.desired_jobs import SNOOZE_COMMAND
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.state_store import LAST_GOOD_POLICY, STATE, StateStore
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.start_estimates import watch_deadlines
from giveway._sources.telemetry.prometheus import PrometheusAccess

_RETRY_AFTER = 1.0
_POLL_EVERY = 0.05
_BINDS_FINISH_WITHIN = 10.0
_HAND_OVER_WITHIN = 5.0


@dataclass
class ReplicaContext:
    """This is what a replica keeps from one term to the next."""

    namespace: str
    policy_path: Path | None
    checkpoint_endpoint: CheckpointEndpoint
    sinks: Sinks
    prometheus: PrometheusAccess | None
    taint_key: str
    mig_config: str | None = None
    monitoring: Monitoring | None = None
    """This is set only while the replica leads."""


async def lead(api: Api, replica: ReplicaContext, stopping: asyncio.Event) -> bool:
    """Schedule until cancelled, or until `stopping` is set. Say whether every bind has ended."""
    store = StateStore(api, replica.namespace)
    while True:
        try:
            signer = await store.signer()
            dashboard_token = await store.dashboard_token()
            stored = await store.read(STATE)
            last_good = stored.get(LAST_GOOD_POLICY) or None
            policy_file = PolicyFile(replica.policy_path, last_good=last_good)
            objects = await PolicyObjects.load(api, policy_file, checks_file=bool(last_good))
            break
        except ApiError as error:
            if not error.is_transient and error.status != 409:
                raise api.explain(error) from None
        await asyncio.sleep(_RETRY_AFTER)
    term = _Term(api, replica, store, signer, stored, objects)
    return await term.run(dashboard_token, stopping)


class _Term:
    """A term holds the parts that a replica has only while it leads."""

    def __init__(
        self,
        api: Api,
        replica: ReplicaContext,
        store: StateStore,
        signer: Signer,
        stored: dict[str, str],
        objects: PolicyObjects,
    ) -> None:
        self._api = api
        self._replica = replica
        self._store = store
        self._signer = signer
        restarts, engine_state = load_state(stored)
        self._objects = objects
        policy_file = objects.policy_file
        informers = InformerCache(api, WATCHED)
        driver = KubernetesDriver(
            informers, policy_file, signer, restarts, objects, load_dependencies(stored)
        )
        driver.loop.post([engine_state] if engine_state else [])
        self._driver = driver
        self._writer = BackgroundWriter(api)
        self._verdicts = VerdictWriter(api, objects, self._writer)
        self._saver = StateSaver(driver, store, stored)
        self._marker = NodeMarker(api, driver, replica.taint_key)
        self._layouts = LayoutChanger(api, driver, self._writer, replica.mig_config)
        self._suspender = Suspender(api, driver, signer)
        self._conflicts = DeviceConflicts(driver, self._writer)
        self._claim_binder = ClaimBinder(api, driver, self._writer, self._conflicts)
        self._publisher = Publisher(
            api, driver, store, self._writer, self._saver, self._marker, self._problems
        )
        driver_info = DriverInfo(
            "Kubernetes",
            SNOOZE_COMMAND,
            lambda: problems_of(driver, self._problems(), driver.loop.calendar()),
            policy_is_refused=lambda: bool(policy_file.problem or objects.refusals),
            why_not_started=lambda job_id: str(driver.preparation_of(job_id) or "") or None,
            devices_allocated_twice=lambda: self._conflicts.count,
        )
        source = f"cluster {signer.cluster_id}"
        self._monitoring = Monitoring(
            replica.sinks, source, driver.engine, driver.clock, driver.loop.post, driver_info
        )
        self._monitoring.job_source = KubernetesJobs(driver)

    async def run(self, dashboard_token: str, stopping: asyncio.Event) -> bool:
        monitoring = self._monitoring
        try:
            async with self._replica.sinks.dashboard(monitoring, dashboard_token) as address:
                self._publisher.dashboard_address = address
                binds_ended = await self._schedule_until(stopping)
                if self._driver.loop.steps:
                    await self._hand_over()
                return binds_ended
        finally:
            self._replica.monitoring = None
            self._driver.claims.offers.close()
            monitoring.ledger_writer.close()

    async def _schedule_until(self, stopping: asyncio.Event) -> bool:
        driver = self._driver
        endpoint = self._replica.checkpoint_endpoint
        namespace = self._replica.namespace
        async with asyncio.TaskGroup() as tasks:
            executor = Executor(
                self._api,
                driver,
                self._signer,
                self._writer,
                tasks,
                self._suspender,
                self._claim_binder,
                before_eviction=self._before_eviction,
                report_url=endpoint.url,
            )
            # The recorder goes first, as it has to see a pod before its eviction begins.
            driver.listeners += [RunRecorder(driver, self._monitoring), executor]
            services = [
                tasks.create_task(driver.informers.run()),
                tasks.create_task(self._objects.informers.run()),
                tasks.create_task(self._verdicts.run()),
                tasks.create_task(self._publisher.run(self._monitoring)),
                tasks.create_task(driver.loop.run()),
                tasks.create_task(self._suspender.resume_forever()),
                tasks.create_task(self._claim_binder.abandoned.run()),
                tasks.create_task(self._layouts.run()),
                tasks.create_task(self._monitor()),
                tasks.create_task(
                    announce_refusals(self._api, self._writer, namespace, driver.loop.policy_file)
                ),
            ]
            with endpoint.serving(self._api, driver):
                await stopping.wait()
            driver.loop.close()
            binds_ended = await executor.close(_BINDS_FINISH_WITHIN)
            for service in services:
                service.cancel()
        return binds_ended

    async def _hand_over(self) -> None:
        """Take our marks off the nodes, and save what the next leader needs."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_WITHIN):
                await self._marker.remove_all()
                await self._saver.save()
        await self._monitoring.ledger_writer.write_the_last()

    async def _before_eviction(self) -> None:
        """Store what the victim leaves to its replacement, and keep others off its GPUs."""
        await self._saver.save_if_restarts_changed()
        await self._marker.sync_if_contended()

    async def _monitor(self) -> None:
        monitoring = self._monitoring
        while not self._driver.loop.steps:
            await asyncio.sleep(_POLL_EVERY)
        self._replica.monitoring = monitoring
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(monitoring.run())
            tasks.create_task(watch_deadlines(monitoring))
            if prometheus := self._replica.prometheus:
                poller = PodTelemetryPoller(prometheus, self._driver, monitoring)
                tasks.create_task(poller.run(self._writer.wait_for_lull))
            else:
                monitoring.has_telemetry = False

    def _problems(self) -> list[str]:
        """Return the problems of the term's own parts. `problems_of` adds the cluster's."""
        problems = [
            self._driver.loop.policy_file.problem,
            *self._objects.problems(),
            self._verdicts.problem,
            self._publisher.team_queues.problem,
            self._store.write_problem,
            self._marker.problem,
            *self._suspender.problems,
            *self._conflicts.problems(),
            *self._layouts.problems(),
        ]
        return [*filter(None, problems), *self._monitoring.problems()]
