"""This module searches for the smallest fleet on which a scheduler still matches today's delays."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from giveway._drivers.replay.metrics import delay_stats
from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario, capacity_of
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._engine import nodes_to_hold
from giveway._model.resources import WHOLE, Amounts, Node
from giveway._policy.advice import total_guarantee
from giveway._policy.schema import Policy
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec
from giveway.whatif._pool import OnFinished, ReplayPool, ShowProgress, usable_cores

_HOUR = 3600
_PRECISION = 0.005
"""The search ends when it is within one node, or within this fraction of the removable nodes."""
_TOLERANCE = 0.5
"""A delay that is less than so many seconds longer than today's still matches."""
_MIN_JOBS_FOR_PROCESSES = 1000
"""With fewer, a replay takes little longer than starting a process for it."""

Replay = Callable[[str, Scenario, float, OnFinished], ScheduleOutcome]
"""It replays a scheduler, but gives up once the jobs' waits add up to the given seconds."""


class FleetTrial(Struct):
    """This is one size of fleet that the search tried. Its fields are keys in the report."""

    gpus: int
    matches: bool
    mean_delay_s: float | None = None
    """None if the replay was given up since it could not match, or if it strands jobs."""
    p99_delay_s: float | None = None
    stranded: int = 0
    """How many jobs finish today, but not on this fleet."""


class SearchEnd(StrEnum):
    """This says why the search found no smaller fleet. Its values are public, in the report."""

    DELAYS = "delays"
    """The next smaller fleet does not match today, or the whole fleet does not."""
    MEAN_DEMAND = "mean-demand"
    """The next smaller fleet has fewer GPUs than the jobs ask for on average."""
    LARGEST_JOBS = "largest-jobs"
    """The jobs need each node that is left, to fit at all."""


class Sizing(NamedTuple):
    """This is the result of the search. If nothing matches, it has the whole fleet."""

    trials: list[FleetTrial]
    """In the order of the bisection. The first is of the whole fleet."""
    removed: list[Node]
    fleet: FleetSpec
    outcome: ScheduleOutcome
    ended_by: SearchEnd
    mean_demand: float

    @property
    def matches(self) -> bool:
        return self.trials[0].matches


class _NodeKind(NamedTuple):
    """Nodes of one kind are interchangeable, for choosing which to remove."""

    model: str
    gpus: int
    owner: str


def _mean_demand(
    scenario: Scenario, outcome: ScheduleOutcome, period: tuple[float, float]
) -> float:
    """Return the GPUs that the jobs need on average. With fewer, the queue grows without end.

    The idle time that the scheduler took back in `outcome` is not needed. Jobs that all arrive
    early in the period set no such bound, so the result is then 0.
    """
    since, until = period
    if scenario.jobs[-1].record.submit < until:
        return 0
    demand = StepFunction.of_spans(
        (
            traced.record.submit,
            traced.record.submit + traced.record.duration,
            traced.job.request.gpus / WHOLE,
        )
        for traced in scenario.jobs
    )
    taken_back = StepFunction.of_spans(
        (each.at_s, each.at_s + each.taken_back_gpu_hours * _HOUR / each.gpus, each.gpus)
        for each in (outcome.idle.reclaimed if outcome.idle else ())
        if each.gpus
    )
    return max(0, demand.mean(since, until) - taken_back.mean(since, until))


