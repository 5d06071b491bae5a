"""This module reads what the scheduler has published: in its namespace, or from shadow mode in a
file on this host.
"""

import contextlib
import json
import time
from datetime import datetime
from typing import cast

import msgspec

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.owners import kind_named
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.stored.admission_rules import ADMISSION_RULES, decode_rules
from giveway._kube.stored.shadow_status import ShadowStatus, shadow_home
from giveway._kube.stored.state_store import DEFAULT_NAMESPACE, STATUS, StateStore
from giveway._kube.stored.status import (
    CURRENT_CONDITIONS,
    LEASE,
    MEANS,
    REPORT,
    START_ESTIMATES,
    StartEstimates,
    is_our_identity,
    key_of,
    lease_path,
)
from giveway._kube.translate.shares.means import Means, from_table
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._protocol.quoting import one_line
from giveway._protocol.run_files import read_json
from giveway._protocol.status import (
    BookingStatus,
    JobStatus,
    JobStory,
    SchedulerStatus,
    StartEstimateStatus,
    require_current,
)

NO_SCHEDULER = 69
_MAX_CLOCK_SKEW = 30
_NO_LEADER = "no scheduler is leading, so this may be out of date."
_HANDED_BACK = "scheduling has been handed back to kube-scheduler, so this is out of date."


class Published:
    """This reads the status of the Giveway that runs in `namespace`."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self.namespace = namespace
        self.rules: Policy | None = None
        """The rules of admission, as they were when the status was last read."""
        self.current_conditions: list[int] = []
        """The checksums of the pods' conditions that give the same reason as that status."""

    async def read_published(self) -> SchedulerStatus | None:
        published = await StateStore(self._api, self.namespace).read(STATUS)
        self.rules = decode_rules(published.get(ADMISSION_RULES, ""))
        self.current_conditions = json.loads(published.get(CURRENT_CONDITIONS, "[]"))
        return json.loads(published[REPORT]) if published.get(REPORT) else None

    async def read_rules(self) -> Policy | None:
        """Return None if this user may not see those, or they are not published."""
        with contextlib.suppress(ApiError):
            await self.read_published()
        return self.rules

    async def check_namespace(self, of_jobs: str) -> str | None:
        """Whoever knows kubectl may take --namespace for the job's, and so mean another job.

        Refuse one in which Giveway does not run. Return a warning if that cannot be told.
        """
        if self.namespace == DEFAULT_NAMESPACE:
            return None
        doubt = (
            f"no status of Giveway can be read in namespace {self.namespace}. --namespace says "
            f"where Giveway runs, and --job-namespace where the job does, which is now {of_jobs}."
        )
        try:
            if await self.read_published() is None:
                raise UserError(doubt)
        except ApiError as error:
            if error.status != 403:
                raise
            return doubt
        return None

    async def read_means(self) -> list[Means]:
        """Return the ways in which the cluster hands out cards and their parts."""
        return from_table((await StateStore(self._api, self.namespace).read(STATUS)).get(MEANS, ""))

    async def read_status(self) -> SchedulerStatus:
        status = await self.read_published()
        if status is None:
            raise UserError(
                f"Giveway has published no status in namespace {self.namespace} of "
                f"{self._api.address}. Check that it runs, or name its namespace with --namespace. "
                "In shadow mode, run this command where Giveway runs, as with 'kubectl exec'.",
                NO_SCHEDULER,
            )
        holder = await self._read_holder()
        leader = holder if holder and is_our_identity(holder) else None
        if not leader:
            status["problems"].insert(0, _HANDED_BACK if holder else _NO_LEADER)
        status["server"]["leader"] = leader
        status["server"]["now"] = time.time()
        return status

    async def read_jobs(self) -> list[JobStatus]:
        """Return the jobs that it lists, or none if this user may not see those."""
        with contextlib.suppress(ApiError):
            if status := await self.read_published():
                return status["jobs"]
        return []

    async def read_leader(self) -> str | None:
        """Return the replica of Giveway that leads, if one does."""
        holder = await self._read_holder()
        return holder if holder and is_our_identity(holder) else None

    async def _read_holder(self) -> str | None:
        """Return who holds the lease, unless it has expired."""
        lease = await self._api.find(f"{lease_path(self.namespace)}/{LEASE}") or {}
        spec = lease.get("spec", {})
        holder: str | None = spec.get("holderIdentity")
        if not holder:
            return holder
        age = time.time() - datetime.fromisoformat(spec["renewTime"]).timestamp()
        return holder if age < spec["leaseDurationSeconds"] + _MAX_CLOCK_SKEW else None

    async def read_calendar(self) -> list[BookingStatus] | None:
        """Return None if no scheduler with a calendar leads, or this user may not see that."""
        with contextlib.suppress(ApiError):
            status = await self.read_published()
            if status and await self.read_leader():
                return status.get("calendar")
        return None

    async def read_estimates(self) -> StartEstimates:
        try:
            published = await StateStore(self._api, self.namespace).read(STATUS)
        except ApiError:
            return StartEstimates()  # This user may read pods, but not the status.
        return msgspec.json.decode(published.get(START_ESTIMATES, "{}"), type=StartEstimates)

    async def waiting_gang_of(self, pod: Pod) -> str | None:
        """Return the gang that has a pod's place in the queue. Only a gang's key has a slash."""
        places = (await self.read_estimates()).of
        place = places.get(key_of(pod.metadata.uid))
        return next((key for key, its in places.items() if its == place and "/" in key), None)

    async def read_start_estimate(self, key: str) -> StartEstimateStatus | None:
        estimates = await self.read_estimates()
        if key not in estimates.of:
            return None
        place, start_at = estimates.of[key]
        report: StartEstimateStatus = {
            "place": place,
            "waiting": estimates.waiting,
            "start_at": start_at,
        }
        if start_at is not None and estimates.rough_from and place >= estimates.rough_from:
            report["rough"] = True
        for like_jobs, places in estimates.like_jobs:
            if place in places:
                report["like_jobs"] = like_jobs
        for verdict, places in estimates.deadlines:
            if place in places:
                report["deadline"] = verdict
        return report


