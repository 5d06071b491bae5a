"""This module keeps track of the nodes, and chooses some for a job, as select/cons_tres does.

Slurm takes the tightest run of consecutive nodes, by free CPUs. Many histories have no CPUs, so
this takes the nodes with the fewest free GPUs, which leaves the most nodes whole.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

from giveway._engine.cluster.resources import Resources
from giveway._engine.slurm.jobs import ALL_NODES, Need, NodeSet, Shape, SlurmJob
from giveway._model.resources import Binding, Node

_MOST_OUTLOOKS_KEPT = 4096


def positions(nodes: NodeSet) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def union(sets: Iterable[NodeSet]) -> NodeSet:
    nodes = 0
    for each in sets:
        nodes |= each
    return nodes


@dataclass(slots=True)
class NodeState:
    """A NodeState is one node, with the jobs that run on it."""

    node: Node
    models: list[str]
    """The model of each device."""
    free: Resources
    jobs: dict[SlurmJob, list[Binding]] = field(default_factory=dict)

    def bind(self, need: Need, free: Resources) -> list[Binding] | None:
        """Return where the tasks would go if so much were free, or None if they would not fit."""
        bindings: list[Binding] = []
        for task in need.tasks:
            if bindings:
                free = free.sub(bindings[-1])
            devices = free.pick_devices(self.models, task, need.models or self.models)
            if devices is None:
                return None
            bindings.append(Binding(self.node.name, devices, task))
        return bindings

    def without(self, job: SlurmJob, free: Resources) -> Resources:
        for binding in self.jobs[job]:
            free = free.add(binding)
        return free


class Outlook:
    """An Outlook says which nodes could meet one need now, and when the others could."""

    def __init__(self, need: Need) -> None:
        self._need = need
        self.free: NodeSet = 0
        """The nodes that have room."""
        self.now: NodeSet = 0
        """The nodes that have room, or would once the jobs that give way were preempted."""
        self.later: dict[int, float] = {}
        """When each other node will have room, if its jobs' time limits tell."""
        self.changes_seen = 0

    def look_at(self, position: int, state: NodeState) -> None:
        need, bit = self._need, 1 << position
        self.free &= ~bit
        self.now &= ~bit
        self.later.pop(position, None)
        free = state.free
        if state.bind(need, free):
            self.free |= bit
            self.now |= bit
            return
        ending = []
        for job in state.jobs:
            if job.gives_way_to(need):
                free = state.without(job, free)
            elif job.ends_by < math.inf:
                ending.append(job)
        if free is not state.free and state.bind(need, free):
            self.now |= bit
            return
        for job in sorted(ending, key=attrgetter("ends_by")):
            free = state.without(job, free)
            if state.bind(need, free):
                self.later[position] = job.ends_by
                return


class Nodes:
    """Nodes is the whole fleet, as one partition. Every node is added before the first job."""

    def __init__(self) -> None:
        self.states: list[NodeState] = []
        self._by_free_gpus: dict[int, NodeSet] = {}
        self._domains: dict[str, dict[str, NodeSet]] = {}
        """The nodes that have each value of each label."""
        self._changes: list[int] = []
        """The position of each node that has changed, in order. Outlooks catch up from this."""
        self._outlook_for = lru_cache(_MOST_OUTLOOKS_KEPT)(Outlook)

    def add(self, node: Node) -> None:
        position = len(self.states)
        models = [device.model for device in node.devices]
        self.states.append(NodeState(node, models, Resources.of(node)))
        self._set_free(position, Resources.of(node))
        for label, value in node.labels:
            domains = self._domains.setdefault(label, {})
            domains[value] = domains.get(value, 0) | 1 << position

    def allocate(self, job: SlurmJob, chosen: Sequence[NodeSet]) -> None:
        """Give a job the nodes that `select` chose among those with room."""
        placement: list[Binding] = []
        for need, nodes in zip(job.shape.needs, chosen, strict=True):
            for position in positions(nodes):
                state = self.states[position]
                free = state.free
                state.jobs[job] = state.bind(need, free) or []
                for binding in state.jobs[job]:
                    free = free.sub(binding)
                    placement.append(binding)
                self._set_free(position, free)
        job.placement = tuple(placement)
        job.nodes = union(chosen)

    def release(self, job: SlurmJob) -> None:
        for position in positions(job.nodes):
            state = self.states[position]
            self._set_free(position, state.without(job, state.free))
            del state.jobs[job]

    def note_change(self, job: SlurmJob) -> None:
        """Note that a running job has a new end, or is no longer exempt from preemption."""
        self._changes += positions(job.nodes)

    def _set_free(self, position: int, free: Resources) -> None:
        state, bit = self.states[position], 1 << position
        before, after = sum(state.free.devices), sum(free.devices)
        if others := self._by_free_gpus.pop(before, 0) & ~bit:
            self._by_free_gpus[before] = others
        self._by_free_gpus[after] = self._by_free_gpus.get(after, 0) | bit
        state.free = free
        self._changes.append(position)

    def outlooks(self, shape: Shape) -> list[Outlook]:
        """Return an outlook for each of the shape's needs, as things are now."""
        outlooks = list(map(self._outlook_for, shape.needs))
        for outlook in outlooks:
            if missed := len(self._changes) - outlook.changes_seen:
                everywhere = range(len(self.states))
                changed = set(self._changes[-missed:]) if missed < len(everywhere) else everywhere
                for position in changed:
                    outlook.look_at(position, self.states[position])
                outlook.changes_seen += missed
        return outlooks

    def select(
        self, shape: Shape, usable: Sequence[NodeSet], allowed: NodeSet
    ) -> list[NodeSet] | None:
        """Choose nodes for each need, among those that are usable for it and allowed."""
        domains = self._domains[shape.topology].values() if shape.topology else [ALL_NODES]
        for domain in domains:
            options = [nodes & allowed & domain for nodes in usable]
            pairs = list(zip(options, shape.counts, strict=True))
            if any(nodes.bit_count() < count for nodes, count in pairs):
                continue
            chosen = [0] * len(options)
            seats = (need for need, count in enumerate(shape.counts) for _ in range(count))
            if all(self._give_a_node(need, options, chosen, set()) for need in seats):
                return chosen
        return None

    def _give_a_node(
        self, need: int, options: list[NodeSet], chosen: list[NodeSet], asked: set[int]
    ) -> bool:
        """Choose one more node for a need, if necessary from another that can do without it."""
        asked.add(need)
        if left := options[need] & ~union(chosen):
            chosen[need] |= self._fullest(left)
            return True
        for other in range(len(options)):
            wanted = options[need] & chosen[other]
            if wanted and other not in asked and self._give_a_node(other, options, chosen, asked):
                node = self._fullest(wanted)
                chosen[other] ^= node
                chosen[need] |= node
                return True
        return False

    def _fullest(self, nodes: NodeSet) -> NodeSet:
        fewest = min(gpus for gpus, alike in self._by_free_gpus.items() if alike & nodes)
        nodes &= self._by_free_gpus[fewest]
        return nodes & -nodes
