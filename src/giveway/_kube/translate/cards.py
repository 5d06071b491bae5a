"""This module counts a node's physical cards, for audits and replays, which put a price on them.

A sharing plugin offers each card several times as `nvidia.com/gpu`. NVIDIA's says so in labels that
`devices` reads. Others, such as HAMi, do not, so there the number of cards has to decide.
"""

import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.quantity import units
from giveway._kube.translate.devices import (
    NVIDIA_GPU,
    PRODUCT_LABEL,
    SHARED_SUFFIX,
    count_in,
    is_size_guessed,
    model_of,
)
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, Node
from giveway._protocol.units import count_of

COUNT_LABELS = (
    f"{NVIDIA_GPU}.count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
)
REPLICAS_LABEL = f"{NVIDIA_GPU}.replicas"

_HAMI_CARDS = "hami.io/node-nvidia-register"
_HAMI_ALLOCATED = "hami.io/vgpu-devices-allocated"
_MAX_PLAUSIBLE_CARDS = 16


class _HamiCard(msgspec.Struct):
    """This is one card in HAMi's annotation on a node."""

    id: str
    devmem: int = 0
    """In MiB."""
    type: str = ""


def with_cards_counted(node: KubeNode) -> KubeNode:
    """Return a node with the labels that NVIDIA's plugin would give it, if it shared the cards."""
    labels = dict(node.metadata.labels)
    hami_cards = _hami_cards(node)
    if hami_cards and not model_of(labels):
        labels[PRODUCT_LABEL] = hami_cards[0].type.removeprefix("NVIDIA-")
    if cards := card_count(node):
        offered = max(
            units(amounts.get(resource, 0))
            for amounts in (node.status.capacity, node.status.allocatable)
            for resource in (NVIDIA_GPU, NVIDIA_GPU + SHARED_SUFFIX)
        )
        replicas = math.ceil(offered / cards)
        if replicas > max(1, count_in(labels, REPLICAS_LABEL)):
            labels[REPLICAS_LABEL] = str(replicas)
    return replace(node, metadata=replace(node.metadata, labels=labels))


def card_count(node: KubeNode) -> int:
    """Return how many cards a node says that it has, or 0. Under MIG single, these are slices."""
    counts = (count_in(node.metadata.labels, label) for label in COUNT_LABELS)
    return len(_hami_cards(node)) or next(filter(None, counts), 0)


def cards_in(devices: Iterable[Device]) -> float:
    """Return how many cards some devices are. Thirds make 1, though each is charged 0.333."""
    return sum(
        1 / part.replicas if part.replicas > 1 and not part.profile else part.size / WHOLE
        for part in (device.slice for device in devices)
    )


def is_under_hami(node: KubeNode) -> bool:
    return _HAMI_CARDS in node.metadata.annotations


def share_under_hami(pod: Pod, node: KubeNode) -> int | None:
    """Return the thousandths of a card whose memory HAMi has given to a pod, if it says.

    Each container's cards are listed as `UUID,NVIDIA,MiB,cores:`, and end with a semicolon.
    """
    allocated = pod.metadata.annotations.get(_HAMI_ALLOCATED)
    if not allocated:
        return None
    memory_of_card = {card.id: card.devmem for card in _hami_cards(node)}
    share = 0.0
    for entry in allocated.replace(";", ":").split(":"):
        fields = dict(zip(("id", "vendor", "memory"), entry.split(","), strict=False))
        if memory := memory_of_card.get(fields["id"]):
            share += min(1, count_in(fields, "memory") / memory)
    return max(1, int(share * WHOLE)) if share > 0 else None


def doubts_about_cards(nodes: Iterable[Node]) -> list[Doubt]:
    """Doubt the costs if a node seems to offer parts of cards, and does not say of how many."""
    suspects = list(filter(_has_uncounted_cards, nodes))
    if not suspects:
        return []
    text = (
        f"The cards of {count_of(len(suspects), 'node')} cannot be counted, so nothing is priced. "
        f"{suspects[0].name} offers {len(suspects[0].devices):,} GPUs, which are probably shares "
        f"or slices of fewer cards. The label {COUNT_LABELS[0]} on each such node would tell."
    )
    return [Doubt(DoubtKind.CARDS_UNKNOWN, [Figure.COST, Figure.SAVING], text)]


def _has_uncounted_cards(node: Node) -> bool:
    labels = dict(node.labels)
    if any(is_size_guessed(device, labels) for device in set(node.devices)):
        return True
    whole_gpus = sum(device.slice == UNPARTITIONED and not device.id for device in node.devices)
    return whole_gpus > _MAX_PLAUSIBLE_CARDS and labels.keys().isdisjoint(COUNT_LABELS)


def _hami_cards(node: KubeNode) -> list[_HamiCard]:
    """Read HAMi's JSON, or the `UUID,replicas,MiB,cores,model,...:` of its older releases."""
    text = node.metadata.annotations.get(_HAMI_CARDS, "").strip()
    try:
        if text.startswith("["):
            return msgspec.json.decode(text, type=list[_HamiCard])
        entries = (entry.split(",") for entry in text.split(":") if entry)
        return [_HamiCard(uuid, int(memory), model) for uuid, _, memory, _, model, *_ in entries]
    except (msgspec.DecodeError, ValueError, RecursionError):
        return []  # The labels may still tell, and failing that, the count is doubted.
