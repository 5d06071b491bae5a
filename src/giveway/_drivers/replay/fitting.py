"""Fitting what a history's jobs needed to the nodes of a fleet."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import Engine
from giveway._model.events import NodeChanged
from giveway._model.gpu_models import models_like
from giveway._model.job import Job
from giveway._model.resources import WHOLE, Request, Task
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec, History, HistoryRecord, RecordedRequest

_TOO_LARGE = "it is larger than these nodes can hold"
_ANY_MODEL = "No node has the GPU model that {} had, so any model serves, at the same speed."
_CUT_DOWN = "The CPUs or memory of {} were cut to what the largest node has."


class _Size(NamedTuple):
    cards: int
    memory: int
    cpu: int


class _Shape(NamedTuple):
    """With no demand, `said` is why."""

    demand: Request | None
    said: tuple[str, ...] = ()


def fit_to_fleet(history: History, fleet: FleetSpec) -> list[tuple[HistoryRecord, Request]]:
    """A job that fits no node is an error, unless it really ran: then the fleet has changed."""
    shapes, found = _Shapes(fleet), []
    bent: Counter[str] = Counter()
    for record in history.records:
        demand, said = shapes.of(record.request, really_ran=record.start is not None)
        if demand:
            found.append((record, demand))
            bent.update(said)
        elif record.start is None:
            raise UserError(f"{history.source}, line {record.line}: job {record.id} {said[0]}")
        else:
            history.skipped.add(_TOO_LARGE, record.line or record.id)
    if not found:
        raise UserError(f"{history.source}: no job fits these nodes. Give others with --nodes.")
    history.assumptions += [form.format(count_of(n, "job")) for form, n in bent.items()]
    return found


class _Shapes:
    def __init__(self, fleet: FleetSpec) -> None:
        self._gpus, self._engine = fleet.gpus, Engine(Policy())
        self._engine.handle(0, map(NodeChanged, fleet.nodes))
        self._sizes: dict[str, set[_Size]] = {}
        for node in fleet.nodes:
            for model, cards in Counter(card.model for card in node.devices).items():
                self._sizes.setdefault(model, set()).add(_Size(cards, node.memory, node.cpu))
        self._known: dict[tuple[RecordedRequest, bool], _Shape] = {}

    def of(self, need: RecordedRequest, *, really_ran: bool) -> _Shape:
        if (shape := self._known.get((need, really_ran))) is None:
            shape = self._known[need, really_ran] = self._find(need, really_ran)
        return shape

    def _find(self, need: RecordedRequest, really_ran: bool) -> _Shape:
        if need.gpus > self._gpus:
            said = f"needs {need.gpus:g} GPUs, and the nodes have {self._gpus} in all."
            return _Shape(None, (f"{said} Remove the row, or add nodes.",))
        models = models_like(need.models, self._sizes) if need.models and need.gpus else []
        bends = [_ANY_MODEL] * bool(need.models and need.gpus and not models)
        if bends and not really_ran and any(self._sizes):
            mend = suggest(need.models[0], filter(None, self._sizes))
            return _Shape(None, (f"needs model '{need.models[0]}', which no node has. {mend}",))
        sizes = [size for model in models or self._sizes for size in self._sizes[model]]
        width = max((size.cards for size in sizes), default=1)
        parts = [part for each in need.pods or [need] for part in _parts(each, width)]
        if really_ran and (smaller := [_within(part, sizes) for part in parts]) != parts:
            parts, bends = smaller, [*bends, _CUT_DOWN]
        topology = need.topology if need.gpus else None
        demand = Request(tuple(parts), tuple(sorted(models)), not need.pods, topology)
        job = Job(id="", team="", user="", tier="", request=demand, submitted_at=0)
        if reason := self._engine.why_never(job):
            said = f"{reason.describe(0)}. Remove the row, or add nodes that can hold it."
            return _Shape(None, (said,))
        return _Shape(demand, tuple(bends))


def _parts(need: RecordedRequest, width: int) -> list[Task]:
    """Evenly over the nodes that it had; else whole nodes, and one more for any remainder."""
    cpu, cards = round(need.cpus * WHOLE), math.ceil(need.gpus)
    if not cards:
        return [Task(0, WHOLE, cpu, math.ceil(need.memory))]
    nodes, share = min(need.nodes, cards), max(1, round(min(need.gpus, 1) * WHOLE))
    if cards <= nodes * width:
        counts = [cards // nodes + (at < cards % nodes) for at in range(nodes)]
    else:
        counts = [width] * (cards // width) + [cards % width] * bool(cards % width)
    return [
        Task(count, share, math.ceil(cpu * count / cards), math.ceil(need.memory * count / cards))
        for count in counts
    ]


def _within(part: Task, sizes: list[_Size]) -> Task:
    wide = [size for size in sizes if size.cards >= part.devices]
    if not wide or any(part.cpu <= size.cpu and part.memory <= size.memory for size in wide):
        return part
    largest = max(wide, key=lambda size: size[1:])
    return replace(part, cpu=min(part.cpu, largest.cpu), memory=min(part.memory, largest.memory))
