"""This module describes pods as the jobs that the engine should know."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.attempt_counts import AttemptCounts
from giveway._drivers.kubernetes.sync.checkpoint_stats import checkpoints_of, last_save
from giveway._drivers.kubernetes.sync.deadline_notes import take_up_note
from giveway._drivers.kubernetes.sync.devices.holders import holders_for
from giveway._drivers.kubernetes.sync.gating.gates import Gates
from giveway._drivers.kubernetes.sync.pod_info import (
    ClaimInfo,
    PodGroup,
    PodInfo,
    disruptions_of,
    sweep_id_of,
)
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory, would_idle_again
from giveway._kube.stored.restart_record import RestartRecord
from giveway._kube.translate.attributes import JobAttributes, default_attributes
from giveway._kube.translate.devices import as_bound
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.steering import SweepTask
from giveway._kube.translate.workloads.workload import Workload
from giveway._model.claims import ClaimedDevice
from giveway._model.events import Adopted, Stopping, Submitted
from giveway._model.job import Job, Relabelled
from giveway._model.progress import JobProgress
from giveway._model.reasons import Cancelled, Deleted
from giveway._model.resources import Binding, Node, Request, Task
from giveway._policy.schema import Policy
from giveway._service.job_sync import DesiredJob

SNOOZE_COMMAND = "giveway snooze --kubernetes {} 8h"

# The Job controller waits before it replaces a pod, twice as long after each that has failed.
_FIRST_BACKOFF = 10.0
_LONGEST_BACKOFF = 600.0
_MAX_DOUBLINGS = 16


class AbsentPod(NamedTuple):
    """This is a pod that a gang asks a place for, though the pod does not exist."""

    role: str
    task: Task


class PodJob(DesiredJob, frozen=True, kw_only=True):
    """This is a job that is made of pods. A waiting one has all that their records will need."""

    group: PodGroup
    pods: Sequence[PodInfo]
    attributes: JobAttributes
    absent_pods: Sequence[AbsentPod] = ()
    core_size: dict[str, int] | None = None
    """If its pods wait to be the core of a gang, how many pods of each role that core has."""
    task: SweepTask | None = None

    def as_queued(self, now: float) -> "PodJob":
        """Return a waiting job as it is once it has passed its gate."""
        progress = replace(self.progress, waiting_since=now)
        return replace(self, event=Submitted(replace(self.job, submitted_at=now), progress))

    def as_task(self) -> "PodJob":
        """Make this job a task, if its pods say that they are one."""
        task = next(filter(None, (info.steering.task for info in self.pods)), None)
        if task is None:
            return self
        sweep_id = sweep_id_of(self.pods[0].pod.metadata.namespace, task)
        return replace(self.with_job(replace(self.job, sweep_id=sweep_id)), task=task)

    def with_job(self, job: Job) -> "PodJob":
        return replace(self, event=replace(self.event, job=job))


@dataclass
class GroupJobs:
    """This is what a group of pods amounts to at one moment."""

    jobs: list[PodJob] = field(default_factory=list)
    broken_job_ids: list[str] = field(default_factory=list)
    """The jobs that have to stop, since the rest of their gang is gone."""
    recheck_at: list[float] = field(default_factory=list)
    """The moments at which the answer may change, though no pod does."""


@dataclass
class JobBuilder:
    """A builder makes the jobs of one group. A pod on a node that does not exist is in no job."""

    group: PodGroup
    policy: Policy
    nodes: Mapping[str, Node]
    restarts: RestartHistory
    attempts: AttemptCounts
    gates: Gates
    now: float

    def single_pod_job(self, info: PodInfo) -> PodJob | None:
        """Return the job of a pod that is scheduled by itself, if it runs or can be queued."""
        if info.pod.has_ended:
            return None
        if not info.managed or info.is_terminating:
            return self.external_job(info)
        if info.node:
            running = self.running_job(info.pod.id, [info])
            return running.as_task() if running and not info.bound_record.gang else running
        if not info.is_pending or info.why_not_schedulable(self.now) or not info.attributes:
            return None
        restart = self.restarts.for_pod(info)
        if would_idle_again(restart, [info]):
            keep_waiting_as_reclaimed([info])
            return None
        waiting = self.waiting_job(info.pod.id, [info], info.attributes, restart)
        return waiting if info.gang else self.behind_gate(waiting, restart)

    def behind_gate(self, waiting: PodJob, restart: RestartRecord | None) -> PodJob | None:
        """Give a job its gate, its sweep and its count of attempts.

        Pods that join a running gang have none of their own.
        """
        try:
            gate = self.gates.gate_of(waiting.pods, restart, self.now)
        except NotSchedulable as problem:
            for info in waiting.pods:
                info.group_not_schedulable = problem.with_traceback(None)
            return None
        waiting = self._with_earlier_attempts(waiting)
        queued_at = [info.queued_at for info in waiting.pods if info.queued_at is not None]
        if gate:
            waiting = replace(waiting, event=replace(waiting.event, gate=gate))
        elif queued_at:
            waiting = waiting.as_queued(min(queued_at))
        return waiting.as_task()

    def waiting_job(
        self,
        job_id: str,
        pods: Sequence[PodInfo],
        attributes: JobAttributes,
        restart: RestartRecord | None,
        absent_pods: Sequence[AbsentPod] = (),
        core_size: dict[str, int] | None = None,
    ) -> PodJob:
        """Return a job that is as old as its first pod, or as the job that it restarts."""
        attributes = take_up_note(pods, attributes, restart.deadline_note if restart else None)
        progress = _waiting_progress(restart.progress if restart else JobProgress(), pods)
        submitted_at = restart.submitted_at if restart else min(info.created_at for info in pods)
        owner_key = pods[0].owner_key(in_core=core_size is not None) if pods else None
        tasks = [info.task for info in pods] + [absent.task for absent in absent_pods]
        job = _job(job_id, attributes, tasks, submitted_at, owner_key, self._time_to_exit(pods))
        # These will keep it from being evicted, so it must not get GPUs on the promise to leave.
        if any(info.disruption for info in pods):
            job = replace(job, disruption_budgets=tuple(sorted(disruptions_of(pods).items())))
        if attributes.checkpointing.on_notice and self._is_exempt(attributes):
            job = replace(job, preemptible=False)
        if not all(map(_can_claim_elsewhere, pods)):
            job = replace(job, movable=False)
        if not _all_return(pods):
            job = replace(job, requeue=False)
        if attributes.backs_off and not _will_be_suspended(pods, core_size is not None):
            delay = return_delay(attributes, len(pods), progress.after_start().attempts)
            job = replace(job, return_delay=delay)
        return PodJob(
            event=Submitted(job, progress),
            group=self.group,
            pods=pods,
            attributes=attributes,
            absent_pods=absent_pods,
            core_size=core_size,
        )

    def running_job(
        self, job_id: str, pods: Sequence[PodInfo], reserved: Sequence[Binding] = ()
    ) -> PodJob | None:
        """Return the job of managed pods that have nodes. It holds the `reserved` places too."""
        bindings = [
            binding
            for info in pods
            if info.node and info.node in self.nodes
            for binding in _bindings_of(info, info.node)
        ]
        if not bindings:
            return None
        bindings += reserved
        records = [info.bound_record for info in pods]
        first = min(records, key=lambda record: record.started_at)
        attributes = first.attributes
        tasks = [binding.task for binding in bindings]
        exempt = self._is_exempt(attributes)
        leaves_it_open = self.policy.kubernetes.preempt_serving is None
        delay = return_delay(attributes, len(pods), first.progress.attempts)
        unevictable = [info for info in pods if info.no_eviction_until > self.now]
        can_be_evicted = not any(info.refuses_eviction for info in unevictable)
        job = replace(
            _job(
                job_id,
                attributes,
                tasks,
                first.submitted_at,
                first.owner_key,
                self._time_to_exit(pods),
            ),
            preemptible=can_be_evicted and not exempt,
            yields_to_guarantees=can_be_evicted and exempt and leaves_it_open,
            time_limit=None if unevictable else attributes.time_limit,
            disruption_budgets=tuple(sorted(disruptions_of(pods).items())),
            requeue=attributes.requeue and _all_return(pods),
            return_delay=0.0 if _will_be_suspended(pods, first.in_core) else delay,
            fails_others=any(_fails_others(info) for info in pods),
            relabelled=_relabelled(attributes, pods),
        )
        if any(info.claims for info in pods):
            job = replace(
                job,
                movable=job.movable and all(map(_can_claim_elsewhere, pods)),
                stops_with=tuple(sorted(set().union(*map(holders_for, pods)))),
            )
        stopping = next((record.stopping for record in records if record.stopping), None)
        if stopping and isinstance(stopping.reason, Cancelled):
            job = replace(job, deadline=None, escalate_to=None)
        # A record counts failed nominations only in case its kubelet rejects the pod.
        progress = replace(first.progress, failed_nominations=0, checkpoints=checkpoints_of(pods))
        adopted = Adopted(
            job,
            tuple(map(self._as_bound, bindings)),
            first.started_at,
            progress,
            protected=all(record.protected for record in records),
            starving=first.starving,
            stopping=stopping,
        )
        saved = last_save(job_id, pods, progress.checkpoints)
        return PodJob(
            event=adopted, saved=saved, group=self.group, pods=pods, attributes=attributes
        )

    def external_job(self, info: PodInfo) -> PodJob | None:
        """Return the job of a pod that is not ours to stop: another's, or one that is going."""
        node = info.occupied_node
        if not node or node not in self.nodes:
            return None
        pod = info.pod
        attributes = info.record.attributes if info.record else default_attributes(pod, self.policy)
        if attributes.deadline is not None:
            # That has passed to its replacement.
            attributes = replace(attributes, deadline=None, escalate_to=None)
        gone_by = pod.metadata.deletion_timestamp
        bindings = _bindings_of(info, node)
        adopted = Adopted(
            _job(pod.id, attributes, [each.task for each in bindings], info.created_at, None),
            tuple(map(self._as_bound, bindings)),
            info.created_at,
            stopping=Stopping(Deleted(), gone_by.timestamp()) if gone_by else None,
            external=True,
        )
        return PodJob(event=adopted, group=self.group, pods=[info], attributes=attributes)

    def claim_job(self, claim: ClaimInfo) -> PodJob | None:
        """Return the job of a claim that has devices, and no pod to be charged for them."""
        if claim.group is not self.group or claim.node not in self.nodes:
            return None
        attributes = claim.charged_as
        assert attributes, f"{claim.id} counts against nobody"
        binding = _holding(claim.node, Task(0), claim.devices)
        unused_since = claim.unused_since
        adopted = Adopted(
            _job(claim.id, attributes, [binding.task], claim.alone_since, None),
            (binding,),
            claim.alone_since,
            stopping=None if unused_since is None else Stopping(Deleted(), unused_since),
            external=True,
        )
        return PodJob(event=adopted, group=self.group, pods=[], attributes=attributes)

    def _with_earlier_attempts(self, waiting: PodJob) -> PodJob:
        """Only in a job that is the whole of its owner is it known which run a pod follows."""
        in_core = waiting.core_size is not None
        if not (waiting.pods and _will_be_suspended(waiting.pods, in_core)):
            return waiting
        earlier = self.attempts.before(waiting.pods[0], in_core=in_core)
        if earlier <= waiting.progress.attempts:
            return waiting
        progress = replace(waiting.progress, attempts=earlier)
        return replace(waiting, event=replace(waiting.event, progress=progress))

    def _is_exempt(self, attributes: JobAttributes) -> bool:
        return attributes.untiered_service and not self.policy.kubernetes.preempt_serving

    def _time_to_exit(self, pods: Sequence[PodInfo]) -> float:
        """Return how long the slowest of these pods may hold its GPUs after its eviction."""
        asked = max((info.pod.spec.termination_grace_period_seconds for info in pods), default=0)
        return min(asked, self.policy.preemption.longest_grace)

    def _as_bound(self, binding: Binding) -> Binding:
        node = self.nodes.get(binding.node)
        return replace(binding, task=as_bound(binding.task, node)) if node else binding


