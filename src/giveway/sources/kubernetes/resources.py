"""What a pod asks for, and what a node has."""

from collections import Counter
from collections.abc import Mapping

from giveway.model.constraints import Taint, Terms
from giveway.model.resources import Card, CardState, Node, Part
from giveway.sources.kubernetes.objects import Container, KubeNode, Pod, Quantities, Resources
from giveway.sources.kubernetes.quantity import thousandths, units, whole

NVIDIA_GPU = "nvidia.com/gpu"
GPU_RESOURCES = (NVIDIA_GPU, "amd.com/gpu")
SHARED_GPU = f"shared {NVIDIA_GPU}"
"""What `nvidia.com/gpu` is counted as on a node where it is a time-slice or a MIG slice."""
KEPT = "giveway.dev/kept"
"""Our own taint, which binds other schedulers alone."""

_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
_CORDON = Taint("node.kubernetes.io/unschedulable")
_MOST_CARDS = 1024


def _amounts(quantities: Quantities | None) -> Counter[str]:
    return Counter({name: thousandths(amount) for name, amount in (quantities or {}).items()})


def _asked(resources: Resources | None) -> Counter[str]:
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


def part_of(
    requests: Mapping[str, int], terms: Terms, more: Mapping[str, int], *, on_shared_gpus: bool
) -> Part:
    """Memory and GPUs are counted among the extras too, exactly as the kubelet counts them."""
    extras = {name: whole(amount) for name, amount in requests.items() if name != "cpu"}
    if on_shared_gpus and NVIDIA_GPU in extras:
        extras[SHARED_GPU] = extras.pop(NVIDIA_GPU)
    return Part(
        cards=sum(extras.get(name, 0) for name in GPU_RESOURCES),
        cpu=requests.get("cpu", 0),
        memory=extras.get("memory", 0) >> 20,
        extras=tuple(sorted({**extras, **more, "pods": 1}.items())),
        terms=terms,
    )


def shares_its_gpus(node: KubeNode) -> bool:
    labels = node.metadata.labels
    product, replicas = labels.get(_MODEL_LABELS[0], ""), labels.get("nvidia.com/gpu.replicas", "")
    renamed = units(node.status.allocatable.get(f"{NVIDIA_GPU}.shared", 0))
    sliced = product.endswith("-SHARED") or (replicas not in ("", "0", "1") and not renamed)
    return sliced or "-MIG-" in product or "cloud.google.com/gke-gpu-sharing-strategy" in labels


def shared_cards_of(node: KubeNode) -> int:
    """The real cards behind a node's time-slices."""
    labels, allocatable = node.metadata.labels, node.status.allocatable
    replicas = labels.get("nvidia.com/gpu.replicas", "")
    if not replicas.isdecimal() or int(replicas) < 2 or "-MIG-" in labels.get(_MODEL_LABELS[0], ""):
        return 0
    offered = units(allocatable.get(f"{NVIDIA_GPU}.shared", 0)) or units(
        allocatable.get(NVIDIA_GPU, 0)
    )
    return offered // int(replicas)


def node_of(node: KubeNode, more: Mapping[str, int], closed: str | None = None) -> Node:
    labels, status = node.metadata.labels, node.status
    extras = {name: units(amount) for name, amount in status.allocatable.items() if name != "cpu"}
    if shares_its_gpus(node) and NVIDIA_GPU in extras:
        extras[SHARED_GPU] = extras.pop(NVIDIA_GPU)
    resources = [name for name in GPU_RESOURCES if name in extras]
    usable = min(sum(extras[name] for name in resources), _MOST_CARDS)
    fitted = min(sum(units(status.capacity.get(name, 0)) for name in resources), _MOST_CARDS)
    model = next((labels[key] for key in _MODEL_LABELS if key in labels), "")
    taints = [Taint(t.key, t.value, t.effect) for t in node.spec.taints if t.key != KEPT]
    return Node(
        node.metadata.name,
        cards=(Card(model),) * usable + (Card(model, CardState.FAILED),) * (fitted - usable),
        cpu=thousandths(status.allocatable.get("cpu", 0)),
        memory=extras.get("memory", 0) >> 20,
        extras=tuple(sorted({**extras, **more}.items())),
        labels=tuple(sorted(labels.items())),
        taints=(*taints, _CORDON) if node.spec.unschedulable else tuple(taints),
        closed=closed,
    )
