"""This module builds a Fleet from a Kubernetes cluster's objects."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from giveway._audit.fleet import (
    SETTLING_TIME,
    Allocation,
    Fleet,
    FleetNode,
    PendingJob,
    Rank,
    RunningJob,
    is_snapshot,
)
from giveway._audit.readers.claims import ClusterClaims, allocations_of
from giveway._audit.readers.cluster_doubts import ClusterDoubts
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._audit.readers.nodes import read_nodes
from giveway._audit.readers.pods import PodDescription, describe_pod, not_running_reason
from giveway._audit.readers.quotas import quotas_by_namespace, quotas_of
from giveway._audit.readers.telemetry_doubts import doubts_about_telemetry
from giveway._kube.client.informer import Lister
from giveway._kube.objects.batch import JOBS_WITH_TEMPLATES, JobWithTemplate
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import NODES, PODS
from giveway._kube.objects.kueue import GROUP, QUEUE_NAME_LABEL
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.cards import (
    cards_in,
    share_under_hami,
)
from giveway._kube.translate.constraints import constraints_of
from giveway._kube.translate.devices import NVIDIA_GPU, as_bound, is_gpu
from giveway._kube.translate.dra.holdings import claim_names_of
from giveway._kube.translate.resources import gpus_in, requests_of, task_of
from giveway._kube.translate.workloads.gang_keys import GANG
from giveway._model.constraints import Constraints
from giveway._model.resources import UNPARTITIONED, WHOLE, Task
from giveway._policy.schema import Policy
from giveway._sources.telemetry.attribution import (
    Attribution,
    PodDevices,
    devices_of_pod,
    usage_together,
)
from giveway._sources.telemetry.series import Telemetry

_MAX_PODS_PER_JOB = 10_000
_BLOCKED_BY_KUEUE = "its queue in Kueue"


class _JobPod(NamedTuple):
    """This is one of a job's pods, with what it requests."""

    pod: Pod
    task: Task
    description: PodDescription


def fleet_of_cluster(
    objects: ClusterObjects, policy: Policy, telemetry: Telemetry | None, *, title: str, at: float
) -> Fleet:
    return _ClusterReader(objects, policy, at).read(title, telemetry)


