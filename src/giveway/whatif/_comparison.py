"""This module replays one history under several schedulers, and builds the report."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

import msgspec

from giveway._drivers.replay.calendar_metrics import (
    calendar_of_replay,
    has_calendar,
    score_deadlines,
)
from giveway._drivers.replay.defaults import JobOverrides
from giveway._drivers.replay.fitting import fit_to_fleet
from giveway._drivers.replay.idle_metrics import use_of_history
from giveway._drivers.replay.metrics import (
    Cost,
    Evaluator,
    SchedulerMetrics,
    hourly_cost,
    mean_price,
)
from giveway._drivers.replay.outcome import (
    ScheduleOutcome,
    actual_outcome,
    actual_runs,
    measured_period,
    outcome_of_replay,
)
from giveway._drivers.replay.run_log import write_run_log
from giveway._drivers.replay.scenario import Scenario, build_scenario
from giveway._drivers.replay.shares import grow_shares_to_memory, with_tier_shares
from giveway._drivers.replay.simulation import Simulation
from giveway._engine import BaselineName, Engine, Scheduler, baseline
from giveway._model.doubts import Doubt, DoubtKind, Figure, is_doubted
from giveway._model.gpu_models import models_named
from giveway._policy.prices import HOURS_IN_A_MONTH, Prices
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec, History
from giveway.whatif import _wording as wording
from giveway.whatif._changes import Changes, compare_delays
from giveway.whatif._doubts import Evidence, find_doubts, outgrows
from giveway.whatif._pool import OnFinished, ShowProgress, no_progress
from giveway.whatif._schedulers import ACTUAL, BUILT_IN
from giveway.whatif._sizing import (
    FleetSearch,
    FleetTrial,
    SearchEnd,
    Sizing,
    smallest_fleets,
)
from giveway.whatif._slurm_models import SlurmModels

MAX_JOBS_SIZED_BY_DEFAULT = 50_000
_HOUR = 3600
_HOURS_IN_A_YEAR = 12 * HOURS_IN_A_MONTH


class ComparisonOptions(NamedTuple):
    """These are the user's choices for a comparison."""

    overrides: JobOverrides = JobOverrides()
    prices: Mapping[str, float] = {}
    """By GPU model. They override the first policy's."""
    today: str | None = None
    """The scheduler that the policies are compared with."""
    until: float = math.inf
    """When replays stop, on the history's clock."""
    compare_slurm: bool | None = None
    """Whether to replay the `slurm` baseline. By default, that is done for Slurm's own history."""


class SmallestFleet(msgspec.Struct):
    """This is the smallest fleet on which a policy matches today. Its fields are report keys."""

    spare_gpus: int
    spare_nodes: int
    spare_by_model: dict[str, int]
    spare_when_pooled: int | None
    """The GPUs that the pooled baseline could spare, or None if it does not match today."""
    mean_demand: float
    yearly_saving: float | None
    """None if it is in doubt."""
    tried: list[FleetTrial]
    ended_by: SearchEnd
    result: SchedulerMetrics | None
    """None if the policy does not match today even on the whole fleet."""
    changes: Changes | None


