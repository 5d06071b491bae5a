"""This module lists the nodes that can be partitioned with MIG, and the slices that pods wait for.

`giveway mig-plan` plans layouts from this, which it reads in the status.
"""

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.status.calendar import nodes_about_to_be_reserved
from giveway._engine import MigCard, MigNeed, MigNode, MigState, MigStrategy, NodeFilter
from giveway._kube.translate import devices
from giveway._kube.translate.resources import CORDON
from giveway._model.constraints import NodeRequirements, Op, Requirement, Toleration
from giveway._model.events import Adopted
from giveway._model.mig import Family, family_of
from giveway._model.resources import UNPARTITIONED, WHOLE, Node, Task
from giveway._protocol.status import BookingStatus
from giveway._service.mig_needs import waiting_needs

# The description has to fit in the status ConfigMap, beside the jobs.
_MAX_NODES = 100
_MAX_CARDS = 64

_STRATEGY_LABEL = "nvidia.com/mig.strategy"
_COUNT_LABEL = "nvidia.com/gpu.count"


def mig_state(driver: KubernetesDriver, calendar: list[BookingStatus]) -> MigState:
    capable = {name: node for name, node in driver.nodes.by_name.items() if _node_strategy(node)}
    running = _gpu_tasks_by_node(driver) if capable else {}
    # If some must be left out, idle and partitioned nodes are the most useful to a plan.
    names = sorted(capable, key=lambda name: (name in running, _is_whole(capable[name]), name))
    filters = {name: NodeFilter(capable[name]) for name in names[:_MAX_NODES]}
    # These look idle, but slices made there would not serve the jobs that wait now.
    booked = nodes_about_to_be_reserved(calendar, driver.clock.now() + driver.loop.date_ahead)
    booked.update(name for each in calendar if each["has_begun"] for name in each["devices"])

    def restrict(need: MigNeed, task: Task) -> MigNeed:
        stated = task.constraints.nodes if task.constraints else NodeRequirements()
        requirements = _after_partitioning(stated)
        excluded = [
            name for name, node in filters.items() if name in booked or node.filter_by(requirements)
        ]
        return replace(need, strategy=_task_strategy(task), not_on=tuple(excluded))

    nodes = tuple(_describe(capable[name], running.get(name, [])) for name in filters)
    return MigState(nodes, waiting_needs(driver.engine, restrict))


def _gpu_tasks_by_node(driver: KubernetesDriver) -> dict[str, list[Task]]:
    tasks: dict[str, list[Task]] = {}
    for desired in driver.jobs.known.values():
        if not isinstance(desired.event, Adopted):
            continue
        for binding in desired.event.placement:
            if binding.task.devices:
                tasks.setdefault(binding.node, []).append(binding.task)
    return tasks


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
    if not node.devices or _family_of(node) is None:
        return None
    stated = dict(node.labels).get(_STRATEGY_LABEL)
    return next((strategy for strategy in MigStrategy if strategy == stated), None)


def _task_strategy(task: Task) -> MigStrategy:
    names_a_profile = any(devices.profile_in(resource) for resource, _ in task.extended)
    return MigStrategy.MIXED if names_a_profile else MigStrategy.SINGLE


def _family_of(node: Node) -> Family | None:
    memory = max(device.memory if device.slice == UNPARTITIONED else 0 for device in node.devices)
    profiles = {device.slice.profile for device in node.devices}
    return family_of(node.devices[0].model, memory, profiles)


def _is_whole(node: Node) -> bool:
    return not any(device.slice.profile for device in node.devices)


def _describe(node: Node, running: list[Task]) -> MigNode:
    """Describe a node's cards.

    Kubernetes says neither which card a pod was given nor how each card is partitioned. So one pod
    makes all of the cards busy, and the first card stands for the slices in use.
    """
    model = node.devices[0].model
    strategy = _node_strategy(node)
    count = devices.count_in(dict(node.labels), _COUNT_LABEL)
    if not count or (strategy is MigStrategy.SINGLE and not _is_whole(node)):
        count = _count_cards(node)
    in_use = []
    for task in running:
        if task.slice.profile:
            in_use += [MigNeed(task.slice.profile, strategy=strategy)] * task.devices
    slices = None if _is_whole(node) else ()
    family = _family_of(node)
    card = MigCard(model, slices, bool(running), memory=family.memory if family else 0)
    first = replace(card, running=tuple(in_use))
    others = [card] * (min(count, _MAX_CARDS) - 1)
    return MigNode(node.name, (first, *others), strategy)


def _count_cards(node: Node) -> int:
    """Count the cards behind a node's devices, assuming that each has as many slices as fit."""
    device = node.devices[0]
    if family := _family_of(node):
        for profile in family.profiles:
            if profile.name == device.slice.profile:
                slices_per_card = 1 if profile.has_media_engines else len(profile.starts)
                return max(1, len(node.devices) // (slices_per_card * device.slice.replicas))
    return max(1, round(sum(each.slice.size for each in node.devices) / WHOLE))
