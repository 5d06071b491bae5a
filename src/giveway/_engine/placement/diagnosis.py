"""This module explains why a job fits nowhere, by counting the nodes that each cause rules out."""

from collections import Counter

from msgspec.structs import replace

from giveway._engine.cluster.claims import ClaimSearch
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import placing_order
from giveway._engine.placement.claims import has_untried_sizes
from giveway._engine.placement.scenario import Scenario
from giveway._model.claims import IDENTITY, MOST_VARIANTS
from giveway._model.reasons import NodeCounts
from giveway._model.resources import Task

_OBJECTIONS_NAMED = 6
_NO_OBJECTION = "room for only part of the gang"
_GAVE_UP = "the search for its devices gave up: ask for fewer, or narrow its selectors"
_UNTRIED_SIZES = f"only {MOST_VARIANTS} mixes of sizes of device were tried: narrow its selectors"


def count_objections(scenario: Scenario) -> NodeCounts:
    """Count the objections to the task that the fewest nodes would take."""

    nodes = scenario.cluster.nodes.values()
    partly_tried = {
        task
        for task in set(scenario.request.tasks)
        if task.claims and has_untried_sizes(task.claims, scenario.models, nodes)
    }

    def objection(node: NodeInfo, task: Task) -> str:
        free = scenario.free_on(node)
        devices = node.spec.devices
        if filtered := node.node_filter.filter(task):
            return filtered
        if resource := free.insufficient(task):
            return f"not enough {resource}"
        if task.claims and (unmet := _unmet_claim(scenario, node, task)):
            return _UNTRIED_SIZES if task in partly_tried and node.spec.offers else unmet
        if task.devices and devices and all(device.slice != task.slice for device in devices):
            if task.device_request:
                return "its GPUs are not partitioned as it asks"
            return "only time-slices or MIG slices, which it does not ask for"
        if not scenario.fits(node, free, [task]):
            return "not enough GPUs"
        for constraint in scenario.on_tasks:
            if filtered := constraint.filter(node, task):
                return filtered
        if len(scenario.request.tasks) > 1 and (scarce := _short_of(node, node.capacity, task, 2)):
            return f"{_NO_OBJECTION}, as there are devices for only one {scarce}"
        return _NO_OBJECTION

    def nodes_with_room(counts: Counter[str]) -> int:
        return sum(count for text, count in counts.items() if text.startswith(_NO_OBJECTION))

    by_task = (
        Counter(objection(node, task) for node in nodes)
        for task in dict.fromkeys(placing_order(scenario.request))
    )
    worst = min(by_task, key=nodes_with_room)
    return tuple(worst.most_common(_OBJECTIONS_NAMED))


def _unmet_claim(scenario: Scenario, node: NodeInfo, task: Task) -> str | None:
    claims = task.claims
    assert claims is not None
    if scenario.fits(node, scenario.free_on(node), [task]):
        return None
    for choice in claims.choices:
        offered = len(node.spec.offers.get(choice.key, ()))
        if offered < (choice.count or 1):
            return f"{'too few devices match' if offered else 'no device matches'} {choice.title}"
    free = scenario.free_on(node)
    # What is said below of the empty node is true only if that search came to its end too.
    for room in (free, node.capacity):
        search = ClaimSearch(node.spec, node.numbers, node.open_types, room, scenario.models)
        if not search.devices_for([task], best=False) and search.has_given_up:
            return _GAVE_UP
    if scenario.fits(node, node.capacity, [task]):
        return f"the devices that suit {_short_of(node, free, task, 1) or 'it'} are in use"
    for rule in claims.rules:
        others = tuple(each for each in claims.rules if each is not rule)
        without = replace(task, claims=replace(claims, rules=others))
        if rule.attribute != IDENTITY and scenario.fits(node, node.capacity, [without]):
            alike = "a different" if rule.distinct else "the same"
            return f"too few of its devices have {alike} {rule.attribute}"
    return "its devices cannot meet all of its claims at once"


def _short_of(node: NodeInfo, free: Resources, task: Task, copies: int) -> str | None:
    """Name a choice of other devices than GPUs, of which too few are free for so many tasks."""
    for choice in task.claims.choices if task.claims else ():
        offers = node.spec.offers.get(choice.key, ())
        if all(not each.gpu and (each.device, 1) in each.consumes for each in offers):
            left = sum(free.extended.get(each.device, 0) > 0 for each in offers)
            if left < copies * (choice.count or len(offers)):
                return choice.title
    return None
