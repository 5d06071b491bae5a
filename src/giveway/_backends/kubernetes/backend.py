"""This module is the Backend of a cluster. It hands each request to the module for it."""

import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.cluster import Cluster, refuse
from giveway._backends.kubernetes.drains import Drains
from giveway._backends.kubernetes.names import Name
from giveway._backends.kubernetes.published import NO_SCHEDULER, Published
from giveway._backends.kubernetes.stories import Stories
from giveway._backends.kubernetes.submitting.submission import Submission
from giveway._backends.protocol import (
    AttemptOutput,
    DrainSpec,
    DrainTargets,
    JobChanges,
    Remark,
    SnoozeResult,
    StopResult,
    UsageQuery,
)
from giveway._kube.client.api import Api
from giveway._kube.stored.state_store import TOKEN, StateStore
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._protocol.status import (
    DrainResult,
    DryRunPlan,
    JobFilter,
    JobStatus,
    JobStory,
    RepeatStatus,
    SchedulerStatus,
)


class KubernetesBackend:
    """This is the Backend for a Giveway that runs in `namespace` of a cluster.

    A job's id is POD, NAMESPACE/POD, or a gang's id as `status` shows it. `why` also takes a
    workload's name in a pod's place, with or without its kind, as in NAMESPACE/job/NAME.
    """

    how_to_submit = f"A pod opts in with: schedulerName: {SCHEDULER_NAME}"

    def __init__(
        self, kubeconfig: Path | None, context: str | None, namespace: str | None, remark: Remark
    ) -> None:
        self._cluster = Cluster(kubeconfig, context, namespace, remark)

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
    ) -> SchedulerStatus:
        """The scheduler publishes no job that has ended, so `all_jobs` adds none."""
        if job_ids or wanted:
            refuse("list only some jobs", "Use --json, or ask 'giveway why'")
        return self._cluster.call(
            lambda api: Published(api, self._cluster.scheduler_namespace).read_status()
        )

    def why(self, job_id: str) -> JobStory:
        return Stories(self._cluster).why(job_id)

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        """Annotate the pod. The scheduler then caps the time by its policy."""
        pod_name = self._cluster.parse_id(job_id)
        if pod_name.is_gang:
            raise UserError(f"{job_id} is a gang. Name one of its pods, which snoozes all of them.")
        until = datetime.fromtimestamp(math.ceil(time.time() + seconds), UTC)
        annotations = {f"{PREFIX}snooze-until": until.strftime("%Y-%m-%dT%H:%M:%SZ")}

        async def annotate(api: Api) -> None:
            if await api.find(pod_name.path) is None:
                raise _no_such_pod(pod_name)
            await api.patch(pod_name.path, {"metadata": {"annotations": annotations}})

        self._cluster.call(annotate, may_write=True)
        return {"subject": f"pod {pod_name}", "seconds": seconds, "is_confirmed": False}

    def drain(self, spec: DrainSpec) -> DrainResult:
        return Drains(self._cluster).drain(spec)

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        return Drains(self._cluster).undo_drains(targets)

    def undo_drain_named(self, name: str) -> DrainResult:
        return Drains(self._cluster).undo_drain_named(name)

    def dashboard_link(self) -> str:
        server = self.status()["server"]
        leader = server["leader"]
        if not leader:
            raise UserError("no scheduler is leading, so there is no dashboard.", NO_SCHEDULER)
        secret = self._cluster.call(
            lambda api: StateStore(api, self._cluster.scheduler_namespace).secret()
        )
        url = urlsplit(server["dashboard"])
        if url.hostname == "127.0.0.1":
            pod, _, _ = leader.rpartition("_")
            namespace = self._cluster.scheduler_namespace
            forward = f"kubectl port-forward --namespace {namespace} pod/{pod} {url.port}"
            self._cluster.remark(f"if the scheduler is in a pod, first run: {forward}")
        return f"{server['dashboard']}/?token={secret.get(TOKEN, b'').decode()}"

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        return None

    def ledger_address(self) -> str:
        """Return the file that `serve --kubernetes` keeps, if it runs on this host."""
        return str(find_home().cluster_ledger)

    def mig_apply_command(self, node: str, config: str) -> str:
        return f"kubectl label node {node} nvidia.com/mig.config={config} --overwrite"

    def submit(self, spec: JobSpec) -> JobStatus:
        job_id = Submission(self._cluster, spec).submit()
        try:
            return next(self.watch(job_id))
        except UserError:
            # The job exists, and whoever saw an error here would submit it again.
            unknown = {"attempts": 0, "ended_at": None, "exit_code": None}
            return cast(JobStatus, {"id": job_id, "state": "waiting", "reason": None} | unknown)

    def dry_run(self, spec: JobSpec) -> DryRunPlan:
        return Submission(self._cluster, spec).dry_run()

    def manifest(self, spec: JobSpec) -> str:
        return Submission(self._cluster, spec).manifest()

    def stop(self) -> StopResult:
        refuse("stop the scheduler", "Scale its Deployment to 0")

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        refuse("follow a job", "Use 'kubectl wait' or 'kubectl logs'")

    def open_output(self, job_id: str, attempt: int) -> AttemptOutput:
        refuse("read a job's output", "Use 'kubectl logs'")

    def attach(self, job_id: str) -> bool:
        refuse("attach to a job", "Use 'kubectl attach'")

    def cancel(self, job_id: str) -> JobStatus:
        refuse("cancel a job", "Use 'kubectl delete'")

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        refuse("choose jobs by a filter", "Use kubectl's selectors")

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        refuse("hold or release a job", "Suspend or resume its workload with kubectl")

    def requeue(self, job_id: str) -> JobStatus:
        refuse("requeue a job", "Delete its pod, and its owner makes another")

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        refuse("rerun a job", "Create its workload again")

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        refuse("resume a job", "Create its workload again")

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        refuse("change a job", "Change its workload with kubectl")


def _no_such_pod(pod_name: Name) -> UserError:
    return UserError(f"there is no pod {pod_name}. Write NAMESPACE/POD.")
