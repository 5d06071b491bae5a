"""This module replays a part of a history under one policy, and measures what a search weighs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from giveway._drivers.replay.calendar_metrics import calendar_of_replay
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.sim_job import SimJob
from giveway._drivers.replay.simulation import Simulation
from giveway._drivers.replay.step_function import Numbers
from giveway._engine import Engine
from giveway._policy.schema import Policy
from giveway.whatif._pool import OnFinished
from giveway.whatif._tuning.guarantee_waits import guarantee_waits

_WINDOWS = 4


class Figures(Struct, frozen=True):
    """These say how a policy did. They are keys in the report, and are 0 if they have no jobs."""

    mean_delay_s: float
    redone_work_pct: float
    protected_mean_s: float
    protected_longest_s: float
    guarantee_wait_mean_s: float
    guarantee_wait_p99_s: float
    upper_tiers_mean_s: float
    """Of the unprotected tiers above the lowest that has jobs."""
    mean_by_gpus_s: float
    """Each job counts once for each of its GPUs, so this shows what large jobs lose."""
    longest_delay_s: float
    deadlines_missed: float
    unfinished: float


class Score(NamedTuple):
    """A Score is what is kept of one replay."""

    figures: Figures
    delay_by_window: list[float]
    """The total delay in each quarter of the jobs, by their order of arrival."""
    delay_by_team: dict[str, float]
    """Each team's mean delay."""


MEAN_DELAY = Figures.__struct_fields__.index("mean_delay_s")


def table_of(scores: Sequence[Score]) -> Numbers:
    """Return a row for each score, with a column for each of its figures."""
    return np.array([astuple(score.figures) for score in scores], np.float64)


def mean_figures(scores: Sequence[Score]) -> Figures:
    return Figures(*table_of(scores).mean(axis=0).round(3).tolist())


def score_of(scenario: Scenario, promised: Policy, on_finished: OnFinished) -> Score:
    """Replay a scenario, and measure its waits against the guarantees of the policy `promised`.

    Against its own, a policy could shorten the guarantee wait by guaranteeing less.
    """
    simulation = Simulation(scenario, Engine(scenario.policy))
    jobs = simulation.run(on_finished=on_finished)
    finished = [sim for sim in jobs if sim.delay is not None]

    tiers_used = {sim.job.tier for sim in jobs}
    tiers = [tier for tier in promised.tiers if tier.name in tiers_used]
    protected_tiers = {tier.name for tier in tiers if tier.protected}
    upper_tiers = {tier.name for tier in tiers[:-1]} - protected_tiers
    delays = _delays(finished)
    protected = _delays(sim for sim in finished if sim.job.tier in protected_tiers)
    waits = np.sort(guarantee_waits(jobs, promised)).tolist()
    gpus = [sim.job.request.gpus for sim in finished]
    work = sum(sim.job.request.gpus * sim.duration for sim in jobs)
    figures = Figures(
        mean_delay_s=_mean(delays),
        redone_work_pct=100 * sum(sim.job.request.gpus * sim.redone for sim in jobs) / (work or 1),
        protected_mean_s=_mean(protected),
        protected_longest_s=max(protected, default=0),
        guarantee_wait_mean_s=_mean(waits),
        guarantee_wait_p99_s=waits[int(0.99 * (len(waits) - 1))] if waits else 0,
        upper_tiers_mean_s=_mean(_delays(sim for sim in finished if sim.job.tier in upper_tiers)),
        mean_by_gpus_s=float(np.dot(delays, gpus)) / (sum(gpus) or 1),
        longest_delay_s=max(delays, default=0),
        deadlines_missed=calendar_of_replay(scenario, jobs, None, np.inf).deadlines_missed,
        unfinished=len(jobs) - len(finished),
    )

    by_team = defaultdict(list)
    for sim, delay in zip(finished, delays, strict=True):
        by_team[sim.job.team].append(delay)
    windows = np.array_split(np.array(_delays(jobs)), _WINDOWS)
    return Score(
        figures,
        delay_by_window=[float(window.sum()) for window in windows],
        delay_by_team={team: _mean(own) for team, own in by_team.items()},
    )


def _delays(jobs: Iterable[SimJob]) -> list[float]:
    return [sim.delay or 0.0 for sim in jobs]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / (len(values) or 1)
