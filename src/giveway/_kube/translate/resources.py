"""This module translates what a pod requests into a Task, and what a node has into a Node."""

from collections import Counter
from collections.abc import Mapping

from giveway._kube.objects.core import (
    Container,
    ContainerStatus,
    KubeNode,
    Pod,
    PodStatus,
    ResourceRequirements,
)
from giveway._kube.objects.quantity import ResourceList, thousandths, units, whole_units
from giveway._kube.translate.devices import devices_of, is_gpu
from giveway._model.constraints import Constraints, Taint
from giveway._model.resources import DeviceRequest, Node, Task

RESERVATION_TAINT = "giveway.dev/kept"
"""The key of Giveway's own taint, which keeps only other schedulers off a node."""
STATUS_TAINT = "status-taint.cluster-autoscaler.kubernetes.io/giveway-kept"
"""Under this key, Cluster Autoscaler does not expect new nodes to have that taint too."""
OWN_TAINTS = (RESERVATION_TAINT, STATUS_TAINT)

CORDON = Taint("node.kubernetes.io/unschedulable")


def requests_of(pod: Pod) -> Counter[str]:
    """Return a pod's effective request in thousandths, as kube-scheduler computes it.

    On Counters, `|` takes the larger of each amount.
    """
    spec = pod.spec
    is_plain = len(spec.containers) == 1 and not (
        spec.init_containers or spec.resources or spec.overhead
    )
    if is_plain and not pod.status.container_statuses:
        return +_requested(spec.containers[0].resources)  # Most waiting pods are spared the rest.
    statuses = {
        status.name: status
        for status in (*pod.status.container_statuses, *pod.status.init_container_statuses)
    }
    resize = pod.condition("PodResizePending")
    resize_is_infeasible = resize is not None and resize.reason == "Infeasible"

    def held_by(container: Container) -> Counter[str]:
        status = statuses.get(container.name)
        requested = _requested(container.resources)
        return _held(requested, status, resize_is_infeasible=resize_is_infeasible)

    # Init containers run one at a time, each beside the sidecars that started before it.
    sidecars: Counter[str] = Counter()
    peak_while_starting: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += held_by(container)
        else:
            peak_while_starting |= sidecars + _requested(container.resources)
    total = sum(map(held_by, spec.containers), sidecars) | peak_while_starting

    # The pod's own requests replace the sum of its containers', for the resources that allow them.
    if spec.resources:
        # In a template, a limit stands for a request that neither the pod nor a container states.
        limits = {name: limit for name, limit in spec.resources.limits.items() if not total[name]}
        own = _in_thousandths(limits | spec.resources.requests)
        held = _held(own, pod.status, resize_is_infeasible=resize_is_infeasible)
        for name in own:
            if name in ("cpu", "memory") or name.startswith("hugepages-"):
                total[name] = held[name]
    return total + _in_thousandths(spec.overhead)


def _held(
    requested: Counter[str],
    status: ContainerStatus | PodStatus | None,
    *,
    resize_is_infeasible: bool,
) -> Counter[str]:
    """Return what a container or a pod holds. In a resize, that is the larger of old and new."""
    if status is None or status.resources is None:
        return requested
    given = _in_thousandths(status.resources.requests) | _in_thousandths(status.allocated_resources)
    if resize_is_infeasible:
        return Counter({**requested, **given})
    return requested | given


def _requested(resources: ResourceRequirements | None) -> Counter[str]:
    if resources is None:
        return Counter()
    # The API server fills requests in from limits for a pod, but not for a template.
    return _in_thousandths(resources.limits | resources.requests)


def _in_thousandths(quantities: ResourceList | None) -> Counter[str]:
    return Counter({name: thousandths(amount) for name, amount in (quantities or {}).items()})


def gpus_in(requests: Mapping[str, int]) -> dict[str, int]:
    """Return how many devices are requested of each GPU resource."""
    return {
        name: whole_units(amount) for name, amount in requests.items() if amount and is_gpu(name)
    }


def task_of(
    requests: Mapping[str, int],
    constraints: Constraints,
    storage: Mapping[str, int],
    device_request: DeviceRequest | None,
) -> Task:
    """Return a pod's task. `storage` has the extended resources that its volumes need.

    Memory and GPUs are among the extended resources too, exactly as the kubelet counts them.
    """
    extended = {name: whole_units(amount) for name, amount in requests.items() if name != "cpu"}
    task = Task(
        devices=sum(gpus_in(requests).values()),
        cpu=requests.get("cpu", 0),
        memory=extended.get("memory", 0) >> 20,
        extended=tuple(sorted({**extended, **storage, "pods": 1}.items())),
        constraints=constraints,
        device_request=device_request,
    )
    return task.as_requested()


def node_of(node: KubeNode, storage: Mapping[str, int], unschedulable: str | None = None) -> Node:
    """Return a node of the model. `storage` has the extended resources that it has for volumes."""
    allocatable = node.status.allocatable
    extended = {name: units(amount) for name, amount in allocatable.items() if name != "cpu"}
    taints = [
        Taint(taint.key, taint.value, taint.effect)
        for taint in node.spec.taints
        if taint.key not in OWN_TAINTS
    ]
    if node.spec.unschedulable:
        taints.append(CORDON)
    return Node(
        node.metadata.name,
        devices=devices_of(node),
        cpu=thousandths(allocatable.get("cpu", 0)),
        memory=extended.get("memory", 0) >> 20,
        extended=tuple(sorted({**extended, **storage}.items())),
        labels=tuple(sorted(node.metadata.labels.items())),
        taints=tuple(taints),
        unschedulable=unschedulable,
    )
