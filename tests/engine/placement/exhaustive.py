"""This module makes small random clusters, and tries every way to place a gang on them.

It shares no code with the engine's placement, and takes no shortcut that could lose a way.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from giveway._model.constraints import NODE_NAME, Op, Requirement, Taint, Toleration
from giveway._model.resources import WHOLE, Binding, Device, Node, Request, Task, Topology
from tests.engine.constraints import constraints, pods_of

FEATURES = ("zone", "taint", "cpu", "share", "affinity", "apart", "spread", "topology", "alone")
TAINT = Taint("special")


class World(NamedTuple):
    nodes: list
    running: list
    """Each job is one binding, and whether it may be preempted."""
    gang: Request


def random_world(chance):
    """Each world draws which features it has, so that most have few, and some gangs just fit."""
    has = {feature: chance.random() < 0.3 for feature in FEATURES}
    nodes = [
        Node(
            f"n{number}",
            (Device(),) * chance.choice([1, 2] if has["share"] else [2, 4, 4, 6]),
            cpu=chance.choice([4, 6, 8]),
            labels=(("zone", chance.choice("ab")), ("rack", chance.choice("xy"))),
            taints=(TAINT,) if has["taint"] and chance.random() < 0.4 else (),
        )
        for number in range(chance.randint(2, 4))
    ]

    def sometimes(feature):
        term = pods_of(chance.choice("pq"), chance.choice([NODE_NAME, "zone", "rack"]))
        return [term] if has[feature] and chance.random() < 0.5 else []

    def task():
        rules = constraints(
            chance.choice("pq"),
            affinity=sometimes("affinity"),
            apart=sometimes("apart"),
            spread=next(iter(sometimes("spread")), None),
            zone=chance.choice("ab") if sometimes("zone") else None,
        )
        if sometimes("taint"):
            tolerant = replace(rules.nodes, tolerations=(Toleration(Requirement("", Op.EXISTS)),))
            rules = replace(rules, nodes=tolerant)
        return Task(
            chance.choice([1, 1, 1, 2] if has["share"] else [0, 1, 2, 2, 3, 3, 4]),
            chance.choice([300, 400, 500, 600, 700]) if has["share"] else WHOLE,
            chance.randint(1, 4) if has["cpu"] else 0,
            constraints=rules,
        )

    running = []
    for node in nodes:
        for device in range(len(node.devices)):
            if chance.random() < 0.15:
                rules = constraints(chance.choice("pqr"), apart=sometimes("apart"))
                small = Task(1, chance.choice([300, WHOLE]), int(has["cpu"]), constraints=rules)
                others = [binding for binding, _ in running]
                if _passes(nodes, others, node, small) and _holds(node, others, [small]):
                    running.append((Binding(node.name, (device,), small), chance.random() < 0.8))
    kinds = [task() for _ in range(chance.randint(1, 4))]
    tasks = kinds + chance.choices(kinds, k=chance.randint(len(kinds) == 1, 5 - len(kinds)))
    topology = Topology("rack") if has["topology"] and any(t.devices for t in tasks) else None
    return World(nodes, running, Request(tuple(tasks), (), has["alone"], topology))


def fits(world, others):
    """Say whether the gang could be placed beside these bindings."""
    choices = itertools.product(world.nodes, repeat=len(world.gang.tasks))
    return any(allowed(world, others, list(zip(c, world.gang.tasks, strict=True))) for c in choices)


def allowed(world, others, placed):
    """Say whether each of these tasks may be on its node."""
    if world.gang.one_per_node and len({node.name for node, _ in placed}) < len(placed):
        return False
    racks = {_domain(node, "rack") for node, task in placed if task.devices}
    if world.gang.topology and len(racks) > 1:
        return False
    for node in world.nodes:
        if not _holds(node, others, [task for at, task in placed if at is node]):
            return False
    return _in_some_order(world.nodes, others, placed)


def _in_some_order(nodes, others, placed):
    return not placed or any(
        _passes(nodes, others, node, task)
        and _in_some_order(
            nodes, [*others, Binding(node.name, (), task)], placed[:at] + placed[at + 1 :]
        )
        for at, (node, task) in enumerate(placed)
    )


def _holds(node, others, tasks):
    free = [WHOLE] * len(node.devices)
    here = [binding for binding in others if binding.node == node.name]
    for binding in here:
        for device in binding.devices:
            free[device] -= binding.task.share
    if sum(task.cpu for task in tasks) + sum(binding.task.cpu for binding in here) > node.cpu:
        return False
    return sum(task.gpus for task in tasks) <= sum(free) and _devices_hold(free, tasks)


def _devices_hold(free, tasks):
    if min(free) < 0 or not tasks:
        return min(free) >= 0
    task, *rest = tasks
    return any(
        _devices_hold([left - task.share * (n in taken) for n, left in enumerate(free)], rest)
        for taken in itertools.combinations(range(len(free)), task.devices)
    )


def _domain(node, key):
    return node.name if key == NODE_NAME else dict(node.labels)[key]


def selects(term, task):
    return dict(task.constraints.labels)["app"] in term.requirements[0].values


def _passes(nodes, others, node, task):
    """Filter one task as kube-scheduler does."""
    rules = task.constraints
    by_name = {each.name: each for each in nodes}

    def is_beside(other, term):
        return _domain(by_name[other.node], term.topology_key) == _domain(node, term.topology_key)

    def has_neighbour(term):
        return any(is_beside(other, term) and selects(term, other.task) for other in others)

    if node.taints and not rules.nodes.tolerations:
        return False
    if any(_domain(node, "zone") not in each[0][0].values for _, each in rules.nodes.selectors):
        return False
    for term in rules.affinity:
        is_first = selects(term, task) and not any(selects(term, b.task) for b in others)
        if not (is_first or has_neighbour(term)):
            return False
    if any(has_neighbour(term) for term in rules.anti_affinity):
        return False
    for other in others:
        for term in other.task.constraints.anti_affinity:
            if selects(term, task) and is_beside(other, term):
                return False
    for rule in rules.spread:
        # The tests' spread rules tolerate no taint, so they count only the nodes that have none.
        counted = [b for b in others if not by_name[b.node].taints and selects(rule.term, b.task)]
        key = rule.term.topology_key
        counts = Counter(_domain(by_name[binding.node], key) for binding in counted)
        least = min((counts[_domain(each, key)] for each in nodes if not each.taints), default=0)
        if counts[_domain(node, key)] + selects(rule.term, task) - least > rule.max_skew:
            return False
    return True
