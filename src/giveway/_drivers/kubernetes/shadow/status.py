"""This module makes what `status` and `why` show in shadow mode.

A job's state is the real one, and its reason says what Giveway would have done instead.
"""

import asyncio
import time
from collections import Counter

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.shadow.judge import Judge, really_waits
from giveway._drivers.kubernetes.status.conditions import pending_statuses
from giveway._drivers.kubernetes.status.report import status_of
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import Phase
from giveway._kube.stored.shadow_status import ShadowContents
from giveway._model.events import Submitted
from giveway._protocol.status import JobStatus, StartEstimateStatus
from giveway._service.monitoring import Monitoring
from giveway._service.start_estimates import estimate_starts, start_estimate_report

_MAX_JOBS_PER_STATE = 100_000
_ESTIMATES_EVERY = 2.0
_ESTIMATES_STALE_AFTER = 60.0
_PAUSE_PER_SECOND_OF_WORK = 20


class Estimator:
    """This keeps the places in Giveway's queue, and the starts that would follow from them."""

    def __init__(self, driver: KubernetesDriver, monitoring: Monitoring) -> None:
        self._driver = driver
        self._past_waits = monitoring.ledger_writer.recent_waits
        self._outlooks: dict[str, StartEstimateStatus] = {}

    def outlooks(self) -> dict[str, StartEstimateStatus]:
        """Leave out the jobs that have GPUs in the engine by now, or are nominated for some."""
        return {job_id: each for job_id, each in self._outlooks.items() if self._waits(job_id)}

    def _waits(self, job_id: str) -> bool:
        view = self._driver.engine.job(job_id)
        return view is not None and view.phase in (Phase.WAITING, Phase.GATED)

    async def run(self) -> None:
        estimated_step = 0
        stale_at = 0.0
        while True:
            began = time.monotonic()
            if estimated_step != self._driver.loop.steps or began >= stale_at:
                estimated_step, stale_at = self._driver.loop.steps, began + _ESTIMATES_STALE_AFTER
                self._outlooks = await self._estimate()
            worked = time.monotonic() - began
            await asyncio.sleep(max(_ESTIMATES_EVERY, worked * _PAUSE_PER_SECOND_OF_WORK))

    async def _estimate(self) -> dict[str, StartEstimateStatus]:
        driver = self._driver
        known = driver.jobs.known.items()
        waiting = {job_id for job_id, desired in known if isinstance(desired.event, Submitted)}
        if not waiting:
            return {}
        now = driver.clock.now()
        made = await estimate_starts(driver.engine, now, waiting, (), self._past_waits)
        in_line = waiting & made.places.keys()
        return {job_id: start_estimate_report(made, job_id) for job_id in in_line}


def contents_of(
    driver: KubernetesDriver, judge: Judge, estimator: Estimator, problems: list[str]
) -> ShadowContents:
    now = driver.clock.now()
    status = status_of(driver, pending_statuses(driver), problems, _MAX_JOBS_PER_STATE)
    del status["mig"]
    names: dict[str, dict[str, None]] = {}
    for job in status["jobs"]:
        if desired := driver.jobs.known.get(job["id"]):
            _make_real(job, desired, judge.describe(desired, now))
        if (idle := job["idle"]) and (view := driver.engine.job(job["id"])) and view.idle:
            idle |= {"stop_at": None, "text": view.idle.describe_use(now)}
    for info in driver.pods.by_id.values():
        if info.managed and info.is_live and info.group:
            ids = [info.job_id] if info.job_id else [info.pod.id, info.group.id]
            for name in _names_of(info):
                names.setdefault(name, {}).update(dict.fromkeys(ids))
    counts = Counter(job["state"] for job in status["jobs"])
    status["job_counts"] = {state: counts[state] for state in status["job_counts"]}
    return {
        "status": status,
        "names": {name: list(ids) for name, ids in names.items()},
        "decisions": dict(judge.decisions),
        "outlooks": estimator.outlooks(),
    }


def _make_real(job: JobStatus, desired: PodJob, verdict: str | None) -> None:
    if really_waits(desired):
        since = min(info.created_at for info in desired.pods)
        job |= {"state": "waiting", "waiting_since": since, "started_at": None}
    elif job["state"] == "stopping":
        job["state"] = "running"
    if verdict:
        job |= {"standing": None, "reason": {"kind": "shadow", "text": verdict}}


def _names_of(info: PodInfo) -> list[str]:
    """Return the ids of a pod, of its controller, and of the outermost workload above that."""
    metadata = info.pod.metadata
    names = [info.pod.id]
    for owner in filter(None, [metadata.controller, info.owner and info.owner.reference]):
        names.append(f"{metadata.namespace}/{owner.name}")
        names.append(f"{metadata.namespace}/{owner.kind.lower()}/{owner.name}")
    return names