def keep_waiting(
    pods: Iterable[PodInfo], why: str, reason: PendingReason = PendingReason.WAITING_FOR_GANG
) -> None:
    """Note on pods why their group puts them in no job."""
    not_schedulable = NotSchedulable(reason, why)
    for info in pods:
        info.group_not_schedulable = not_schedulable


def keep_waiting_as_reclaimed(pods: Sequence[PodInfo]) -> None:
    why = (
        "it replaces a pod that was stopped for being idle, and would only idle again. "
        f"To let it start, delete it or run: {SNOOZE_COMMAND.format(pods[0].pod.id)}"
    )
    keep_waiting(pods, why, PendingReason.RECLAIMED)


def return_delay(attributes: JobAttributes, pods: int, attempt: int) -> float:
    """Return how long a job's controller would wait to replace so many pods of this attempt."""
    if not attributes.backs_off:
        return 0.0
    failed_pods = min(pods * attempt, _MAX_DOUBLINGS)
    return min(_FIRST_BACKOFF * 2.0 ** (failed_pods - 1), _LONGEST_BACKOFF)


def _job(
    job_id: str,
    attributes: JobAttributes,
    tasks: Sequence[Task],
    submitted_at: float,
    owner_key: str | None,
    time_to_exit: float = 0,
) -> Job:
    request = Request(
        tuple(tasks), attributes.models, one_per_node=False, topology=attributes.topology
    )
    return Job(
        id=job_id,
        team=attributes.team,
        user=attributes.user,
        tier=attributes.tier,
        request=request,
        submitted_at=submitted_at,
        checkpointing=attributes.checkpointing,
        grace=attributes.grace,
        time_limit=attributes.time_limit,
        interactive=attributes.interactive,
        requeue=attributes.requeue,
        serving=attributes.serving,
        may_preempt=attributes.may_preempt,
        owner_key=owner_key,
        movable=attributes.movable,
        time_to_exit=time_to_exit,
        deadline=attributes.deadline,
        escalate_to=attributes.escalate_to,
    )