class FleetSearch:
    """A FleetSearch bisects on the number of nodes removed. It assumes that fewer never help."""

    def __init__(
        self,
        scenario: Scenario,
        on_whole_fleet: ScheduleOutcome,
        delays_today: Numbers,
        period: tuple[float, float],
    ) -> None:
        self._scenario = scenario
        self._on_whole_fleet = on_whole_fleet
        self._delays_today = delays_today
        self._whole = _compare_with_today(scenario.fleet, on_whole_fleet, delays_today)
        self._order = _order_of_removal(scenario) if self._whole.matches else []
        self._demand = _mean_demand(scenario, on_whole_fleet, period)
        gpus_removed = itertools.accumulate(len(node.devices) for node in self._order)
        self.removable = sum(scenario.fleet.gpus - gpus >= self._demand for gpus in gpus_removed)
        self._trials: dict[int, tuple[FleetTrial, ScheduleOutcome]] = {}
        """By the number of nodes removed."""

        # A replay whose jobs have waited longer in all than today's cannot match, and may stop
        # early. That holds only if both count the same jobs.
        self._all_finish = not np.isnan(delays_today + on_whole_fleet.delays).any()
        self.max_total_wait = math.inf
        if self._all_finish:
            self.max_total_wait = float(delays_today.sum()) + len(delays_today)

    def without(self, nodes: int) -> Scenario:
        return _without_nodes(self._scenario, self._order[:nodes])

    def record(self, nodes: int, outcome: ScheduleOutcome) -> None:
        """Note what came of a replay with so many nodes removed."""
        fleet = self.without(nodes).fleet
        if self._all_finish and np.isnan(outcome.delays).any():
            trial = FleetTrial(fleet.gpus, matches=False)
        else:
            trial = _compare_with_today(fleet, outcome, self._delays_today)
        if _gpus_missing(outcome) > _gpus_missing(self._on_whole_fleet):
            trial.matches = False
        self._trials[nodes] = (trial, outcome)

    def steps_ahead(self) -> Iterator[list[int]]:
        """Yield the number of nodes to remove next, then those that may follow it, and so on."""
        ranges = [(0, self.removable + 1)]
        while ranges:
            middles = []
            halves = []
            for each in ranges:
                can_remove, cannot_remove = self._narrowed(*each, path=[])
                if (middle := self._middle(can_remove, cannot_remove)) is not None:
                    middles.append(middle)
                    halves += [(can_remove, middle), (middle, cannot_remove)]
            if middles:
                yield middles
            ranges = halves

    def result(self) -> Sizing:
        """Return what a plain bisection finds. Replays that were run ahead in vain are left out."""
        path: list[int] = []
        can_remove, cannot_remove = self._narrowed(0, self.removable + 1, path)
        trials = [self._whole, *(self._trials[nodes][0] for nodes in path)]
        outcome = self._trials[can_remove][1] if can_remove else self._on_whole_fleet
        if cannot_remove <= self.removable or not self._whole.matches:
            ended_by = SearchEnd.DELAYS
        elif self.removable < len(self._order):
            ended_by = SearchEnd.MEAN_DEMAND
        else:
            ended_by = SearchEnd.LARGEST_JOBS
        fleet = self.without(can_remove).fleet
        return Sizing(trials, self._order[:can_remove], fleet, outcome, ended_by, self._demand)

    def _middle(self, can_remove: int, cannot_remove: int) -> int | None:
        if cannot_remove - can_remove <= max(1, _PRECISION * len(self._order)):
            return None
        return (can_remove + cannot_remove) // 2

    def _narrowed(self, can_remove: int, cannot_remove: int, path: list[int]) -> tuple[int, int]:
        """Bisect as far as the trials so far allow, and add each step to `path`."""
        while (middle := self._middle(can_remove, cannot_remove)) in self._trials:
            path.append(middle)
            trial, _ = self._trials[middle]
            if trial.matches:
                can_remove = middle
            else:
                cannot_remove = middle
        return can_remove, cannot_remove


def smallest_fleets(
    searches: Mapping[str, FleetSearch], replay: Replay, jobs: int, show: ShowProgress
) -> dict[str, Sizing]:
    """Run each scheduler's search. Cores that are left over run the steps that may come next."""

    def run(task: tuple[str, int], on_finished: OnFinished) -> ScheduleOutcome:
        name, nodes = task
        search = searches[name]
        return replay(name, search.without(nodes), search.max_total_wait, on_finished)

    def wanted() -> Iterator[tuple[str, int]]:
        ahead = (search.steps_ahead() for search in searches.values())
        for step in itertools.zip_longest(*ahead, fillvalue=()):
            for name, middles in zip(searches, step, strict=True):
                yield from ((name, nodes) for nodes in middles)

    cores = usable_cores() if jobs >= _MIN_JOBS_FOR_PROCESSES else 1
    most_replays = max(1, sum(search.removable for search in searches.values()))
    with ReplayPool(run, min(cores, most_replays)) as pool:
        while first := next(wanted(), None):
            name, nodes = first
            show(f"{name} with {count_of(nodes, 'node')} fewer", pool.jobs_finished(first) / jobs)
            pool.work_on(wanted())
            while pool.results:
                (name, nodes), outcome = pool.results.popitem()
                searches[name].record(nodes, outcome)
    return {name: search.result() for name, search in searches.items()}


def _gpus_missing(outcome: ScheduleOutcome) -> float:
    """Return the most GPUs that a reservation lacked."""
    reservations = outcome.calendar.reservations if outcome.calendar else None
    periods = reservations.periods if reservations else ()
    return max((period.missing_gpus for period in periods), default=0)


