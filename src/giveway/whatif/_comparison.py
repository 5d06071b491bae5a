"""One history under several schedulers, and on smaller fleets."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TextIO

import msgspec

from giveway._drivers.replay.defaults import JobOverrides
from giveway._drivers.replay.fitting import fit_to_fleet
from giveway._drivers.replay.metrics import Evaluator, SchedulerMetrics, hourly_cost
from giveway._drivers.replay.outcome import (
    ScheduleOutcome,
    actual_outcome,
    measured_period,
    outcome_of_replay,
)
from giveway._drivers.replay.run_log import write_run_log
from giveway._drivers.replay.scenario import Scenario, build_scenario
from giveway._drivers.replay.simulation import Simulation
from giveway._engine import BaselineName, Engine, Scheduler, baseline
from giveway._model.gpu_models import models_named
from giveway._policy.prices import HOURS_IN_A_MONTH, Prices
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec, History
from giveway.whatif import _wording as wording
from giveway.whatif._changes import Changes, changes_of
from giveway.whatif._names import ACTUAL, RESERVED
from giveway.whatif._sizing import Sized, Try, mean_demand, smallest_fleet

Watcher = Callable[[str, int], Callable[[], object]]
"""Told of a replay's name and its number of jobs. What it returns is called as each finishes."""


MAX_JOBS_SIZED_BY_DEFAULT = 5000
_POOLED = BaselineName.POOLED
_HOURS_IN_A_YEAR = 12 * HOURS_IN_A_MONTH


class ComparisonOptions(NamedTuple):
    """`prices` override the first policy's. `today` names the scheduler that stands for today."""

    assumed: JobOverrides = JobOverrides()
    prices: Mapping[str, float] = {}
    today: str | None = None
    until: float = math.inf


class SmallestFleet(msgspec.Struct):
    """With no `result`, the policy does not match today's delays even on the whole fleet.

    `spare_when_pooled` is what one plain queue could do without, if that matches at all.
    """

    spare_gpus: int
    spare_nodes: int
    spare_by_model: dict[str, int]
    spare_when_pooled: int | None
    mean_demand: float
    yearly_saving: float
    tried: list[Try]
    result: SchedulerMetrics | None
    changes: Changes | None