class Comparison:
    """A Comparison sets one or more policies beside the baselines and what really happened.

    Call `run` for some of its `names`, then `find_smallest_fleets` if all were run, then `report`.
    """

    names: list[str]
    """The schedulers that can be run. The policies come first."""

    def __init__(
        self,
        history: History,
        fleet: FleetSpec,
        policies: Mapping[str, Policy],
        options: ComparisonOptions,
    ) -> None:
        self._history = history
        self._fleet = fleet
        self._options = options

        requests = fit_to_fleet(history, fleet)
        grow_shares_to_memory(requests, fleet, history)
        first_job, _ = requests[0]
        if options.until < first_job.submit:
            raise UserError(
                f"--until is before the first job, at {first_job.submit:.0f}. Raise it."
            )
        self._scenarios = {
            name: build_scenario(
                requests, fleet, policy, options.overrides, history.source, history.origin
            )
            for name, policy in policies.items()
        }
        # The first policy supplies the prices, the groups of jobs and the baselines' scenario.
        self._first_scenario = next(iter(self._scenarios.values()))
        # Only a policy gives its tiers' shares. Under the baselines, jobs keep their whole cards.
        shares = {name: with_tier_shares(each) for name, each in self._scenarios.items()}
        self._scenarios = {name: each.scenario for name, each in shares.items()}
        self._crowded = {name: each.crowded for name, each in shares.items()}
        first_policy = self._first_scenario.policy
        prices = Prices(first_policy.prices | dict(options.prices), first_policy.currency)
        records = [record for record, _ in requests]
        period = measured_period(records, options.until, is_excerpt=history.is_excerpt)
        self._evaluator = Evaluator(self._first_scenario, prices, period, options.until)

        self._has_calendar = any(map(has_calendar, self._scenarios.values()))
        self._slurm = SlurmModels(history, list(policies), options.today, options.compare_slurm)
        self.names = [*policies, *filter(self._applies, BUILT_IN), *self._slurm.names]
        if options.today and options.today not in self.names:
            suggestion = suggest(options.today, self.names)
            raise UserError(f"--today: there is no '{options.today}'. {suggestion}")

        self._outcomes: dict[str, ScheduleOutcome] = {}
        self._sizings: dict[str, Sizing] = {}
        self._is_too_long_to_size = False

    @property
    def scenario(self) -> Scenario:
        """The jobs and the fleet, under the first policy."""
        return self._scenarios[self.names[0]]

    def run(self, name: str, log: TextIO | None = None, show: ShowProgress = no_progress) -> None:
        """Replay one scheduler on the whole fleet, and write its run log if a file is given."""
        scenario = self._scenario_for(name)
        if name == ACTUAL:
            self._outcomes[name] = self._actual(scenario)
            return
        if self._slurm.is_needless(name, self._outcomes):
            return
        title = f"{name} on {scenario.fleet.gpus:,} GPUs"
        finished = itertools.count(1)

        def on_finished() -> None:
            show(title, next(finished) / len(scenario.jobs))

        self._outcomes[name] = self._replay(name, scenario, math.inf, on_finished, log)

    def find_smallest_fleets(
        self, is_wanted: bool | None, show: ShowProgress = no_progress
    ) -> None:
        """Find each policy's smallest fleet. With None, do so only if the history is short."""
        is_long = len(self._first_scenario.jobs) > MAX_JOBS_SIZED_BY_DEFAULT
        self._is_too_long_to_size = is_wanted is None and is_long
        if is_wanted is False or self._is_too_long_to_size:
            return
        period = self._evaluator.period
        delays_today = self._outcomes[self._today()].delays
        searches = {
            name: FleetSearch(self._scenario_for(name), self._outcomes[name], delays_today, period)
            for name in (*self._scenarios, BaselineName.POOLED)
        }
        self._sizings = smallest_fleets(searches, self._replay, len(delays_today), show)

    def report(self) -> dict[str, Any]:
        """Return the results so far, as plain data that can be written as JSON."""
        today = self._today() if len(self._outcomes) > 1 else None
        doubts = self._doubts(today)
        results = [
            self._metrics(name, outcome, self._fleet, doubts)
            for name, outcome in self._outcomes.items()
        ]
        changes = {}
        if today:
            policies = [name for name in self._scenarios if name != today]
            changes = {name: self._changes_from_today(self._outcomes[name]) for name in policies}
        report: dict[str, Any] = msgspec.to_builtins(
            {
                "doubts": doubts,
                "history": self._history_section(),
                "fleet": self._fleet_section(),
                "currency": self._evaluator.prices.currency,
                "today": today,
                "results": results,
                "changes": changes,
                "smallest_fleet": {
                    name: self._smallest_fleet(name, doubts)
                    for name in self._scenarios
                    if name in self._sizings
                },
                "notes": [*self._notes_on_inputs(), *self._notes_on_results(results)],
            }
        )
        if slurm := self._slurm.compare(self._outcomes, today, self._first_scenario, self._changes):
            report["slurm"] = msgspec.to_builtins(slurm)

        about_jobs = [*self._first_scenario.assumptions, *self._history.assumptions]
        preemption = self._first_scenario.policy.preemption
        report["assumptions"] = about_jobs + wording.assumptions(report, preemption)
        summary = wording.summary(report)
        if self._is_too_long_to_size:
            summary.append(wording.SIZING_HINT)
        return {"summary": summary, **report}

    def _applies(self, name: str) -> bool:
        """Return whether the inputs have what a built-in scheduler needs."""
        if name == ACTUAL:
            return self._history.has_starts
        if name == BaselineName.PARTITIONED:
            return bool(self._fleet.owners)
        return True

    def _scenario_for(self, name: str) -> Scenario:
        return self._scenarios.get(name, self._first_scenario)

    def _today(self) -> str:
        """Return the name of the scheduler that the policies are compared with."""
        if self._options.today:
            return self._options.today
        if ACTUAL in self.names:
            return ACTUAL
        # If a job does not fit on its team's own nodes, the real cluster was not partitioned.
        partitioned = self._outcomes.get(BaselineName.PARTITIONED)
        if partitioned and not partitioned.never_started:
            return str(BaselineName.PARTITIONED)
        return str(BaselineName.POOLED)

    def _actual(self, scenario: Scenario) -> ScheduleOutcome:
        until = self._options.until
        outcome = actual_outcome(scenario, self._history, until)
        if not self._has_calendar:
            return outcome
        records = (traced.record for traced in scenario.jobs)
        ends = (
            math.inf if record.use and record.use.ends_in_reclaim else actual_runs(record)[-1][1]
            for record in records
        )
        return outcome._replace(calendar=score_deadlines(scenario, ends, until))

    def _replay(
        self,
        name: str,
        scenario: Scenario,
        max_total_wait: float,
        on_finished: OnFinished,
        log: TextIO | None = None,
    ) -> ScheduleOutcome:
        scheduler: Scheduler
        if name in self._scenarios:
            scheduler = Engine(scenario.policy)
        else:
            scheduler = baseline(BaselineName(name), scenario.policy, self._fleet.owners)
        simulation = Simulation(scenario, scheduler)
        jobs = simulation.run(self._options.until, on_finished, max_total_wait)
        if log:
            write_run_log(log, jobs)
        outcome = outcome_of_replay(jobs, scenario.fleet)
        if not self._has_calendar:
            return outcome
        calendar = calendar_of_replay(scenario, jobs, simulation.calendar, self._options.until)
        return outcome._replace(calendar=calendar)

    def _doubts(self, today: str | None) -> list[Doubt]:
        evidence = Evidence(
            history=self._history,
            scenario=self._first_scenario,
            period=self._evaluator.period,
            until=self._options.until,
            gpu_seconds=self._evaluator.gpu_seconds,
            prices=self._evaluator.prices,
            outcomes=self._outcomes,
            policies=self._scenarios.keys(),
            today=today,
            is_sized=bool(self._sizings),
            crowded=self._crowded,
        )
        return find_doubts(evidence)

    def _metrics(
        self, name: str, outcome: ScheduleOutcome, fleet: FleetSpec, doubts: list[Doubt]
    ) -> SchedulerMetrics:
        """Return a scheduler's figures, but for those that cannot be right."""
        metrics = self._evaluator.metrics(name, outcome, fleet)
        if name == ACTUAL and outgrows(outcome, fleet.gpus, self._evaluator.period):
            # These would be parts of a fleet that the jobs did not run on.
            metrics.allocated_pct = None
            metrics.allocated_at_end_pct = None
            metrics.idle_while_waiting_pct = None
            metrics.cost.fleet = None
            metrics.cost.idle_while_waiting = None
        # Free GPUs are not wasted on a job that can never run, or that waited for something else.
        strands_jobs = metrics.unfinished and self._options.until == math.inf
        is_unexplained = any(doubt.kind is DoubtKind.UNEXPLAINED_WAITS for doubt in doubts)
        if strands_jobs or (name == ACTUAL and is_unexplained):
            metrics.idle_while_waiting_pct = None
            metrics.cost.idle_while_waiting = None
        if is_doubted(doubts, Figure.COST):
            metrics.cost = Cost()
            if metrics.idle:
                metrics.idle = metrics.idle.priced(None)
        return metrics

    def _smallest_fleet(self, name: str, doubts: list[Doubt]) -> SmallestFleet:
        sizing = self._sizings[name]
        pooled = self._sizings[BaselineName.POOLED]
        spare = FleetSpec(sizing.removed, {}, [])
        by_model = Counter(device.model for node in spare.nodes for device in node.devices)
        result = None
        changes = None
        if sizing.matches:
            result = self._metrics(name, sizing.outcome, sizing.fleet, doubts)
            changes = self._changes_from_today(sizing.outcome)
        saving = None
        if not is_doubted(doubts, Figure.SAVING, name):
            saving = round(hourly_cost(spare, self._evaluator.prices) * _HOURS_IN_A_YEAR, 2)
        return SmallestFleet(
            spare_gpus=spare.gpus,
            spare_nodes=len(spare.nodes),
            spare_by_model=dict(by_model),
            spare_when_pooled=self._fleet.gpus - pooled.fleet.gpus if pooled.matches else None,
            mean_demand=round(sizing.mean_demand, 1),
            yearly_saving=saving,
            tried=sorted(sizing.trials, key=lambda trial: -trial.gpus),
            ended_by=sizing.ended_by,
            result=result,
            changes=changes,
        )

    def _changes_from_today(self, outcome: ScheduleOutcome) -> Changes:
        return self._changes(self._outcomes[self._today()], outcome)

    def _changes(self, before: ScheduleOutcome, after: ScheduleOutcome) -> Changes:
        jobs = self._first_scenario.jobs
        return compare_delays(before.delays, after.delays, self._evaluator.groups, jobs)

    def _history_section(self) -> dict[str, Any]:
        history = self._history
        hours_replayed = self._evaluator.gpu_seconds / _HOUR
        hours_too_large = round(history.gpu_seconds / _HOUR - hours_replayed, 2)
        use = use_of_history(self._first_scenario, self._evaluator.gpu_seconds)
        return {
            "source": history.source,
            "format": history.format,
            "jobs": len(self._first_scenario.jobs),
            "teams": len(self._evaluator.groups.by_team),
            "gpu_hours": round(hours_replayed, 4),
            "gpu_hours_too_large": max(0, hours_too_large),  # Shares may have grown.
            "origin": history.origin,
            "period_s": list(self._evaluator.period),
            "until_s": None if self._options.until == math.inf else self._options.until,
            "left_out": history.skipped.all(),
            **({"use": use} if use else {}),
        }

    def _fleet_section(self) -> dict[str, Any]:
        fleet = self._fleet
        prices = self._evaluator.prices
        return {
            "gpus": fleet.gpus,
            "nodes": len(fleet.nodes),
            "price": round(mean_price(fleet, prices), 4),
            "price_assumed": any(prices.of(model).assumed for model in fleet.models),
        }

    def _notes_on_inputs(self) -> Iterator[str]:
        yield from self._history.notes
        yield from self._fleet.notes
        for name, scenario in self._scenarios.items():
            prefix = f"{name}: " if len(self._scenarios) > 1 else ""
            for note in scenario.notes:
                yield prefix + note

    def _notes_on_results(self, results: list[SchedulerMetrics]) -> Iterator[str]:
        # A replay that is stopped early is expected to leave jobs unfinished.
        if self._options.until == math.inf:
            for result in results:
                if result.unfinished:
                    yield _note_on_unfinished_jobs(result)
        for model in self._options.prices:
            if model != "default" and not models_named([model], self._fleet.models):
                yield f"no GPU is of model '{model}', so its price is not used."
        yield from self._slurm.notes
        if BaselineName.PARTITIONED in self._outcomes and not self._fleet.owners:
            yield "no node has an owner, so partitioned is the same as pooled."
        if actual := self._outcomes.get(ACTUAL):
            peak = actual.held.values.max()
            if peak > self._fleet.gpus + 0.01:
                yield (
                    f"the jobs really held up to {peak:,.0f} GPUs at once, and these nodes have "
                    f"{self._fleet.gpus:,}. So the replays have fewer than the real cluster had."
                )


def _note_on_unfinished_jobs(result: SchedulerMetrics) -> str:
    if result.scheduler in (BaselineName.FIFO, BaselineName.PARTITIONED):
        limit = "the nodes that its team may use"
    else:
        limit = "a quota allows"
    jobs = count_of(result.unfinished, "job")
    if result.calendar and result.calendar.reservations:
        return (
            f"under {result.scheduler}, {jobs} never finished, and the delays leave that out. Such "
            f"a job is larger than {limit}, or the reservations never leave it enough GPUs for "
            "long enough. A time limit, saving on notice or a reservation's lead_time may help."
        )
    return (
        f"under {result.scheduler}, {jobs} never ran. Such a job is larger than {limit}, and is "
        "left out of the delays."
    )