def _compare_with_today(
    fleet: FleetSpec, outcome: ScheduleOutcome, delays_today: Numbers
) -> FleetTrial:
    """Compare the delays of the jobs that finish today."""
    delays = outcome.delays[~np.isnan(delays_today)]
    stranded = int(np.isnan(delays).sum())
    before = delay_stats(delays_today)
    after = delay_stats(delays)
    if before is None or after is None or stranded:
        return FleetTrial(fleet.gpus, matches=False, stranded=stranded)
    is_no_worse = after.mean < before.mean + _TOLERANCE and after.p99 < before.p99 + _TOLERANCE
    return FleetTrial(fleet.gpus, is_no_worse, after.mean, after.p99)


def _order_of_removal(scenario: Scenario) -> list[Node]:
    """List the GPU nodes in the order in which they can best be spared.

    Each comes from the model that will have least work per GPU, and evenly from its sizes and
    owners. The nodes that the largest jobs need, or that a reservation names, are left out.
    """
    fleet = scenario.fleet
    gpus_left = Counter(device.model for node in fleet.nodes for device in node.devices)
    work = _work_by_model(scenario, gpus_left)
    needed = nodes_to_hold(fleet.nodes, {traced.job.request for traced in scenario.jobs})
    needed.update(*(entry.nodes for entry in scenario.policy.reservations.values()))
    total_nodes = Counter[_NodeKind]()
    removable: dict[_NodeKind, list[Node]] = {}
    for node in fleet.nodes:
        if not node.devices:
            continue
        kind = _NodeKind(node.devices[0].model, len(node.devices), fleet.owners.get(node.name, ""))
        total_nodes[kind] += 1
        removable.setdefault(kind, [])
        if node.name not in needed:
            removable[kind].append(node)
    nodes_removed = Counter[_NodeKind]()

    def cost_of_removing(kind: _NodeKind) -> tuple[float, float]:
        work_per_gpu = work.get(kind.model, 0) / max(0.5, gpus_left[kind.model] - kind.gpus)
        fraction_removed = (nodes_removed[kind] + 0.5) / total_nodes[kind]
        return work_per_gpu, fraction_removed

    order = []
    while kinds := [kind for kind, nodes in removable.items() if nodes]:
        kind = min(kinds, key=cost_of_removing)
        node = removable[kind].pop()
        order.append(node)
        nodes_removed[kind] += 1
        gpus_left.subtract(device.model for device in node.devices)
    return order


def _work_by_model(scenario: Scenario, gpus: Counter[str]) -> dict[str, float]:
    """Return the work of the jobs that name models, shared among those by their numbers of GPUs."""
    work: dict[str, float] = {}
    for traced in scenario.jobs:
        job = traced.job
        usable_gpus = sum(gpus[model] for model in job.request.models)
        for model in job.request.models:
            fraction = gpus[model] / usable_gpus
            work[model] = work.get(model, 0) + job.request.gpus * traced.record.duration * fraction
    return work


def _without_nodes(scenario: Scenario, nodes: list[Node]) -> Scenario:
    removed = {node.name for node in nodes}
    kept = [node for node in scenario.fleet.nodes if node.name not in removed]
    fleet = scenario.fleet._replace(nodes=kept)
    policy = _shrink_guarantees(
        scenario.stated_policy, before=capacity_of(scenario.fleet), after=capacity_of(fleet)
    )
    return scenario._replace(fleet=fleet, stated_policy=policy)


def _shrink_guarantees(policy: Policy, before: Amounts, after: Amounts) -> Policy:
    """Shrink the guarantees that exceed the new capacity, in proportion and to whole GPUs."""
    factors = {}
    for model, capacity in before.items():
        guaranteed = min(total_guarantee(policy, model), capacity)
        factors[model] = min(1, after.get(model, 0) / (guaranteed or 1))

    def shrink(model: str, gpus: int) -> int:
        factor = factors.get(model, 1)
        return gpus if factor == 1 else int(gpus * factor / WHOLE) * WHOLE

    teams = dict(policy.teams)
    for name, team in policy.teams.items():
        if team.guarantee:
            guarantee = {model: shrink(model, gpus) for model, gpus in team.guarantee.items()}
            teams[name] = replace(team, guarantee=guarantee)
    return replace(policy, teams=teams)