class Comparison:
    def __init__(
        self,
        history: History,
        fleet: FleetSpec,
        policies: Mapping[str, Policy],
        question: ComparisonOptions,
        watch: Watcher = lambda *_: lambda: None,
    ) -> None:
        self._history, self._fleet, self._question, self._watch = history, fleet, question, watch
        jobs = fit_to_fleet(history, fleet)
        if question.until < jobs[0][0].submit:
            raise UserError(
                f"--until is before the first job, at {jobs[0][0].submit:.0f}. Raise it."
            )
        self._scenarios = {
            name: build_scenario(jobs, fleet, policy, question.assumed, history.source)
            for name, policy in policies.items()
        }
        self._first = next(iter(self._scenarios.values()))
        policy = self._first.policy
        prices = Prices(policy.prices | dict(question.prices), policy.currency)
        self._yardstick = Evaluator(self._first, prices, measured_period(history, question.until))
        absent = {ACTUAL: not history.has_starts, BaselineName.PARTITIONED: not fleet.owners}
        self.names = [*policies, *(name for name in RESERVED if not absent.get(name))]
        if question.today and question.today not in self.names:
            raise UserError(
                f"--today: there is no '{question.today}'. {suggest(question.today, self.names)}"
            )
        self._courses: dict[str, ScheduleOutcome] = {}
        self._is_too_long_to_size = False
        self._smallest: dict[str, SmallestFleet] = {}

    @property
    def _today(self) -> str:
        """Owners stand for today only if every job fits its team's nodes."""
        course = self._courses.get(BaselineName.PARTITIONED)
        usual = BaselineName.PARTITIONED if course and not course.never_started else _POOLED
        return self._question.today or (ACTUAL if ACTUAL in self.names else str(usual))

    def run(self, name: str, log: TextIO | None = None) -> None:
        scenario = self._scenarios.get(name, self._first)
        if name == ACTUAL:
            self._courses[name] = actual_outcome(scenario, self._history, self._question.until)
        else:
            self._courses[name] = self._replay(name, scenario, math.inf, log)

    def _replay(
        self, name: str, scenario: Scenario, most_waiting: float, log: TextIO | None = None
    ) -> ScheduleOutcome:
        scheduler: Scheduler = (
            Engine(scenario.policy)
            if name in self._scenarios
            else baseline(BaselineName(name), scenario.policy, self._fleet.owners)
        )
        on_finished = self._watch(f"{name} on {scenario.fleet.gpus:,} GPUs", len(scenario.jobs))
        played = Simulation(scenario, scheduler).run(
            self._question.until, on_finished, most_waiting
        )
        if log:
            write_run_log(log, played)
        return outcome_of_replay(played, scenario.fleet)

    def find_smallest_fleets(self, is_wanted: bool | None) -> None:
        """Once every scheduler has been played. With None, only if that will not take long."""
        self._is_too_long_to_size = (
            is_wanted is None and len(self._first.jobs) > MAX_JOBS_SIZED_BY_DEFAULT
        )
        if is_wanted is False or self._is_too_long_to_size:
            return
        yardstick, today = self._yardstick, self._courses[self._today].delays
        demand = mean_demand(self._first, yardstick.period)

        def sized(name: str) -> Sized:
            scenario, replay = self._scenarios.get(name, self._first), partial(self._replay, name)
            return smallest_fleet(scenario, self._courses[name], today, demand, replay)

        pooled = sized(_POOLED)
        for name in self._scenarios:
            tried, nodes, fleet, course = sized(name)
            spare, matches = FleetSpec(nodes, {}, []), tried[0].matches
            self._smallest[name] = SmallestFleet(
                spare_gpus=spare.gpus,
                spare_nodes=len(nodes),
                spare_by_model=dict(Counter(card.model for node in nodes for card in node.devices)),
                spare_when_pooled=self._fleet.gpus - pooled.fleet.gpus
                if pooled.tried[0].matches
                else None,
                mean_demand=round(demand, 1),
                yearly_saving=round(hourly_cost(spare, yardstick.prices) * _HOURS_IN_A_YEAR, 2),
                tried=sorted(tried, key=lambda each: -each.gpus),
                result=yardstick.figures(name, course, fleet) if matches else None,
                changes=self._changes(course) if matches else None,
            )

    def _changes(self, course: ScheduleOutcome) -> Changes:
        before = self._courses[self._today].delays
        return changes_of(before, course.delays, self._yardstick.groups, self._first.jobs)

    def report(self) -> dict[str, Any]:
        history, fleet, yardstick = self._history, self._fleet, self._yardstick
        compares = len(self._courses) > 1
        results = [yardstick.figures(name, course, fleet) for name, course in self._courses.items()]
        report: dict[str, Any] = msgspec.to_builtins(
            {
                "history": {
                    "source": history.source,
                    "format": history.format,
                    "jobs": len(self._first.jobs),
                    "teams": len(yardstick.groups["team"]),
                    "gpu_hours": round(yardstick.work / 3600, 4),
                    "gpu_hours_too_large": round(
                        history.gpu_seconds / 3600 - yardstick.work / 3600, 2
                    )
                    or 0,
                    "origin": history.origin,
                    "period_s": list(yardstick.period),
                    "left_out": history.skipped.all(),
                },
                "fleet": {
                    "gpus": fleet.gpus,
                    "nodes": len(fleet.nodes),
                    "price": round(hourly_cost(fleet, yardstick.prices) / (fleet.gpus or 1), 4),
                    "price_assumed": any(
                        yardstick.prices.of(model).assumed for model in fleet.models
                    ),
                },
                "currency": yardstick.prices.currency,
                "today": self._today if compares else None,
                "results": results,
                "changes": {
                    name: self._changes(self._courses[name])
                    for name in self._scenarios
                    if compares and name != self._today
                },
                "smallest_fleet": self._smallest,
                "notes": self._notes(results),
            }
        )
        stated = [*self._first.assumptions, *history.assumptions]
        report["assumptions"] = wording.assumptions(report, stated, self._first.policy.preemption)
        return {
            "summary": wording.summary(report) + [wording.SIZING_HINT] * self._is_too_long_to_size
        } | report

    def _notes(self, results: list[SchedulerMetrics]) -> list[str]:
        notes = [*self._history.notes, *self._fleet.notes]
        for name, scenario in self._scenarios.items():
            notes += (f"{name}: " * (len(self._scenarios) > 1) + note for note in scenario.notes)
        for each in results if self._question.until == math.inf else ():
            by_owner = each.scheduler in (BaselineName.FIFO, BaselineName.PARTITIONED)
            if each.finished < each.jobs:
                jobs = count_of(each.jobs - each.finished, "job")
                notes.append(
                    f"under {each.scheduler}, {jobs} never ran, being larger than "
                    f"{'the nodes open to the team' if by_owner else 'a quota allows'}. "
                    "The delays omit them."
                )
        for name in self._question.prices:
            if name != "default" and not models_named([name], self._fleet.models):
                notes.append(f"no GPU is of model '{name}', so its price is not used.")
        if BaselineName.PARTITIONED in self._courses and not self._fleet.owners:
            notes.append("no node has an owner, so partitioned is the same as pooled.")
        really = self._courses.get(ACTUAL)
        if really and (most := really.held.values.max()) > self._fleet.gpus + 0.01:
            notes.append(
                f"the jobs really held up to {most:,.0f} GPUs at once, and these nodes have "
                f"{self._fleet.gpus:,}. So the replays have less than the real cluster had."
            )
        return notes
