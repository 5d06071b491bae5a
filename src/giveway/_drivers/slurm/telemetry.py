"""This module reads how busy each job's GPUs are from Prometheus."""

import asyncio
import contextlib
import time
from functools import partial

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.translate import key_of, ledger_key
from giveway._model.events import Event
from giveway._service.monitoring import Monitoring
from giveway._service.telemetry_poller import TelemetryPoller
from giveway._service.worker_thread import WorkerThread
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError
from giveway._slurm.jobs import Job
from giveway._slurm.placements import GpuIndexes
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway._sources.telemetry.series import Telemetry
from giveway._sources.telemetry.slurm_jobs import JobGpus, SlurmAttribution

_JOBS_BETWEEN_YIELDS = 50
_MOST_QUESTIONS_AT_A_TIME = 20
_ASK_FOR_ALL_EVERY = 600.0
_DOUBTS_PER_IDLE_PERIOD = 4


class JobTelemetryPoller(TelemetryPoller):
    """This poller judges each job by its label, or else by the indexes of its GPUs."""

    def __init__(
        self,
        access: PrometheusAccess,
        driver: SlurmDriver,
        monitoring: Monitoring,
        cluster: Cluster,
        source: str,
    ) -> None:
        super().__init__(access, driver.loop, monitoring)
        self._driver = driver
        self._meter = monitoring.ledger_writer.meter
        self._cluster = cluster
        self._source = source
        self._worker = WorkerThread("scontrol")
        self._indexes: dict[tuple[str, str], GpuIndexes] = {}
        """By a run's key and nodes. A run is asked about once, even if there is no answer."""
        self._ask_for_all_at = 0.0
        self._doubted_since: dict[str, float] = {}

    def _knows_the_jobs(self) -> bool:
        if self._driver.problem:
            # Nobody can snooze while the controller is away, so that time is never read.
            self._read_until = int(self._driver.clock.now())
            self._loop.post([])
        return not self._driver.problem

    async def _apply(self, telemetry: Telemetry) -> None:
        driver = self._driver
        sizes = {name: len(node.devices) for name, node in driver.nodes.items()}
        # A job that Slurm has suspended, or whose nodes still boot, could not use its GPUs.
        jobs = [job.record for job in driver.jobs.known.values() if job.record.state == "RUNNING"]
        await self._learn_indexes(jobs, telemetry, sizes)
        attribution = SlurmAttribution(telemetry, sizes)
        below = driver.engine.policy.idle.below
        in_doubt = self._nodes_with_unexplained_work(attribution)
        events: list[Event] = []
        utilisation: dict[str, float] = {}
        for number, job in enumerate(jobs, 1):
            indexes = self._indexes.get((key_of(job), job.nodelist), {})
            gpus = JobGpus((job.raw_id, job.id), job.nodes, job.tres.gpus, indexes)
            usage = attribution.usage_of_job(gpus, job.start or 0)
            is_in_doubt = not in_doubt.isdisjoint(gpus.nodes)
            key = ledger_key(self._source, job)
            if driver.is_still_running(job):
                measured = self._events_for(job.id, telemetry.spans, usage)
                events += [each for each in measured if each.peak >= below or not is_in_doubt]
            for (since, until), used in zip(telemetry.spans, usage, strict=True):
                if used and used.mean is not None and used.is_exclusive:
                    self._meter.measured(key, since, until, used.mean)
                if used:
                    is_complete = used.is_complete and not is_in_doubt
                    self._meter.peaked(key, since, until, used.peak, is_complete=is_complete)
            if (latest := usage[-1]) and latest.mean is not None and latest.is_exclusive:
                utilisation[job.id] = latest.mean
            if number % _JOBS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        warnings = attribution.warnings()
        self._doubted_since = {
            node: self._doubted_since.get(node, time.time()) for node in in_doubt
        }
        lasting = time.time() - driver.engine.policy.idle.after / _DOUBTS_PER_IDLE_PERIOD
        if nodes := [node for node, since in self._doubted_since.items() if since < lasting]:
            warnings.append(
                f"on node {min(nodes)}, a GPU that Slurm has given to no job is busy, so no job "
                "there counts as idle. Check the order of gres.conf, and ConstrainDevices."
            )
        self._report(telemetry, events, utilisation, warnings, bool(jobs))

    def _nodes_with_unexplained_work(self, attribution: SlurmAttribution) -> set[str]:
        """A busy GPU that no job has may be an idle-looking job's, under another number.

        It may also have been a job's that has just ended. That leaves only a short gap.
        """
        found = set()
        latest = [len(attribution.spans) - 1]
        for node, free in self._driver.free_indexes.items():
            [used] = attribution.usage_in_spans(
                JobGpus((), [node], len(free), {node: free}), latest
            )
            if used and used.is_exclusive and used.peak >= self._driver.engine.policy.idle.below:
                found.add(node)
        return found

    async def _learn_indexes(
        self, jobs: list[Job], telemetry: Telemetry, sizes: dict[str, int]
    ) -> None:
        """Ask about the runs that share a node and have no label. The answer on all is costly."""
        runs = {(key_of(job), job.nodelist): job for job in jobs}
        self._indexes = {run: found for run, found in self._indexes.items() if run in runs}
        labels = {series.hpc_job for series in telemetry.all_series()}
        unknown = [
            (run, job)
            for run, job in runs.items()
            if run not in self._indexes and labels and labels.isdisjoint((job.raw_id, job.id))
            if job.tres.gpus < sum(sizes.get(node, 0) for node in job.nodes)
        ]
        if len(unknown) > _MOST_QUESTIONS_AT_A_TIME:
            if time.monotonic() < self._ask_for_all_at:
                del unknown[_MOST_QUESTIONS_AT_A_TIME:]
            else:
                self._ask_for_all_at = time.monotonic() + _ASK_FOR_ALL_EVERY
        if not unknown:
            return
        # Until it is answered, a job is idle only if all the GPUs of its nodes are.
        with contextlib.suppress(SlurmError):
            raw_ids = [job.raw_id for _, job in unknown]
            found = await self._worker.call(partial(self._cluster.gpu_indexes, raw_ids))
            self._indexes |= {run: found.get(job.raw_id, {}) for run, job in unknown}
