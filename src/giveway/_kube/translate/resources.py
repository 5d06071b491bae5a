"""What a pod asks for, and what a node has."""

from collections import Counter
from collections.abc import Mapping

from giveway._kube.objects.core import Container, KubeNode, Pod, Quantities, ResourceRequirements
from giveway._kube.objects.quantity import thousandths, units, whole
from giveway._kube.translate.devices import devices_of, is_gpu
from giveway._model.constraints import Constraints, Taint
from giveway._model.resources import DeviceRequest, Node, Task

RESERVATION_TAINT = "giveway.dev/kept"
"""Our own taint, which binds other schedulers alone."""

CORDON = Taint("node.kubernetes.io/unschedulable")


def _amounts(quantities: Quantities | None) -> Counter[str]:
    return Counter({name: thousandths(amount) for name, amount in (quantities or {}).items()})


def _asked(resources: ResourceRequirements | None) -> Counter[str]:
    # The API server fills requests in from limits for a pod, but not for a template.
    return _amounts(resources.limits | resources.requests if resources else None)


def requests_of(pod: Pod) -> Counter[str]:
    """The effective request, in thousandths. `|` takes the larger of each amount."""
    spec, status = pod.spec, pod.status
    statuses = {s.name: s for s in (*status.container_statuses, *status.init_container_statuses)}
    resize = pod.condition("PodResizePending")

    def held_by(container: Container) -> Counter[str]:
        asked, now = _asked(container.resources), statuses.get(container.name)
        if now is None or now.resources is None:
            return asked
        has = _amounts(now.resources.requests) | _amounts(now.allocated_resources)
        if resize and resize.reason == "Infeasible":
            return Counter({**asked, **has})
        return asked | has

    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += held_by(container)
        else:
            starting |= sidecars + _asked(container.resources)
    total = sum(map(held_by, spec.containers), sidecars) | starting
    for name, amount in _amounts(spec.resources.requests if spec.resources else None).items():
        if name in ("cpu", "memory") or name.startswith("hugepages-"):
            total[name] = amount
    return total + _amounts(spec.overhead)


def gpus_in(requests: Mapping[str, int]) -> dict[str, int]:
    return {name: whole(amount) for name, amount in requests.items() if amount and is_gpu(name)}


def task_of(
    requests: Mapping[str, int],
    terms: Constraints,
    more: Mapping[str, int],
    wish: DeviceRequest | None,
) -> Task:
    """Memory and GPUs are counted among the extras too, exactly as the kubelet counts them."""
    extras = {name: whole(amount) for name, amount in requests.items() if name != "cpu"}
    part = Task(
        devices=sum(gpus_in(requests).values()),
        cpu=requests.get("cpu", 0),
        memory=extras.get("memory", 0) >> 20,
        extended=tuple(sorted({**extras, **more, "pods": 1}.items())),
        constraints=terms,
        device_request=wish,
    )
    return part.as_requested()


def node_of(node: KubeNode, more: Mapping[str, int], closed: str | None = None) -> Node:
    labels, status = node.metadata.labels, node.status
    extras = {name: units(amount) for name, amount in status.allocatable.items() if name != "cpu"}
    taints = [
        Taint(t.key, t.value, t.effect) for t in node.spec.taints if t.key != RESERVATION_TAINT
    ]
    return Node(
        node.metadata.name,
        devices=devices_of(node),
        cpu=thousandths(status.allocatable.get("cpu", 0)),
        memory=extras.get("memory", 0) >> 20,
        extended=tuple(sorted({**extras, **more}.items())),
        labels=tuple(sorted(labels.items())),
        taints=(*taints, CORDON) if node.spec.unschedulable else tuple(taints),
        unschedulable=closed,
    )
