"""This module finds the waste that pending jobs reveal: GPUs that they could use, but do not get.

A free GPU that no job is waiting for is not counted.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from giveway._audit.findings.finding import Finding, FindingKind, UncountedGpus, first_few
from giveway._audit.fleet import Allocation, Fleet, FleetNode, PendingJob, RunningJob, binding_of
from giveway._engine import Resources
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.resources import CORDON
from giveway._model.constraints import selects
from giveway._model.gpu_models import models_named
from giveway._model.resources import WHOLE, Task, show_gpus
from giveway._protocol.units import count_of, show_duration

_Placement = list[tuple[FleetNode, Task]]


class _GpuRequest(NamedTuple):
    """This is how many devices a task requests, and by which resource."""

    resource: str
    devices: int


class _Victim(NamedTuple):
    """These are some devices of a running job that a more important job could take."""

    job: RunningJob
    allocation: Allocation
    devices: int


class PendingJobAudit:
    """This tries to place each pending job, the most important first, and says why it waits.

    A job keeps the free GPUs that it is given, so that no GPU is counted twice. They are taken from
    the fleet's nodes, so a fleet can be audited only once.
    """

    def __init__(self, fleet: Fleet, uncounted: UncountedGpus) -> None:
        self._fleet = fleet
        self._uncounted = uncounted
        self._nodes = [node for node in fleet.nodes if not node.is_down]
        self._nodes_with_free_gpus = [node for node in self._nodes if node.free_gpus]
        self._unused_quota = {quota: quota.unused for quota in fleet.quotas}
        self._waiting_teams = {job.team for job in fleet.pending}
        self._worst_running_rank = max((job.rank for job in fleet.running), default=None)

        # By node name, the least important first.
        self._allocations: dict[str, list[tuple[RunningJob, Allocation]]] = {}
        for job in sorted(fleet.running, key=lambda job: job.rank, reverse=True):
            for allocation in job.allocations:
                self._allocations.setdefault(allocation.node, []).append((job, allocation))
        # The devices that earlier findings would preempt, by the `id` of their allocation, since
        # two pods' allocations can be equal.
        self._preempted = Counter[int]()

    def findings(self) -> Iterator[Finding]:
        # If a job neither fits nor yields a finding, nor will a later one that is just like it.
        unplaceable: set[Hashable] = set()
        for job in sorted(self._fleet.pending, key=lambda job: (job.rank, job.submitted_at)):
            asks = (tuple(job.tasks), job.models, job.is_gang, job.by_claim)
            signature = (asks, job.rank, job.blocked_by)
            if signature in unplaceable or not job.tasks:
                continue
            finding = None
            placement = self._place_on_free_gpus(job)
            if placement:
                self._allocate(placement)
                finding = self._idle_quota(job, placement)
            elif not job.blocked_by:
                finding = self._reserved(job) or self._fragmented(job) or self._inverted(job)
            if finding:
                yield finding
            elif not placement:
                unplaceable.add(signature)

    def _idle_quota(self, job: PendingJob, placement: _Placement) -> Finding | None:
        """Find a job that fits, but is blocked by its quota while another team's is unused."""
        if not job.blocked_by:
            return None
        lenders = [
            quota
            for quota, unused in self._unused_quota.items()
            if unused > 0 and quota.team not in self._waiting_teams
        ]
        if not lenders:
            return None

        borrowed = Counter[str]()
        descriptions = []
        for model, wanted in _gpus_in(placement).items():
            for quota in lenders:
                amount = min(wanted - borrowed[model], self._unused_quota[quota])
                if amount:
                    self._unused_quota[quota] -= amount
                    borrowed[model] += amount
                    descriptions.append(
                        f"{quota.team} uses {quota.used / WHOLE:g} of its {show_gpus(quota.limit)}"
                    )
        evidence = (
            f"{self._describe_wait(job)}, blocked by {job.blocked_by}. "
            f"GPUs are free, and {first_few(descriptions)}."
        )
        advice = (
            "Let teams borrow unused quota until its owner needs it, as Giveway's guarantees do."
        )
        return Finding(FindingKind.IDLE_QUOTA, job.id, job.team, borrowed, evidence, advice)

    def _reserved(self, job: PendingJob) -> Finding | None:
        """Find a job that would fit but for taints."""
        placement = self._place_on_free_gpus(job, ignore_taints=True)
        tainted: list[FleetNode] = []
        taints: list[str] = []
        for node, task in placement:
            if refusal := node.refusal(task):
                tainted.append(node)
                taints.append(refusal)
        if not tainted:
            return None

        free_gpus = sum(node.free_gpus for node in set(tainted))
        evidence = (
            f"{self._describe_wait(job)}. It could use the {show_gpus(free_gpus)} free on "
            f"{first_few(node.name for node in tainted)}, but for {first_few(taints)}."
        )
        if set(taints) == {f"taint {CORDON.key}"}:
            advice = "Uncordon the nodes if their maintenance is over, or release them."
        else:
            advice = "Open the pool to preemptible jobs, and protect its owner with a guarantee."
        self._allocate(placement)
        gpus = _gpus_in(placement)
        return Finding(FindingKind.RESERVED, job.id, job.team, gpus, evidence, advice)

    def _fragmented(self, job: PendingJob) -> Finding | None:
        """Find a job for which enough GPUs are free, but not in the right places."""
        largest = max(job.tasks, key=_device_count)
        resource, per_node = _request_of(largest)
        requests = map(_request_of, job.tasks)
        wanted = sum(request.devices for request in requests if request.resource == resource)
        nodes = self._fragmented_nodes(job, largest, wanted)
        if not nodes:
            return None

        nodes.sort(key=lambda node: -node.free_devices(resource))
        free = sum(node.free_devices(resource) for node in nodes)
        most_on_one_node = nodes[0].free_devices(resource)
        if most_on_one_node < per_node:
            obstacle = f"at most {most_on_one_node} on any one node"
        else:
            obstacle = (
                f"with too little {nodes[0].free.insufficient(largest) or 'room'} beside them"
            )
        evidence = (
            f"{self._describe_wait(job)}. "
            f"{free} are free on {count_of(len(nodes), 'node')}, but {obstacle}."
        )
        advice = "Pack small jobs together, and move some to clear a node, as Giveway does."

        stranded: _Placement = []
        for node in nodes:
            count = min(wanted, node.free_devices(resource))
            if count:
                stranded.append((node, Task(count, extended=((resource, count),))))
                wanted -= count
        self._allocate(stranded)
        gpus = _gpus_in(stranded)
        return Finding(FindingKind.FRAGMENTED, job.id, job.team, gpus, evidence, advice)

    def _fragmented_nodes(self, job: PendingJob, largest: Task, wanted: int) -> list[FleetNode]:
        """Return nodes that have enough free devices of one type, if packing could fit the job."""
        resource = _request_of(largest).resource

        def device_type(node: FleetNode) -> tuple[str, int | None]:
            return node.model, node.device_sizes.get(resource)

        pools: dict[tuple[str, int | None], list[FleetNode]] = {}
        for node in self._suitable(job, self._nodes_with_free_gpus):
            if node.free_devices(resource) and not node.refusal(largest):
                pools.setdefault(device_type(node), []).append(node)
        for pool_type, nodes in pools.items():
            if sum(node.free_devices(resource) for node in nodes) < wanted:
                continue
            if_empty = {
                node: Resources.of(node.node)
                for node in self._nodes
                if device_type(node) == pool_type and node.serves(job)
            }
            if _first_fit(job, if_empty):
                return nodes
        return []

    def _inverted(self, job: PendingJob) -> Finding | None:
        """Find a job that would fit if less important jobs were preempted."""
        if self._worst_running_rank is None or job.rank >= self._worst_running_rank:
            return None
        victims: list[_Victim] = []
        chosen = Counter[int]()
        for task in job.tasks:
            task_victims = self._victims_for(job, task, chosen)
            if not task_victims:
                return None
            victims += task_victims
            for victim in task_victims:
                chosen[id(victim.allocation)] += victim.devices
        self._preempted.update(chosen)

        gpus = Counter[str]()
        for victim in victims:
            allocation = victim.allocation
            amount = victim.devices * allocation.gpus // allocation.devices
            gpus += self._uncounted.take(victim.job, amount, only=allocation)
        names = first_few(f"{victim.job.id} ({victim.job.tier})" for victim in victims)
        evidence = f"{self._describe_wait(job)}. It is {job.tier}, but waits behind {names}."
        advice = "Put jobs in tiers, and preempt lower tiers after a checkpoint, as Giveway does."
        return Finding(FindingKind.INVERTED, job.id, job.team, gpus, evidence, advice)

    def _victims_for(self, job: PendingJob, task: Task, chosen: Counter[int]) -> list[_Victim]:
        """Return the victims on the first node where preemption would make room for a task.

        `chosen` has the devices that the job's earlier tasks would take, as `_preempted` does.
        """
        resource, count = _request_of(task)
        other_resources = tuple(pair for pair in task.extended if not is_gpu(pair[0]))
        without_gpus = replace(task, extended=other_resources)
        for node in self._suitable(job, self._nodes):
            free = node.free
            missing = count - node.free_devices(resource)
            victims = []
            for running, allocation in self._allocations.get(node.name, ()):
                if running.rank <= job.rank:
                    break
                free = free.add(binding_of(allocation.task))
                taken = self._preempted[id(allocation)] + chosen[id(allocation)]
                devices = min(missing, allocation.devices - taken)
                if allocation.resource == resource and devices > 0:
                    victims.append(_Victim(running, allocation, devices))
                    missing -= devices
            if not victims or missing > 0:
                continue
            if not free.insufficient(without_gpus) and not node.refusal(task):
                return victims
        return []

    def _place_on_free_gpus(self, job: PendingJob, *, ignore_taints: bool = False) -> _Placement:
        nodes = self._suitable(job, self._nodes_with_free_gpus)
        return _first_fit(job, {node: node.free for node in nodes}, ignore_taints=ignore_taints)

    def _suitable(self, job: PendingJob, nodes: list[FleetNode]) -> list[FleetNode]:
        nodes = [node for node in nodes if node.serves(job)]
        if not job.models:
            return nodes
        accepted = models_named(job.models, self._fleet.gpus)
        return [node for node in nodes if node.model in accepted]

    def _allocate(self, placement: _Placement) -> None:
        for node, task in placement:
            node.allocate(task)
        self._nodes_with_free_gpus = [node for node in self._nodes_with_free_gpus if node.free_gpus]

    def _describe_wait(self, job: PendingJob) -> str:
        waited = show_duration(self._fleet.at - job.submitted_at)
        return f"It has waited {waited} for {count_of(sum(map(_device_count, job.tasks)), 'GPU')}"


