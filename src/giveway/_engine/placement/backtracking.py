"""This module places a gang that a greedy pass could not, by undoing choices that lead nowhere.

For example, tasks of 4, 3, 3, 2, 2 and 2 GPUs fit on two nodes of 8 only as 4+2+2 and 3+3+2.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from operator import add, sub

from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.placement.affinity import placing_order
from giveway._engine.placement.scenario import Scenario
from giveway._model.resources import Task

# Looking at a node is one step. Placing each task once is free.
_MOST_STEPS = 50_000
_STEPS_PER_PLACING = 20

_Amounts = tuple[int, ...]
"""GPUs, CPUs and memory, and then a count of tasks for each kind of task."""


def greedy_may_have_erred(scenario: Scenario) -> bool:
    """Say whether other choices could help a greedy pass that is stuck on its next task."""
    tasks = placing_order(scenario.request)
    tried = set(tasks[: len(scenario.placed) + 1])
    # Even equal tasks can be in each other's way, if each takes a part of several devices.
    interlock = tasks[0].devices > 1 and tasks[0].share < tasks[0].slice.size
    if claims := tasks[0].claims:
        # So can those whose claims tie one device to another.
        interlock |= bool(claims.rules or tasks[0].gpus_in_all) or len(claims.requests) > 1
    return len(tasks) > 1 and (len(tried) > 1 or interlock or scenario.reaches_other_nodes)


class Backtracking:
    """Backtracking searches depth first for ways to place all of a scenario's tasks.

    Equal tasks are one *kind*. Equal nodes are one *class*, and are in the same *state* while they
    hold the same tasks. Arrangements that differ only by swapping such are tried once.
    """

    def __init__(self, scenario: Scenario, nodes: Collection[NodeInfo]) -> None:
        """`nodes` is the whole fleet, with the nodes that are best to use first."""
        self._scenario = scenario
        self._size = len(scenario.request.tasks)
        self._left = Counter(placing_order(scenario.request))
        self._nodes = {task: self._nodes_for(task, nodes) for task in self._left}
        self._kinds_on: dict[NodeInfo, list[Task]] = {}
        for task, usable in self._nodes.items():
            for node in usable:
                self._kinds_on.setdefault(node, []).append(task)
        classes: dict[Hashable, int] = {}
        self._class_of = {
            node: classes.setdefault((*kinds, scenario.view_of(node, kinds)), len(classes))
            for node, kinds in self._kinds_on.items()
        }
        self._rooms: dict[Hashable, _Amounts] = {}
        self._seen: set[Hashable] = set()
        self._steps_left = _MOST_STEPS + 2 * _STEPS_PER_PLACING * self._size

    def _nodes_for(self, task: Task, nodes: Collection[NodeInfo]) -> list[NodeInfo]:
        scenario = self._scenario
        if task.devices and scenario.region is not None:
            nodes = scenario.region
        usable = (
            node
            for node in nodes
            if scenario.may_use(node, task) and scenario.fits(node, scenario.free_on(node), [task])
        )
        if scenario.reaches_other_nodes:
            return list(usable)
        # Of as many nodes as the gang has tasks, the other tasks must leave one to this.
        suitable = (node for node in usable if scenario.suits(node, task))
        return list(itertools.islice(suitable, self._size))

    def arrangements(self) -> Iterator[bool]:
        """Yield whenever the scenario has every task placed. At the end, it has none."""
        scenario = self._scenario
        start = scenario.checkpoint()
        wanted = [self._needs_of(task) for task in self._left.elements()]
        needs = [sum(column) for column in zip(*wanted, strict=True)]
        rooms = [self._room_on(node) for node in self._class_of]
        room = [sum(each[column] for each in rooms) for column in range(len(needs))]
        # The kind of task with the fewest places goes first.
        places = dict(zip(self._left, room[3:], strict=True))
        order = sorted(places, key=places.__getitem__)

        # A stack stands in for recursion, as a gang may have thousands of tasks.
        stack = [self._choices(order, tuple(map(sub, room, needs)), None, 0)]
        while stack and self._steps_left > 0:
            choice = next(stack[-1], None)
            if choice is None:
                stack.pop()
                if len(order) == 1 and not greedy_may_have_erred(scenario):
                    break
            elif len(stack) == self._size:
                yield True
            else:
                stack.append(self._choices(order, *choice))
        scenario.rollback(start)

    def _choices(
        self, order: list[Task], slack: _Amounts, last: Task | None, last_at: int
    ) -> Iterator[tuple[_Amounts, Task, int]]:
        """Place one more task in each way in turn. `slack` is the nodes' room less the needs."""
        if min(slack) < 0:
            return
        scenario = self._scenario
        kinds = [task for task in order if self._left[task]]
        # With affinity or spread, a task may be allowed only after another. Otherwise one order
        # will do, in which each task goes no further up the list of nodes than its equal did.
        any_order = scenario.request.has_pod_affinity
        if not any_order:
            del kinds[1:]
        for task in kinds:
            nodes = self._nodes[task]
            first = last_at if task is last else 0
            tried = set()
            for at in range(first, len(nodes) + (first if any_order else 0)):
                self._steps_left -= 1
                node = nodes[at % len(nodes)]
                if (state := self._state_of(node)) in tried:
                    continue
                tried.add(state)
                before = self._room_on(node)
                needs = self._needs_of(task)
                if min(map(sub, before, needs)) < 0 or not scenario.suits(node, task):
                    continue
                self._steps_left -= _STEPS_PER_PLACING
                checkpoint = scenario.checkpoint()
                scenario.place(node, task)
                self._left[task] -= 1
                if not (self._seen and self._arrangement() in self._seen):
                    wasted = map(sub, before, map(add, self._room_on(node), needs))
                    yield tuple(map(sub, slack, wasted)), task, at % len(nodes)
                    self._seen.add(self._arrangement())
                self._left[task] += 1
                scenario.rollback(checkpoint)

    def _state_of(self, node: NodeInfo) -> Hashable:
        tasks = self._scenario.tasks_on.get(node, ())
        return self._class_of[node], *map(tasks.count, self._kinds_on[node])

    def _arrangement(self) -> Hashable:
        self._steps_left -= len(self._scenario.tasks_on)
        return frozenset(Counter(map(self._state_of, self._scenario.tasks_on)).items())

    def _needs_of(self, task: Task) -> _Amounts:
        return task.gpus, task.cpu, task.memory, *(kind is task for kind in self._left)

    def _room_on(self, node: NodeInfo) -> _Amounts:
        """Return the most that the node could still give. A count is 0 only if none would fit."""
        state = self._state_of(node)
        if state not in self._rooms:
            scenario = self._scenario
            free = scenario.free_on(node)
            tasks = scenario.tasks_on.get(node, [])
            left = [sum(max(0, amount) for amount in free.devices), free.cpu, free.memory]
            for task in tasks:
                left = list(map(sub, left, (task.gpus, task.cpu, task.memory)))
            most = 1 if scenario.request.one_per_node else self._size
            copies = dict.fromkeys(self._left, 0)
            for task in self._kinds_on[node]:
                if scenario.may_use(node, task) and scenario.fits(node, free, [*tasks, task]):
                    pairs = zip(left, self._needs_of(task), strict=False)
                    copies[task] = min([most, *(have // need for have, need in pairs if need)])
            usable = [max(0, amount) if any(copies.values()) else 0 for amount in left]
            self._rooms[state] = (*usable, *copies.values())
        return self._rooms[state]
