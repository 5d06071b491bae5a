"""This module makes what `status` and `why` show in shadow mode.

A job's state is the real one, and its reason says what Giveway would have done instead.
"""

from collections import Counter

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.shadow.judge import Judge, really_waits
from giveway._drivers.kubernetes.status.conditions import pending_statuses
from giveway._drivers.kubernetes.status.report import status_of
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.stored.shadow_status import ShadowContents
from giveway._protocol.status import JobStatus

_MAX_JOBS_PER_STATE = 100_000


def contents_of(driver: KubernetesDriver, judge: Judge, problems: list[str]) -> ShadowContents:
    now = driver.clock.now()
    status = status_of(driver, pending_statuses(driver), problems, _MAX_JOBS_PER_STATE)
    del status["mig"]
    names: dict[str, dict[str, None]] = {}
    for job in status["jobs"]:
        if desired := driver.jobs.known.get(job["id"]):
            _make_real(job, desired, judge.describe(desired, now))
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
    }


def _make_real(job: JobStatus, desired: PodJob, verdict: str | None) -> None:
    if really_waits(desired):
        since = min(info.created_at for info in desired.pods)
        job |= {"state": "waiting", "waiting_since": since, "started_at": None}
    elif job["state"] == "stopping":
        job["state"] = "running"
    if verdict:
        job |= {"standing": None, "reason": {"kind": "shadow", "text": verdict}}
    if idle := job["idle"]:
        idle |= {"stop_at": None, "text": idle["text"].partition(";")[0]}


def _names_of(info: PodInfo) -> list[str]:
    """Return the ids of a pod, of its controller, and of the outermost workload above that."""
    metadata = info.pod.metadata
    names = [info.pod.id]
    for owner in filter(None, [metadata.controller, info.owner and info.owner.reference]):
        names.append(f"{metadata.namespace}/{owner.name}")
        names.append(f"{metadata.namespace}/{owner.kind.lower()}/{owner.name}")
    return names