def _bindings_of(info: PodInfo, node: str) -> list[Binding]:
    """Return what a pod holds. One with GPUs of a device plugin and of claims needs two."""
    task = info.task
    if not info.claimed or task.claims:
        return [Binding(node, (), task, info.claimed)]
    if info.has_gpus_of_a_plugin and info.pod.spec.resource_claims:
        return [Binding(node, (), task), _holding(node, Task(0), info.claimed)]
    return [_holding(node, task, info.claimed)]


def _holding(node: str, task: Task, claimed: tuple[ClaimedDevice, ...]) -> Binding:
    """The engine finds the exact size. This is for those who look only at the job's request."""
    if shares := [device.share for device in claimed if device.gpu]:
        task = task if task.devices else replace(task, devices=len(shares), share=min(shares))
    return Binding(node, (), task, claimed)


def _can_claim_elsewhere(info: PodInfo) -> bool:
    """Say whether the engine knows which devices the pod's replacement would ask for."""
    entries = info.pod.spec.resource_claims
    return not entries or (
        info.task.claims is not None and not any(each.resource_claim_name for each in entries)
    )


def _waiting_progress(inherited: JobProgress, pods: Sequence[PodInfo]) -> JobProgress:
    """Add what pending pods show: it has waited since the last came, and binds may have failed."""
    failures = [(inherited.failed_nominations, inherited.nomination_failed_at)]
    for info in pods:
        if info.bind_failure:
            failures.append((info.bind_failure.count, info.bind_failure.at))
    count, failed_at = max(failures)
    return replace(
        inherited,
        waiting_since=max((info.created_at for info in pods), default=None),
        failed_nominations=count,
        nomination_failed_at=failed_at,
    )


def _will_be_suspended(pods: Sequence[PodInfo], in_core: bool) -> bool:
    """Say whether a stop suspends these pods' owner. A gang's extra pod is evicted by itself."""
    return all(
        info.workload and info.workload.suspends and (in_core or not info.gang) for info in pods
    )


def _all_return(pods: Sequence[PodInfo]) -> bool:
    return all(info.workload is None or _returns(info, info.workload) for info in pods)


def _returns(info: PodInfo, workload: Workload) -> bool:
    return workload.returns and not (info.owner and info.steering.ends_at_preemption)


def _fails_others(info: PodInfo) -> bool:
    return info.workload is not None and info.workload.fails_others and not info.gang


def _relabelled(at_start: JobAttributes, pods: Sequence[PodInfo]) -> Relabelled | None:
    """Return the new labels of a job that has been made a service, or given another tier."""
    was_service = at_start.serving and not at_start.interactive
    for current in (info.attributes for info in pods if info.attributes):
        is_service = current.serving and not current.interactive
        has_new_tier = current.has_explicit_tier and current.tier != at_start.tier
        if (is_service and not was_service) or has_new_tier:
            return Relabelled(current.tier, is_service)
    return None