class Shadow:
    """This is what shadow mode last wrote about a cluster."""

    def __init__(self, cluster: Cluster, known: ShadowStatus) -> None:
        self._cluster = cluster
        self._known = known
        self._jobs = {job["id"]: job for job in known["status"]["jobs"]}
        self.dashboard_link = known["dashboard"]

    def status(self) -> SchedulerStatus:
        status = self._known["status"]
        status["server"] |= {"now": time.time(), "leader": None, "shadow": True}
        return status

    def jobs_named(self, job_id: str) -> list[JobStatus]:
        """Return the jobs of a pod, a gang or a workload. Those that wait come first."""
        namespace, name = self._cluster.parse_id(job_id)
        names = [f"{namespace}/{name}", f"{namespace}/{name.removeprefix('pod/')}"]
        if kind := kind_named(namespace):  # As in job/NAME.
            in_namespace = f"{self._cluster.config.namespace}/"
            names.append(in_namespace + (name if kind == "pod" else f"{kind}/{name}"))
        for each in names:
            ids = self._known["names"].get(each, [each])
            if jobs := [self._jobs[found] for found in ids if found in self._jobs]:
                return sorted(jobs, key=lambda job: job["state"] != "waiting")
        raise UserError(
            one_line(f"shadow mode sees no {names[0]} that waits for GPUs or holds them. ")
            + " For jobs that have ended, see 'giveway report --shadow'."
        )

    def why(self, job_id: str) -> JobStory:
        job = self.jobs_named(job_id)[0]
        return {
            **cast(JobStory, job),
            "now": time.time(),
            "decisions": self._known["decisions"].get(job["id"], []),
            "outlook": self._known["outlooks"].get(job["id"]),
            "shadow": True,
        }


def find_shadow(cluster: Cluster) -> Shadow | None:
    """Return this host's shadow mode for a cluster, unless a Giveway really schedules there."""
    found = None
    with contextlib.suppress(PermissionError):  # The state folder may be another user's.
        found = read_json(str(shadow_home(find_home(), cluster.config).status_file))
    if found is None or not found.keys() >= ShadowStatus.__required_keys__:
        return None
    if cluster.call(lambda _: _has_leader(cluster)):
        return None
    known = cast(ShadowStatus, found)
    try:
        require_current(known, time.time())
    except UserError as error:
        cluster.remark_once(f"shadow mode is not shown: {error}")
        return None
    return Shadow(cluster, known)


async def _has_leader(cluster: Cluster) -> bool:
    """Shadow mode's own rights do not reach to the lease."""
    with contextlib.suppress(ApiError):
        return bool(await Published(cluster.session.api, cluster.scheduler_namespace).read_leader())
    return False
