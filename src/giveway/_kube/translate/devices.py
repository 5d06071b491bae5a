"""A node's GPUs, as NVIDIA's labels and resource names describe them.

One `nvidia.com/gpu` can be a card, a MIG slice or a time-sliced replica of either.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.quantity import units
from giveway._model import mig
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, DeviceState, Node, Slice, Task

NVIDIA_GPU = "nvidia.com/gpu"
AMD_GPU = "amd.com/gpu"
WHOLE_GPU_RESOURCES = (NVIDIA_GPU, AMD_GPU)
PRODUCT_LABEL = "nvidia.com/gpu.product"
GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
SHARED_SUFFIX = ".shared"

_MIG_RESOURCE = "nvidia.com/mig-"
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_MODEL_LABELS = (
    PRODUCT_LABEL,
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
MAX_DEVICES = 1024
_MOST_MIB = 1 << 24


def is_gpu(resource: str) -> bool:
    return resource in (NVIDIA_GPU, NVIDIA_GPU + SHARED_SUFFIX, AMD_GPU) or bool(
        profile_in(resource)
    )


def profile_in(resource: str) -> str:
    """The MIG profile that a resource of the mixed strategy names."""
    if not resource.startswith(_MIG_RESOURCE):
        return ""
    return _profile(resource.removeprefix(_MIG_RESOURCE).removesuffix(SHARED_SUFFIX))


def _profile(text: str) -> str:
    try:
        return mig.parse_profile(text)
    except ValueError:
        return ""


def count_in(labels: Mapping[str, str], key: str) -> int:
    text = labels.get(key, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else 0


def model_of(labels: Mapping[str, str]) -> str:
    """The card's own name, so that its slices count against the same quota."""
    product = next((labels[key] for key in _MODEL_LABELS if key in labels), "")
    return product.removesuffix("-SHARED").partition("-MIG-")[0]


def devices_of(node: KubeNode) -> tuple[Device, ...]:
    status = node.status
    cards: list[Device] = []
    for resource in sorted(filter(is_gpu, status.allocatable)):
        card = _card(node, resource)
        usable, fitted = (
            max(0, min(units(amounts.get(resource, 0)), MAX_DEVICES))
            for amounts in (status.allocatable, status.capacity)
        )
        cards += [card] * usable + [replace(card, state=DeviceState.FAILED)] * (fitted - usable)
    return tuple(cards)


def _card(node: KubeNode, resource: str) -> Device:
    labels, stem = node.metadata.labels, resource.removesuffix(SHARED_SUFFIX)
    model, product = model_of(labels), labels.get(PRODUCT_LABEL, "")
    if resource == AMD_GPU:
        return Device(model)
    memory = count_in(labels, f"{stem}.memory")
    memory >>= 20 * (memory > _MOST_MIB)  # Some releases label it in bytes.
    profile = profile_in(resource)
    if stem == NVIDIA_GPU and ("-MIG-" in product or GKE_PARTITION in labels):
        named = product.removesuffix("-SHARED").partition("-MIG-")[2]
        profile = _profile(named or labels.get(GKE_PARTITION, "")) or "unknown"
    replicas = _replicas(node, resource)
    if profile:
        cut, memory = (
            mig.slice_of(model, profile, replicas),
            memory or mig.memory_of(model, profile),
        )
    elif replicas > 1:
        cut = Slice(max(1, WHOLE // replicas), replicas=replicas)
    else:
        return Device(model, memory=memory)
    # Under MPS the device plugin refuses a request for several.
    cut = replace(cut, resource=resource, one_each=labels.get(f"{stem}.sharing-strategy") == "mps")
    return Device(model, memory=memory // replicas, slice=cut)


def _replicas(node: KubeNode, resource: str) -> int:
    labels, allocatable = node.metadata.labels, node.status.allocatable
    stem = resource.removesuffix(SHARED_SUFFIX)
    if resource == stem and units(allocatable.get(stem + SHARED_SUFFIX, 0)):
        return 1  # The replicas go by the other name, so these are the devices left whole.
    stated = count_in(labels, f"{stem}.replicas") or count_in(labels, _GKE_REPLICAS)
    marked = labels.get(f"{stem}.product", "").endswith("-SHARED") or GKE_SHARING in labels
    if stated > 1 or not (marked or resource != stem):
        return max(stated, 1)
    devices = count_in(labels, f"{stem}.count")
    return max(2, units(allocatable[resource]) // devices if devices else 0)


def _slices_by_resource(node: Node) -> Iterator[tuple[str, Slice]]:
    for cut in dict.fromkeys(card.slice for card in node.devices):
        yield from (
            (name, cut)
            for name in ([cut.resource] if cut != UNPARTITIONED else [NVIDIA_GPU, AMD_GPU])
        )


def as_bound(part: Task, node: Node) -> Task:
    """What a pod holds of its node, whatever it wished for. Of several kinds, the most counts."""
    if part.devices > MAX_DEVICES:
        part = replace(part, devices=MAX_DEVICES)  # It has named its own node, which has no more.
    if not part.devices or (
        not part.device_request and all(card.slice is UNPARTITIONED for card in node.devices)
    ):
        return part
    asked = dict(part.extended)
    held = [
        (asked[name] * cut.size, asked[name], cut)
        for name, cut in _slices_by_resource(node)
        if name in asked
    ]
    if not held:
        return replace(part, share=WHOLE) if part.device_request else part
    _, count, cut = max(held)
    return replace(part, devices=min(count, MAX_DEVICES), share=cut.size, slice=cut)