class _ClusterReader:
    """This turns a cluster's pods into running and pending jobs. It is used once."""

    def __init__(self, objects: ClusterObjects, policy: Policy, at: float) -> None:
        self._objects = objects
        self._policy = policy
        self._at = at
        self._lister = Lister(objects.cache)
        self._pods = [pod for pod in objects.all(PODS) if not pod.has_ended]
        self._claims = ClusterClaims(objects, self._pods, self._rank_of)
        self._notes: list[str] = []
        self._nodes = read_nodes(objects, self._pods, self._claims, self._notes)
        self._holders_of_whole_gpus: dict[str, list[PodDevices]] = {}

    def _rank_of(self, pod: Pod) -> Rank:
        return describe_pod(pod, self._lister, self._policy).rank

    def read(self, title: str, telemetry: Telemetry | None) -> Fleet:
        node_of_pod = {pod.id: pod.spec.node_name for pod in self._pods if pod.spec.node_name}
        attribution = Attribution(telemetry or Telemetry([]), self._nodes, node_of_pod)

        # A gang that is partly bound is both a running job and a pending one.
        running = []
        pending = []
        for pods in self._allocate_and_group_pods():
            if running_job := self._running_job(pods, attribution):
                running.append(running_job)
            if pending_job := self._pending_job(pods):
                pending.append(pending_job)
        running += self._claims_without_pods(attribution)
        pending += self._jobs_without_pods()

        doubts = ClusterDoubts(self._objects, self._pods, self._nodes, self._claims)
        # Count on no GPU of a node where pods hold an unknown number of them.
        for name in doubts.nodes_with_unlisted_claims() & self._nodes.keys():
            self._nodes[name].is_down = True
        self._notes += doubts.notes_on_missing_objects()
        if telemetry:
            self._notes += telemetry.all_warnings()
        self._notes += attribution.warnings()
        return Fleet(
            title=title,
            at=self._at,
            gpus=self._gpus_by_model(),
            running=running,
            pending=pending,
            spans=attribution.spans,
            nodes=[node for node in self._nodes.values() if node.device_sizes],
            quotas=quotas_of(self._objects, self._policy, running),
            notes=self._notes,
            doubts=[
                *doubts.find(attribution, self._holders_of_whole_gpus, pending),
                *doubts_about_telemetry(telemetry),
            ],
        )

    def _gpus_by_model(self) -> dict[str, int]:
        gpus = Counter[str]()
        for node in self._nodes.values():
            devices = node.node.devices
            for model in dict.fromkeys(device.model for device in devices):
                gpus[model] += round(cards_in(d for d in devices if d.model == model) * WHOLE)
        return {model: amount for model, amount in gpus.items() if amount > 0}

    def _allocate_and_group_pods(self) -> list[list[_JobPod]]:
        """Take each bound pod's requests from its node, and return the pods of each job."""
        jobs: dict[str, list[_JobPod]] = {}
        for pod in self._pods:
            task = self._task_of(pod)
            node = self._nodes.get(pod.spec.node_name)
            if node:
                node.allocate(task)

            is_terminating = pod.metadata.deletion_timestamp is not None
            if is_terminating:
                is_relevant = bool(node and (task.devices or claim_names_of(pod)))
            else:
                # A pod with no GPU may be a gang's launcher, if it has any label or annotation.
                is_relevant = bool(task.devices or not pod.spec.node_name or pod.metadata.keys)
                is_relevant = is_relevant or bool(claim_names_of(pod))
            if not is_relevant:
                continue
            description = describe_pod(pod, self._lister, self._policy)
            if is_terminating:
                description = description._replace(
                    job_id=pod.id, min_size=None
                )  # It left its gang.
            jobs.setdefault(description.job_id, []).append(_JobPod(pod, task, description))
        return list(jobs.values())

    def _task_of(self, pod: Pod) -> Task:
        """Return what a pod needs, or what it holds beside the GPUs of its claims."""
        requests = requests_of(pod)
        if self._claims.stands_for_its_requests(pod):
            for resource in gpus_in(requests):
                del requests[resource]
        if self._waits_by_claim(pod) and (cards := self._claims.cards_wanted_by(pod)):
            requests[NVIDIA_GPU] = cards * WHOLE
        constraints = Constraints()
        if not pod.spec.node_name and gpus_in(requests):
            # Of a pending pod's constraints, an audit considers only selectors and tolerations.
            constraints = Constraints(nodes=constraints_of(pod, self._lister, (), ()).nodes)
        return task_of(requests, constraints, {}, None)

    def _waits_by_claim(self, pod: Pod) -> bool:
        if pod.spec.node_name or not pod.spec.resource_claims or gpus_in(requests_of(pod)):
            return False
        return self._claims.cards_wanted_by(pod) != 0

    def _running_job(self, pods: list[_JobPod], attribution: Attribution) -> RunningJob | None:
        """Return the part of a job that holds GPUs, if any does."""
        allocations: list[Allocation] = []
        start_times = []
        usages = []
        reasons = []
        for pod, task, _ in pods:
            node = self._nodes.get(pod.spec.node_name)
            claimed = self._claims.usable_by(pod)
            if not node or not node.device_sizes or not (task.devices or claimed):
                continue
            started_at = pod.bound_at or _created_at(pod.metadata, default=0)
            start_times.append(started_at)
            since = 0 if is_snapshot(attribution.spans) else started_at
            by_claims = allocations_of(self._claims.charged_to(pod), node)
            if task.devices:
                allocation, devices = self._from_plugin(pod, task, node)
                allocations.append(allocation)
                usages.append(attribution.usage_of_pod(devices, since))
            elif by_claims:
                # Whoever preempts the pod gets its CPUs and memory too.
                extended = (*task.extended, *by_claims[0].task.extended)
                by_claims[0] = by_claims[0]._replace(task=replace(task, extended=extended))
            allocations += by_claims
            usages += [attribution.usage_of_claimed(each, since) for each in claimed]
            sharers = [pod, *self._claims.sharing_with(pod)]
            reasons += [not_running_reason(each, self._objects, self._at) for each in sharers]
        if not allocations:
            return None

        description = _most_important(pods)
        needed = min(description.min_size or len(pods), len(pods))
        bound_pods = sum(1 for member in pods if member.pod.spec.node_name)
        return RunningJob(
            id=description.job_id,
            team=description.team,
            started_at=max(start_times),
            allocations=allocations,
            usage=usage_together(usages),
            tier=description.tier,
            rank=description.rank,
            interactive=description.interactive,
            serving=description.serving,
            not_running_reason=reasons[0] if all(reasons) else None,
            missing_pods=max(0, needed - bound_pods),
        )

    def _from_plugin(self, pod: Pod, task: Task, node: FleetNode) -> tuple[Allocation, PodDevices]:
        """Return what a pod has of a device plugin's GPUs."""
        bound = as_bound(task, node.node)
        allocation = _allocation_of(task, bound, node)
        kube_node = self._objects.cache.get(NODES, "", node.name)
        if kube_node and (share := share_under_hami(pod, kube_node)):
            allocation = allocation._replace(gpus=share)
        devices = devices_of_pod(pod.id, node.node, bound)
        if bound.slice == UNPARTITIONED:
            self._holders_of_whole_gpus.setdefault(node.name, []).append(devices)
        return allocation, devices

    def _claims_without_pods(self, attribution: Attribution) -> Iterator[RunningJob]:
        """Yield a job for each claim that has GPUs, though no pod on a node uses it."""
        for claim, claimed in self._claims.without_pods():
            node = self._nodes.get(self._claims.inventory.node_of(claim))
            if not node or not node.device_sizes:
                continue
            meta = claim.metadata
            allocation = claim.status.allocation
            allocated_at = allocation.allocation_timestamp if allocation else None
            since = allocated_at.timestamp() if allocated_at else _created_at(meta, self._at)
            reason = None
            # A reserved claim's pod may be about to start, or may have just ended.
            if not claim.status.reserved_for and self._at - since >= SETTLING_TIME:
                reason = "It is a ResourceClaim that is allocated, and that no pod uses"
            measured = self._claims.to_measure(claimed)
            yield RunningJob(
                id=f"{meta.namespace}/claim/{meta.name}",
                team=default_attributes(Pod(meta), self._policy).team,
                started_at=since,
                allocations=allocations_of(claimed, node),
                usage=usage_together(map(attribution.usage_of_claimed, measured)),
                not_running_reason=reason,
                has_pods=False,
            )

    def _pending_job(self, pods: list[_JobPod]) -> PendingJob | None:
        """Return the part of a job that waits for GPUs or for quota, if any does."""
        waiting = [
            member
            for member in pods
            if not member.pod.spec.node_name
            and (member.task.devices or self._waits_by_claim(member.pod))
        ]
        if not waiting:
            return None
        first = waiting[0].pod
        gates = first.spec.scheduling_gates
        scheduled = first.condition("PodScheduled")
        reason = scheduled.reason if scheduled else ""

        blocked_by = None
        if any(gate.name.startswith(f"{GROUP}/") for gate in gates):
            blocked_by = _BLOCKED_BY_KUEUE
        elif gates or reason == "Reclaimed":
            return None  # Free GPUs would not start it.
        elif reason == "HeldByPolicy":
            blocked_by = "its team's limit"
        description = _most_important(pods)
        tasks = [member.task for member in waiting]
        return PendingJob(
            id=description.job_id,
            team=description.team,
            submitted_at=_created_at(first.metadata, default=self._at),
            tasks=tasks if all(task.devices for task in tasks) else [],
            tier=description.tier,
            rank=description.rank,
            models=description.models,
            blocked_by=blocked_by,
            by_claim=self._waits_by_claim(first),
        )

    def _jobs_without_pods(self) -> Iterator[PendingJob]:
        """Yield the Jobs whose pods do not exist, because Kueue or a ResourceQuota blocks them."""
        quotas = quotas_by_namespace(self._objects, self._policy)
        for job in self._objects.all(JOBS_WITH_TEMPLATES):
            meta = job.metadata
            missing_pods = job.spec.wanted_pods(job.status.succeeded) - job.status.active
            if job.status.has_finished or missing_pods <= 0:
                continue
            is_in_kueue = job.spec.suspend and QUEUE_NAME_LABEL in meta.labels
            is_under_quota = not job.spec.suspend and meta.namespace in quotas
            if not is_in_kueue and not is_under_quota:
                continue
            pod = _pod_from_template(job)
            task = self._task_of(pod)
            if not task.devices or (is_under_quota and task.gpus <= quotas[meta.namespace].unused):
                continue

            description = describe_pod(pod, self._lister, self._policy)
            keys = meta.keys | pod.metadata.keys
            declares_gang = description.job_id != pod.id or keys.get(GANG) == "true"
            yield PendingJob(
                id=f"{meta.namespace}/job/{meta.name}",
                team=description.team,
                submitted_at=_created_at(meta, default=self._at),
                tasks=[task] * min(missing_pods, _MAX_PODS_PER_JOB),
                tier=description.tier,
                rank=description.rank,
                models=description.models,
                blocked_by=_BLOCKED_BY_KUEUE if is_in_kueue else "its namespace's ResourceQuota",
                is_gang=is_in_kueue or declares_gang,  # Kueue admits a Job whole.
                by_claim=self._waits_by_claim(pod),
            )


def _allocation_of(task: Task, bound: Task, node: FleetNode) -> Allocation:
    """Return a pod's allocation, from its task as requested and as bound."""
    memories = (device.memory for device in node.node.devices if device.slice == bound.slice)
    requested_resources = (name for name, _ in task.extended if is_gpu(name))
    return Allocation(
        model=node.model,
        devices=bound.devices,
        gpus=bound.gpus,
        memory=next(memories, 0),
        node=node.name,
        resource=bound.slice.resource or next(requested_resources),
        task=task,
    )


def _most_important(pods: list[_JobPod]) -> PodDescription:
    return min(pods, key=lambda member: member.description.rank).description


def _pod_from_template(job: JobWithTemplate) -> Pod:
    template = job.spec.template
    meta = replace(template.metadata, name=job.metadata.name, namespace=job.metadata.namespace)
    return Pod(meta, template.spec)


def _created_at(meta: ObjectMeta, default: float) -> float:
    return meta.creation_timestamp.timestamp() if meta.creation_timestamp else default
