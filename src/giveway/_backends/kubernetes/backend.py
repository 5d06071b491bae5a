"""This module is the Backend of a cluster. It hands each request to the module for it."""

from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.changing.changes import Change
from giveway._backends.kubernetes.changing.mig_layouts import request_changes
from giveway._backends.kubernetes.changing.repeats import Repetition
from giveway._backends.kubernetes.changing.snoozing import snooze
from giveway._backends.kubernetes.cluster import Cluster, refuse
from giveway._backends.kubernetes.drains import Drains
from giveway._backends.kubernetes.job_stories import story_of
from giveway._backends.kubernetes.listing import Listing
from giveway._backends.kubernetes.logs.output import Outputs
from giveway._backends.kubernetes.published import NO_SCHEDULER, Published, find_shadow
from giveway._backends.kubernetes.submitting.submission import Submission
from giveway._backends.kubernetes.watching import Watcher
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
from giveway._kube.stored.state_store import DEFAULT_NAMESPACE, TOKEN, StateStore
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._model.mig_changes import MigChange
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

T = TypeVar("T")


class KubernetesBackend:
    """This is the Backend for a Giveway that runs in `namespace` of a cluster.

    A job's id is NAME or NAMESPACE/NAME, of a Job, a sweep, a pod or another workload. It may have
    its kind, as in NAMESPACE/job/NAME. `why` also takes a gang's id, as `status` shows it.
    """

    how_to_submit = f"A pod opts in with: schedulerName: {SCHEDULER_NAME}"

    def __init__(
        self,
        kubeconfig: Path | None,
        context: str | None,
        namespace: str | None,
        remark: Remark,
        job_namespace: str | None = None,
    ) -> None:
        self._cluster = Cluster(kubeconfig, context, namespace, remark, job_namespace)
        self._watcher = Watcher(self._cluster)
        self._outputs = Outputs(self._cluster, self._watcher)
        self._namespace_is_checked = self._cluster.scheduler_namespace == DEFAULT_NAMESPACE

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
        most_waiting: int | None = None,
    ) -> SchedulerStatus:
        listing = Listing(self._cluster)
        if shadow := find_shadow(self._cluster):
            named = [job for job_id in job_ids for job in shadow.jobs_named(job_id)]
            return listing.narrowed(shadow.status(), named, wanted or {})
        return self._cluster.call(lambda _: listing.status(all_jobs, job_ids, wanted or {}))

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        self._check_namespace()
        return self._cluster.session.run(Listing(self._cluster).select(job_ids, wanted))

    def in_order_of_submission(self, job_ids: Sequence[str]) -> list[str]:
        if len(job_ids) < 2:
            return list(job_ids)
        return self._cluster.session.run(Listing(self._cluster).in_order(job_ids))

    def user_name(self) -> str:
        return self._cluster.user_name()

    def why(self, job_id: str) -> JobStory:
        if shadow := find_shadow(self._cluster):
            return shadow.why(job_id)
        self._check_namespace()
        watch = self._watcher.following(job_id)
        return self._cluster.call(lambda _: story_of(self._cluster, job_id, watch))

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        if known is None:
            self._check_namespace()
        return self._watcher.watch(job_id, for_output, known)

    def open_output(
        self, job_id: str, attempt: int, *, with_outcome: bool = False
    ) -> AttemptOutput:
        return self._outputs.open(job_id, attempt, with_outcome=with_outcome)

    def attach(self, job_id: str) -> bool:
        refuse("attach to a job", "Use 'kubectl attach'")

    def cancel(self, job_id: str) -> JobStatus:
        return self._carry_out(self._change(job_id).cancel())

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        return self._carry_out(self._change(job_id).hold(held=held))

    def requeue(self, job_id: str) -> JobStatus:
        return self._carry_out(self._change(job_id).requeue())

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        return self._carry_out(self._change(job_id).update(changes))

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        self._check_namespace()
        repetition = Repetition(
            self._cluster, from_checkpoint=False, only_failed=only_failed, time_limit=time_limit
        )
        return self._carry_out(repetition.carry_out(job_id))

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        self._check_namespace()
        repetition = Repetition(self._cluster, from_checkpoint=True, time_limit=time_limit)
        return self._carry_out(repetition.carry_out(job_id))

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        return self._cluster.call(lambda _: snooze(self._cluster, job_id, seconds))

    def drain(self, spec: DrainSpec) -> DrainResult:
        return Drains(self._cluster).drain(spec)

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        return Drains(self._cluster).undo_drains(targets)

    def undo_drain_named(self, name: str) -> DrainResult:
        return Drains(self._cluster).undo_drain_named(name)

    def dashboard_link(self) -> str:
        if shadow := find_shadow(self._cluster):
            return shadow.dashboard_link
        published = Published(self._cluster.session.api, self._cluster.scheduler_namespace)
        server = self._cluster.call(lambda _: published.read_status())["server"]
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

    def change_mig_layouts(self, changes: Sequence[MigChange]) -> None:
        user = self._cluster.user_name()
        self._cluster.call(lambda api: request_changes(api, changes, user))

    def mig_apply_command(self, node: str, config: str) -> str:
        return f"kubectl label node {node} nvidia.com/mig.config={config} --overwrite"

    def submit(self, spec: JobSpec) -> JobStatus:
        job_id = Submission(self._cluster, spec).submit()
        self._namespace_is_checked = True
        try:
            return next(self.watch(job_id))
        except UserError:
            # The job exists, and whoever saw an error here would submit it again.
            unknown = {"attempts": 0, "ended_at": None, "exit_code": None}
            return cast(JobStatus, {"id": job_id, "state": "waiting", "reason": None} | unknown)

    def hand_over_terminal(self, spec: JobSpec) -> None:
        return None

    def dry_run(self, spec: JobSpec) -> DryRunPlan:
        return Submission(self._cluster, spec).dry_run()

    def manifest(self, spec: JobSpec) -> str:
        return Submission(self._cluster, spec).manifest()

    def stop(self) -> StopResult:
        refuse("stop the scheduler", "Scale its Deployment to 0")

    def _change(self, job_id: str) -> Change:
        self._check_namespace()
        return Change(self._cluster, job_id, self._cluster.user_name())

    def _check_namespace(self) -> None:
        if self._namespace_is_checked:
            return
        cluster = self._cluster
        published = Published(cluster.session.api, cluster.scheduler_namespace)
        if doubt := cluster.call(lambda _: published.check_namespace(cluster.config.namespace)):
            cluster.remark(f"warning: {doubt}")
        self._namespace_is_checked = True

    def _carry_out(self, change: Awaitable[T]) -> T:
        self._watcher.forget()
        return self._cluster.session.run(change)
