"""Reading a trace of jobs and a list of nodes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from giveway.model.constraints import Labels
from giveway.model.job import Checkpointing, Job
from giveway.model.resources import (
    ALL_MODELS,
    LEVELS,
    UNLIMITED,
    WHOLE,
    Card,
    Demand,
    Node,
    Part,
    Topology,
)
from giveway.policy.schema import Policy
from giveway.protocol.errors import UserError, suggest
from giveway.sources.table import Row, Table

_MOST_CARDS_ON_A_NODE = 1024
_NOBODY = "default"
_TOPOLOGY = ("topology_required", "topology_preferred")


class Fleet(NamedTuple):
    nodes: list[Node]
    owners: dict[str, str]
    notes: list[str]


class TraceJob(NamedTuple):
    """`duration` stays outside the job, so that no scheduler can see it."""

    job: Job
    duration: float
    line: int


class Trace(NamedTuple):
    path: Path
    jobs: list[TraceJob]
    notes: list[str]


def _ignored_note(table: Table) -> list[str]:
    columns = ", ".join(table.ignored)
    return [f"{table.path}: these columns are not used: {columns}."] if columns else []


def _unique(row: Row, column: str, name: str, lines: dict[str, int]) -> str:
    if name in lines:
        row.fail(column, f"'{name}' is also on line {lines[name]}. Give each its own name.")
    lines[name] = row.line
    return name


def read_fleet(path: Path) -> Fleet:
    table = Table(path, ["node", "gpus"], ["model", "cpus", "memory_mib", "owner", *LEVELS])
    fleet = Fleet([], {}, _ignored_note(table))
    lines: dict[str, int] = {}
    for row in table.rows():
        name = row.text("node") or row.fail("node", "it is empty. Name the node.")
        cards = row.number("gpus")
        if not cards.is_integer() or cards > _MOST_CARDS_ON_A_NODE:
            row.fail("gpus", f"'{row.text('gpus')}' is not a whole number of cards up to 1,024.")
        if row.text("model") == ALL_MODELS:
            row.fail("model", f"'{ALL_MODELS}' is not a model. Name one, or leave it empty.")
        cpu = round(row.number("cpus") * WHOLE) if row.text("cpus") else UNLIMITED
        memory = int(row.number("memory_mib")) if row.text("memory_mib") else UNLIMITED
        card = Card(row.text("model"))
        name, labels = _unique(row, "node", name, lines), _place_of(row)
        fleet.nodes.append(Node(name, (card,) * int(cards), cpu, memory, labels=labels))
        if row.text("owner"):
            fleet.owners[name] = row.text("owner")
    if not fleet.nodes:
        raise UserError(f"{path}: there are no nodes under the header. Add a row for each.")
    return fleet


def _place_of(row: Row) -> Labels:
    """Racks of one name in two blocks are two racks."""
    return tuple(
        (level, repr((row.text(level), row.text("block") if level == "rack" else "")))
        for level in LEVELS
        if row.text(level)
    )


def read_trace(path: Path, fleet: Fleet, policy: Policy) -> Trace:
    optional = ["job", "team", "user", "tier", "cpus", "memory_mib", "gpu_model", "checkpoint"]
    table = Table(path, ["submit", "duration", "gpus"], [*optional, *_TOPOLOGY])
    shapes = _Shapes(fleet.nodes)
    tiers = {tier.name.lower(): tier.name for tier in policy.tiers}
    tiers |= {tier.name: tier.name for tier in policy.tiers}
    habits: dict[str, Checkpointing] = {"": Checkpointing()}
    lines: dict[str, int] = {}
    jobs = []
    for row in table.rows():
        tier, habit = row.text("tier") or policy.default_tier, row.text("checkpoint")
        if tier not in tiers and tier.lower() not in tiers:
            mend = suggest(tier, dict.fromkeys(tiers.values()))
            row.fail("tier", f"the policy has no tier '{tier}'. {mend}")
        if habit not in habits:
            try:
                habits[habit] = Checkpointing.parse(habit)
            except ValueError as error:
                row.fail("checkpoint", str(error))
        team = row.text("team") or row.text("user") or _NOBODY
        job = Job(
            id=_unique(row, "job", row.text("job") or f"line-{row.line}", lines),
            team=team,
            user=row.text("user") or team,
            tier=tiers.get(tier) or tiers[tier.lower()],
            demand=shapes.demand(row),
            submitted_at=row.number("submit"),
            checkpointing=habits[habit],
        )
        jobs.append(TraceJob(job, row.number("duration"), row.line))
    if not jobs:
        raise UserError(f"{path}: there are no jobs under the header. Add a row for each.")
    jobs.sort(key=lambda traced: traced.job.submitted_at)
    return Trace(path, jobs, _ignored_note(table))


class _Shapes:
    """Splits a job's totals into parts: whole nodes, and one more for any remainder."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._fleet_gpus = sum(len(node.cards) for node in nodes)
        self._widths: dict[str, int] = {}
        for node in nodes:
            for card in node.cards[:1]:
                self._widths[card.model] = max(len(node.cards), self._widths.get(card.model, 0))
        self._known: dict[tuple[str, ...], Demand] = {}

    def demand(self, row: Row) -> Demand:
        key = tuple(map(row.text, ("gpus", "cpus", "memory_mib", "gpu_model", *_TOPOLOGY)))
        if key not in self._known:
            self._known[key] = self._split(row)
        return self._known[key]

    def _split(self, row: Row) -> Demand:
        gpus, memory = row.number("gpus"), row.number("memory_mib", 0)
        cpu = round(row.number("cpus", 0) * WHOLE)
        if gpus > 1 and not gpus.is_integer():
            row.fail("gpus", f"{gpus:g} is neither whole nor a share below 1. Round it.")
        if gpus > self._fleet_gpus:
            row.fail(
                "gpus",
                f"the job needs {gpus:g} GPUs, and the nodes have {self._fleet_gpus} in all. "
                "Remove the row, or add nodes.",
            )
        if not gpus:
            return Demand((Part(0, WHOLE, cpu, math.ceil(memory)),))
        models = sorted({model.strip() for model in row.text("gpu_model").split("|")} - {""})
        width = max(self._widths.get(model, 0) for model in models or self._widths)
        if not width:
            mend = suggest(models[0], filter(None, self._widths))
            row.fail("gpu_model", f"no node has model '{row.text('gpu_model')}'. {mend}")
        cards, share = math.ceil(gpus), max(1, round(min(gpus, 1) * WHOLE))
        sizes = [width] * (cards // width) + [cards % width] * bool(cards % width)
        parts = (
            Part(size, share, math.ceil(cpu * size / cards), math.ceil(memory * size / cards))
            for size in sizes
        )
        return Demand(tuple(parts), tuple(models), topology=_topology(row))


def _topology(row: Row) -> Topology | None:
    """To prefer a level is to prefer each wider one next."""
    required, preferred = levels = [row.text(column).lower() for column in _TOPOLOGY]
    for column, level in zip(_TOPOLOGY, levels, strict=True):
        if level and level not in LEVELS:
            row.fail(column, f"there is no level '{row.text(column)}'. {suggest(level, LEVELS)}")
    if not required and not preferred:
        return None
    return Topology(required or None, LEVELS[LEVELS.index(preferred) :] if preferred else ())
