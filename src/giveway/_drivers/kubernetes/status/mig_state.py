"""The nodes that could be cut into MIG slices, and the pods that wait for some."""

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import Driver
from giveway._engine import MigCard, MigNeed, MigNode, MigState, MigStrategy, NodeFilter
from giveway._kube.translate import devices
from giveway._kube.translate.resources import CORDON
from giveway._model.constraints import NodeRequirements, Op, Requirement, Toleration
from giveway._model.events import Adopted
from giveway._model.mig import family_of
from giveway._model.resources import WHOLE, Node, Task
from giveway._service.mig_needs import waiting_needs

# Their description has to fit in the status, beside the jobs.
_MOST_NODES = 100
_MOST_CARDS = 64
_STRATEGY = "nvidia.com/mig.strategy"


def mig_state(driver: Driver) -> MigState:
    """Nobody says which card a pod was given, so one pod makes all of its node's cards busy."""
    capable = {name: node for name, node in driver.fleet.nodes.items() if _strategy(node)}
    held: dict[str, list[Task]] = {}
    for picture in driver.briefing.told.values() if capable else ():
        for spot in picture.event.placement if isinstance(picture.event, Adopted) else ():
            if spot.task.devices:
                held.setdefault(spot.node, []).append(spot.task)
    names = sorted(capable, key=lambda name: (name in held, _is_whole(capable[name]), name))
    shown = {name: NodeFilter(capable[name]) for name in names[:_MOST_NODES]}

    def limit(need: MigNeed, part: Task) -> MigNeed:
        rule = _once_cut(part.constraints.nodes if part.constraints else NodeRequirements())
        not_on = tuple(name for name, node in shown.items() if node.objection_by(rule))
        return replace(need, strategy=_strategy_of(part), not_on=not_on)

    nodes = tuple(_describe(capable[name], held.get(name, [])) for name in shown)
    return MigState(nodes, waiting_needs(driver.engine, limit))


def _once_cut(rule: NodeRequirements) -> NodeRequirements:
    """Cutting a node changes its MIG labels, and it is cordoned meanwhile."""

    def lasts(check: Requirement) -> bool:
        return "/mig" not in check.key and not any("-MIG-" in value for value in check.values)

    selectors = tuple(
        (what, tuple(tuple(filter(lasts, checks)) for checks in selector))
        for what, selector in rule.selectors
    )
    return NodeRequirements(
        selectors, (*rule.tolerations, Toleration(Requirement(CORDON.key, Op.EXISTS)))
    )


def _strategy(node: Node) -> MigStrategy | None:
    if not node.devices or family_of(node.devices[0].model) is None:
        return None
    stated = dict(node.labels).get(_STRATEGY)
    return next((strategy for strategy in MigStrategy if strategy == stated), None)


def _is_whole(node: Node) -> bool:
    return not any(card.slice.profile for card in node.devices)


def _strategy_of(part: Task) -> MigStrategy:
    named = any(devices.profile_in(name) for name, _ in part.extended)
    return MigStrategy.MIXED if named else MigStrategy.SINGLE


def _describe(node: Node, held: list[Task]) -> MigNode:
    model, strategy = node.devices[0].model, _strategy(node)
    count = devices.count_in(dict(node.labels), "nvidia.com/gpu.count")
    if not count or (strategy is MigStrategy.SINGLE and not _is_whole(node)):
        count = _cards_behind(node)
    running = [
        MigNeed(part.slice.profile, strategy=strategy)
        for part in held
        for _ in range(part.devices)
        if part.slice.profile
    ]
    # Nor is it known how each card is cut.
    card = MigCard(model, None if _is_whole(node) else (), bool(held))
    first = MigCard(model, card.slices, card.busy, tuple(running))
    return MigNode(node.name, (first, *[card] * (min(count, _MOST_CARDS) - 1)), strategy)


def _cards_behind(node: Node) -> int:
    """Where the label counts slices, each card has as many of their one profile as fit."""
    cut, family = node.devices[0].slice, family_of(node.devices[0].model)
    for profile in family.profiles if family else ():
        if profile.name == cut.profile:
            each = 1 if profile.has_media_engines else len(profile.starts)
            return max(1, len(node.devices) // (each * cut.replicas))
    return max(1, round(sum(card.slice.size for card in node.devices) / WHOLE))