def _first_fit(
    job: PendingJob, free: dict[FleetNode, Resources], *, ignore_taints: bool = False
) -> _Placement:
    """Place each task, the largest first, on the first node that fits it, and take from `free`.

    The placement ends at the first task that fits nowhere. For a gang, it is then empty.
    """
    placement: _Placement = []
    for task in sorted(job.tasks, key=_device_count, reverse=True):
        fitting = (
            node
            for node, resources in free.items()
            if not resources.insufficient(task) and _may_run(task, node, ignore_taints)
        )
        node = next(fitting, None)
        if node is None:
            return [] if job.is_gang else placement
        free[node] = free[node].sub(binding_of(task))
        placement.append((node, task))
    return placement


def _may_run(task: Task, node: FleetNode, ignore_taints: bool) -> bool:
    selectors = task.constraints.nodes.selectors if task.constraints else ()
    if not all(selects(selector, node.node_filter.labels) for _, selector in selectors):
        return False
    return ignore_taints or not node.refusal(task)


def _request_of(task: Task) -> _GpuRequest:
    """Return a task's largest request of any GPU resource."""
    requests = (_GpuRequest(name, count) for name, count in task.extended if is_gpu(name))
    return max(requests, key=lambda request: request.devices)


def _device_count(task: Task) -> int:
    return _request_of(task).devices


def _gpus_in(placement: _Placement) -> Counter[str]:
    """Return the GPUs that a placement takes, by model."""
    gpus = Counter[str]()
    for node, task in placement:
        resource, count = _request_of(task)
        gpus[node.model] += count * node.device_sizes[resource]
    return gpus
