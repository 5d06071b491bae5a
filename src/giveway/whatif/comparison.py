"""One history under several schedulers, and on smaller fleets."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TextIO

import msgspec
import numpy as np

from giveway.engine.baselines import BaselineName, baseline
from giveway.engine.engine import Engine, Scheduler
from giveway.policy.prices import HOURS_IN_A_MONTH, Prices
from giveway.policy.schema import Policy
from giveway.protocol.errors import UserError, suggest
from giveway.protocol.units import count_of
from giveway.replay.assuming import Assumed
from giveway.replay.course import Course, course_in_fact, course_of_replay
from giveway.replay.figures import Figures, Yardstick, hourly_cost, spread_of
from giveway.replay.run_log import write_run_log
from giveway.replay.scenario import Scenario, scenario_of
from giveway.replay.shapes import fitted
from giveway.replay.simulation import Simulation
from giveway.sources.history.record import Fleet, History
from giveway.whatif import wording
from giveway.whatif.changes import Changes, changes_of
from giveway.whatif.names import ACTUAL, RESERVED
from giveway.whatif.shrinking import order_of_removal, without

Watcher = Callable[[str, int], Callable[[], object]]
"""Told of a replay's name and its number of jobs. What it returns is called as each finishes."""

_FINEST_STEP = 0.005


class Question(NamedTuple):
    """`prices` override the first policy's. `today` names the scheduler that stands for today."""

    assumed: Assumed = Assumed()
    prices: Mapping[str, float] = {}
    today: str | None = None
    until: float = math.inf


class Try(msgspec.Struct):
    """The delays are None where the replay was given up, as hopeless."""

    gpus: int
    matches: bool
    mean_delay_s: float | None
    p99_delay_s: float | None


class SmallestFleet(msgspec.Struct):
    """With no `result`, the policy does not match today's delays even on the whole fleet."""

    spare_gpus: int
    spare_nodes: int
    spare_by_model: dict[str, int]
    yearly_saving: float
    tried: list[Try]
    result: Figures | None
    changes: Changes | None


