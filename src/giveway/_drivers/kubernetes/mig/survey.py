"""This module describes the nodes whose cards take MIG, and which of them a pod could use."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from giveway._drivers.kubernetes.mig.protocol import known_layout
from giveway._engine import MigCard, MigNeed, MigNode, MigStrategy, NodeFilter
from giveway._kube.stored.mig_record import MigRecord
from giveway._kube.translate import devices
from giveway._kube.translate.resources import CORDON
from giveway._model.constraints import NodeRequirements, Op, Requirement, Toleration
from giveway._model.mig import Family, family_of
from giveway._model.resources import UNPARTITIONED, WHOLE, DeviceState, Node, Task

_MAX_CARDS = 64

_STRATEGY_LABEL = "nvidia.com/mig.strategy"
_COUNT_LABEL = "nvidia.com/gpu.count"


def capable_nodes(nodes: Mapping[str, Node]) -> dict[str, Node]:
    return {name: node for name, node in nodes.items() if _node_strategy(node)}


def restriction_to(
    nodes: Iterable[Node], closed: Container[str] = ()
) -> Callable[[MigNeed, Task], MigNeed]:
    """Return what adds to a need the strategy that it takes, and the nodes that it may not use."""

    @cache
    def filters() -> dict[str, NodeFilter]:
        return {node.name: NodeFilter(_as_if_whole(node)) for node in nodes}

    @cache
    def closed_to(stated: NodeRequirements) -> tuple[str, ...]:
        requirements = _after_partitioning(stated)
        pairs = filters().items()
        return tuple(name for name, node in pairs if name in closed or node.filter_by(requirements))

    def restrict(need: MigNeed, task: Task) -> MigNeed:
        stated = task.constraints.nodes if task.constraints else NodeRequirements()
        return replace(
            need,
            profile=need.profile or _profile_selected(stated),
            strategy=_task_strategy(task),
            not_on=closed_to(stated),
            resource=next((name for name, _ in task.extended if devices.is_gpu(name)), ""),
        )

    return restrict


def _as_if_whole(node: Node) -> Node:
    """Under the single strategy, a node's product names its slices, which a change would end."""
    labels = (
        (key, value.partition("-MIG-")[0] if key == devices.PRODUCT_LABEL else value)
        for key, value in node.labels
    )
    return replace(node, labels=tuple(labels))


def _profile_selected(requirements: NodeRequirements) -> str:
    """Return the profile that a pod asks for by selecting a product, if it does."""
    terms = (term for _, selector in requirements.selectors for term in selector)
    selected = (each for term in terms for each in term if each.op is Op.IN)
    products = (v for each in selected if each.key == devices.PRODUCT_LABEL for v in each.values)
    return next(filter(None, map(devices.profile_in_product, products)), "")


def _after_partitioning(requirements: NodeRequirements) -> NodeRequirements:
    """Ignore what partitioning changes: a node's MIG labels, and its cordon in the meantime."""
    selectors = []
    for description, selector in requirements.selectors:
        terms = [tuple(each for each in term if not _is_about_mig(each)) for term in selector]
        selectors.append((description, tuple(terms)))
    tolerates_cordon = Toleration(Requirement(CORDON.key, Op.EXISTS))
    return NodeRequirements(tuple(selectors), (*requirements.tolerations, tolerates_cordon))


def _is_about_mig(requirement: Requirement) -> bool:
    return "/mig" in requirement.key or any("-MIG-" in value for value in requirement.values)


def _node_strategy(node: Node) -> MigStrategy | None:
    """Return how the node would offer MIG slices, or None if it cannot."""
    stated = dict(node.labels).get(_STRATEGY_LABEL)
    # GPUs that have identities come from a DRA driver, which cuts them by itself.
    if not (stated and node.devices) or node.devices[0].id or _family_of(node) is None:
        return None
    return next((strategy for strategy in MigStrategy if strategy == stated), None)


def _task_strategy(task: Task) -> MigStrategy:
    names_a_profile = any(devices.profile_in(resource) for resource, _ in task.extended)
    return MigStrategy.MIXED if names_a_profile else MigStrategy.SINGLE


def _family_of(node: Node) -> Family | None:
    memory = max(device.memory if device.slice == UNPARTITIONED else 0 for device in node.devices)
    profiles = {device.slice.profile for device in node.devices}
    return family_of(node.devices[0].model, memory, profiles)


def is_whole(node: Node) -> bool:
    """The slices of an old layout are listed for some minutes more, as if they had failed."""
    offered = [device for device in node.devices if device.state is DeviceState.OPEN]
    return not any(device.slice.profile for device in offered or node.devices)


def describe_node(node: Node, record: MigRecord | None, running: Sequence[Task] = ()) -> MigNode:
    """Describe a node's cards.

    Kubernetes does not say which card a pod was given. So one pod makes all of the cards busy, and
    the first card stands for the slices in use. Their layouts are known only if Giveway made them.
    """
    model = node.devices[0].model
    strategy = _node_strategy(node)
    count = devices.count_in(dict(node.labels), _COUNT_LABEL)
    if not count or (strategy is MigStrategy.SINGLE and not is_whole(node)):
        count = _count_cards(node)
    in_use = []
    for task in running:
        if task.slice.profile:
            in_use += [MigNeed(task.slice.profile, strategy=strategy)] * task.devices
    layouts = known_layout(record, dict(node.labels))
    if layouts is None:
        layouts = (None if is_whole(node) else (),) * min(count, _MAX_CARDS)
    family = _family_of(node)
    memory = family.memory if family else 0
    first, *others = (MigCard(model, slices, bool(running), memory=memory) for slices in layouts)
    return MigNode(node.name, (replace(first, running=tuple(in_use)), *others), strategy)


def _count_cards(node: Node) -> int:
    """Count the cards behind a node's devices, assuming that each has as many slices as fit."""
    device = node.devices[0]
    if family := _family_of(node):
        for profile in family.profiles:
            if profile.name == device.slice.profile:
                slices_per_card = 1 if profile.has_media_engines else len(profile.starts)
                return max(1, len(node.devices) // (slices_per_card * device.slice.replicas))
    return max(1, round(sum(each.slice.size for each in node.devices) / WHOLE))
