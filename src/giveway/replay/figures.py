"""The figures by which a replay is judged."""

from collections.abc import Sequence

from msgspec import Struct

from giveway.model.resources import WHOLE
from giveway.replay.scenario import Scenario
from giveway.replay.simulation import Played, RunOutcome


class Spread(Struct):
    mean: float
    p99: float
    max: float


class Figures(Struct):
    """Delays are of the jobs that finished."""

    scheduler: str
    jobs: int
    finished: int
    never_started: int
    delay_s: Spread | None
    delay_s_by_tier: dict[str, Spread]
    preemptions: int
    most_preemptions_of_one_job: int
    redone_work_pct: float
    allocated_at_end_pct: float


def _spread(jobs: Sequence[Played]) -> Spread | None:
    delays = sorted(delay for played in jobs if (delay := played.delay) is not None)
    if not delays:
        return None
    p99 = delays[int(0.99 * (len(delays) - 1))]
    return Spread(round(sum(delays) / len(delays), 1), round(p99, 3), round(delays[-1], 3))


def figures_of(name: str, scenario: Scenario, jobs: Sequence[Played]) -> Figures:
    by_tier = {
        tier.name: _spread([played for played in jobs if played.job.tier == tier.name])
        for tier in scenario.policy.tiers
    }
    hits = [sum(run.outcome is RunOutcome.PREEMPTED for run in played.runs) for played in jobs]
    work = sum(played.job.demand.gpus * played.duration for played in jobs)
    redone = sum(played.job.demand.gpus * played.redone for played in jobs)
    running = [p for p in jobs if p.runs and p.runs[-1].outcome is RunOutcome.RUNNING]
    held = sum(played.job.demand.gpus for played in running)
    fleet = WHOLE * sum(len(node.cards) for node in scenario.fleet.nodes)
    return Figures(
        scheduler=name,
        jobs=len(jobs),
        finished=sum(played.delay is not None for played in jobs),
        never_started=sum(not played.runs for played in jobs),
        delay_s=_spread(jobs),
        delay_s_by_tier={tier: spread for tier, spread in by_tier.items() if spread},
        preemptions=sum(hits),
        most_preemptions_of_one_job=max(hits),
        redone_work_pct=round(100 * redone / work, 3) if work else 0.0,
        allocated_at_end_pct=round(100 * held / fleet, 3) if fleet else 0.0,
    )