class Comparison:
    def __init__(
        self,
        history: History,
        fleet: Fleet,
        policies: Mapping[str, Policy],
        question: Question,
        watch: Watcher = lambda *_: lambda: None,
    ) -> None:
        self._history, self._fleet, self._question, self._watch = history, fleet, question, watch
        jobs = fitted(history, fleet)
        if question.until < jobs[0][0].submit:
            raise UserError(
                f"--until is before the first job, at {jobs[0][0].submit:.0f}. Raise it."
            )
        self._scenarios = {
            name: scenario_of(jobs, fleet, policy, question.assumed, history.source)
            for name, policy in policies.items()
        }
        self._first = next(iter(self._scenarios.values()))
        policy = self._first.policy
        prices = Prices(policy.prices | dict(question.prices), policy.currency)
        self._yardstick = Yardstick(self._first, prices, question.until)
        absent = {ACTUAL: not history.has_starts, BaselineName.PARTITIONED: not fleet.owners}
        self.names = [*policies, *(name for name in RESERVED if not absent.get(name))]
        likeliest = (ACTUAL, BaselineName.PARTITIONED, BaselineName.POOLED)
        self._today = question.today or str(next(n for n in likeliest if n in self.names))
        if self._today not in self.names:
            raise UserError(
                f"--today: there is no '{self._today}'. {suggest(self._today, self.names)}"
            )
        self._courses: dict[str, Course] = {}
        self._smallest: dict[str, SmallestFleet] = {}

    def play(self, name: str, log: TextIO | None = None) -> None:
        scenario = self._scenarios.get(name, self._first)
        if name == ACTUAL:
            self._courses[name] = course_in_fact(scenario, self._history, self._question.until)
            return
        scheduler: Scheduler = (
            Engine(scenario.policy)
            if name in self._scenarios
            else baseline(BaselineName(name), scenario.policy, self._fleet.owners)
        )
        on_finished = self._watch(name, len(scenario.jobs))
        played = Simulation(scenario, scheduler).run(self._question.until, on_finished)
        self._courses[name] = course_of_replay(played, self._fleet)
        if log:
            write_run_log(log, played)

    def find_smallest_fleets(self) -> None:
        """Once every scheduler has been played."""
        for name in self._scenarios:
            self._smallest[name] = self._smallest_for(name)

    def _smallest_for(self, name: str) -> SmallestFleet:
        """By halving, which takes it that fewer GPUs never help."""
        scenario, best = self._scenarios[name], self._courses[name]
        tried = [self._judged(self._fleet, best)]
        if not tried[0].matches:
            return SmallestFleet(0, 0, {}, 0, tried, None, None)
        order, fleet = order_of_removal(scenario), self._fleet
        enough, too_many = 0, len(order) + 1
        while too_many - enough > max(1, _FINEST_STEP * len(order)):
            smaller = without(scenario, order[: (middle := (enough + too_many) // 2)])
            course = self._on_smaller(name, smaller, may_give_up=not np.isnan(best.delays).any())
            tried.append(self._judged(smaller.fleet, course))
            if course and tried[-1].matches:
                enough, best, fleet = middle, course, smaller.fleet
            else:
                too_many = middle
        spare = Fleet(order[:enough], {}, [])
        return SmallestFleet(
            spare_gpus=spare.gpus,
            spare_nodes=enough,
            spare_by_model=dict(Counter(card.model for node in spare.nodes for card in node.cards)),
            yearly_saving=round(
                hourly_cost(spare, self._yardstick.prices) * 12 * HOURS_IN_A_MONTH, 2
            ),
            tried=sorted(tried, key=lambda each: -each.gpus),
            result=self._yardstick.figures(name, best, fleet),
            changes=self._changes(best),
        )

    def _on_smaller(self, name: str, scenario: Scenario, *, may_give_up: bool) -> Course | None:
        today = spread_of(self._courses[self._today].delays)
        allowed = (today.mean + 1) * len(scenario.jobs) if today and may_give_up else math.inf
        on_finished = self._watch(f"{name} on {scenario.fleet.gpus:,} GPUs", len(scenario.jobs))
        simulation = Simulation(scenario, Engine(scenario.policy))
        course = course_of_replay(simulation.run(math.inf, on_finished, allowed), scenario.fleet)
        return None if may_give_up and np.isnan(course.delays).any() else course

    def _judged(self, fleet: Fleet, course: Course | None) -> Try:
        before = self._courses[self._today].delays
        today, spread = spread_of(before), spread_of(course.delays) if course else None
        if not (course and today and spread):
            return Try(fleet.gpus, False, None, None)
        stranded = (np.isnan(course.delays) & ~np.isnan(before)).any()
        no_worse = spread.mean < today.mean + 0.5 and spread.p99 < today.p99 + 0.5
        return Try(fleet.gpus, no_worse and not stranded, spread.mean, spread.p99)

    def _changes(self, course: Course) -> Changes:
        before = self._courses[self._today].delays
        return changes_of(before, course.delays, self._yardstick.groups, self._first.jobs)

    def report(self) -> dict[str, Any]:
        history, fleet, yardstick = self._history, self._fleet, self._yardstick
        compares = len(self._courses) > 1
        results = [yardstick.figures(name, course, fleet) for name, course in self._courses.items()]
        models = {card.model for node in fleet.nodes for card in node.cards}
        report: dict[str, Any] = msgspec.to_builtins(
            {
                "history": {
                    "source": history.source,
                    "format": history.format,
                    "jobs": len(self._first.jobs),
                    "teams": len(yardstick.groups["team"]),
                    "gpu_hours": round(yardstick.work / 3600, 4),
                    "origin": history.origin,
                    "period_s": list(yardstick.period),
                    "left_out": history.left_out.all(),
                },
                "fleet": {
                    "gpus": fleet.gpus,
                    "nodes": len(fleet.nodes),
                    "price": round(hourly_cost(fleet, yardstick.prices) / (fleet.gpus or 1), 4),
                    "price_assumed": any(yardstick.prices.of(model).assumed for model in models),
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
        return {"summary": wording.summary(report)} | report

    def _notes(self, results: list[Figures]) -> list[str]:
        notes = [*self._history.notes, *self._fleet.notes]
        for name, scenario in self._scenarios.items():
            notes += (f"{name}: " * (len(self._scenarios) > 1) + note for note in scenario.notes)
        for each in results if self._question.until == math.inf else ():
            by_owner = each.scheduler in (BaselineName.FIFO, BaselineName.PARTITIONED)
            if each.finished < each.jobs:
                jobs = count_of(each.jobs - each.finished, "job")
                notes.append(
                    f"under {each.scheduler}, {jobs} never ran, being larger than "
                    f"{'the team owns' if by_owner else 'a quota allows'}; the delays omit them."
                )
        really = self._courses.get(ACTUAL)
        if really and (most := really.held.values.max()) > self._fleet.gpus + 0.01:
            notes.append(
                f"the jobs really held up to {most:,.0f} GPUs at once, and these nodes have "
                f"{self._fleet.gpus:,}. So the replays have less than the real cluster had."
            )
        return notes
