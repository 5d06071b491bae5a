"""This module computes the figures about measured use and idle reclaim.

The fields of its structs are keys in the output of `giveway simulate --json`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from giveway._drivers.replay.scenario import Scenario, TraceJob
from giveway._drivers.replay.sim_job import RECLAIMED, Reclaim, SimJob
from giveway._model.job import Job
from giveway._model.resources import WHOLE
from giveway._model.use import PARTLY_MEASURED

_HOUR = 3600


class UseMetrics(Struct):
    """This is how much of a history was measured, and how much of that was idle."""

    jobs_measured: int
    measured_gpu_hours: float
    measured_pct: float
    below_pct: float
    """The first policy's `idle.below`."""
    idle_gpu_hours: float
    """The measured time under `below_pct`, however briefly."""
    already_reclaimed: int
    """The jobs that a real reclaim ended."""


class ReclaimedJob(Struct):
    """This is one reclaim. Its times are on the history's clock."""

    job: str
    team: str
    user: str
    tier: str
    gpus: float
    at_s: float
    taken_back_gpu_hours: float
    unsaved_gpu_hours: float
    submitted_again_s: float | None
    """When it would have had work again, or None if it was idle to its end."""


class IdleMetrics(Struct):
    """This is what one scheduler did about idle jobs. None means that the history does not tell."""

    reclaims: int
    jobs_ended: int
    """The jobs that a reclaim ended for good, here or in reality. They are not `finished`."""
    jobs_flagged: int | None = None
    submitted_again: int | None = None
    taken_back_gpu_hours: float | None = None
    redone_gpu_hours: float | None = None
    """The unsaved work of the jobs that were submitted again. All work redone includes it."""
    lost_gpu_hours: float | None = None
    """The unsaved work of the jobs that were not."""
    taken_back_cost: float | None = None
    redone_cost: float | None = None
    lost_cost: float | None = None
    reclaimed: list[ReclaimedJob] = []
    """Those that gave most back come first."""

    def priced(self, price: float | None) -> "IdleMetrics":
        def cost_of(hours: float | None) -> float | None:
            return None if hours is None or price is None else round(hours * price, 2)

        return replace(
            self,
            taken_back_cost=cost_of(self.taken_back_gpu_hours),
            redone_cost=cost_of(self.redone_gpu_hours),
            lost_cost=cost_of(self.lost_gpu_hours),
        )


class _Stop(NamedTuple):
    """This is one reclaim, with its job and the time at which the run ended."""

    job: Job
    at: float
    reclaim: Reclaim

    def gpu_hours(self, seconds: float) -> float:
        return self.job.request.gpus / WHOLE * seconds / _HOUR


def use_of_history(scenario: Scenario, gpu_seconds: float) -> UseMetrics | None:
    """Return None if nothing was measured. `gpu_seconds` is the work of all the jobs."""
    measured = [traced for traced in scenario.jobs if traced.record.use]
    if not measured:
        return None
    below = scenario.policy.idle.below
    known = gpu_seconds_below(measured, PARTLY_MEASURED)
    uses = filter(None, (traced.record.use for traced in measured))
    return UseMetrics(
        jobs_measured=sum(bool(gpu_seconds_below([each], PARTLY_MEASURED)) for each in measured),
        measured_gpu_hours=round(known / _HOUR, 4),
        measured_pct=round(100 * known / (gpu_seconds or 1), 1),
        below_pct=below,
        idle_gpu_hours=round(gpu_seconds_below(measured, below) / _HOUR, 4),
        already_reclaimed=sum(use.ends_in_reclaim for use in uses),
    )


def gpu_seconds_below(jobs: Iterable[TraceJob], below: float) -> float:
    """Return the GPU time in which the jobs' peak use was measured to be under so many per cent."""
    return sum(
        traced.job.request.gpus / WHOLE * (until - since)
        for traced in jobs
        if traced.record.use
        for since, until, peak in traced.record.use.stretches
        if peak < below
    )


def idle_of_replay(jobs: Sequence[SimJob]) -> IdleMetrics | None:
    """Return None if no job has measured use."""
    measured = [sim for sim in jobs if sim.use]
    if not measured:
        return None
    stops = [
        _Stop(sim.job, run.end, run.reclaim) for sim in measured for run in sim.runs if run.reclaim
    ]
    again = [stop for stop in stops if stop.reclaim.back_at is not None]
    for_good = [stop for stop in stops if stop.reclaim.back_at is None]
    taken_back = sum(stop.gpu_hours(stop.reclaim.taken_back) for stop in stops)
    return IdleMetrics(
        reclaims=len(stops),
        jobs_ended=sum(sim.last_outcome is RECLAIMED and sim.has_ended for sim in measured),
        jobs_flagged=sum(sim.was_flagged for sim in measured),
        submitted_again=len(again),
        taken_back_gpu_hours=round(taken_back, 4),
        redone_gpu_hours=_unsaved_hours(again),
        lost_gpu_hours=_unsaved_hours(for_good),
        reclaimed=sorted(map(_listed, stops), key=lambda each: -each.taken_back_gpu_hours),
    )


def idle_in_reality(scenario: Scenario, have_ended: Iterable[bool]) -> IdleMetrics | None:
    """Count the real reclaims, of the jobs that have ended. What they took back is not known."""
    uses = [traced.record.use for traced in scenario.jobs]
    if not any(uses):
        return None
    ended = [use for use, has_ended in zip(uses, have_ended, strict=True) if use and has_ended]
    return IdleMetrics(
        reclaims=sum(use.reclaims for use in ended),
        jobs_ended=sum(use.ends_in_reclaim for use in ended),
    )


def _unsaved_hours(stops: list[_Stop]) -> float:
    return round(sum(stop.gpu_hours(stop.reclaim.unsaved) for stop in stops), 4)


def _listed(stop: _Stop) -> ReclaimedJob:
    job, at, reclaim = stop
    return ReclaimedJob(
        job=job.id,
        team=job.team,
        user=job.user,
        tier=job.tier,
        gpus=job.request.gpus / WHOLE,
        at_s=round(at, 1),
        taken_back_gpu_hours=round(stop.gpu_hours(reclaim.taken_back), 4),
        unsaved_gpu_hours=round(stop.gpu_hours(reclaim.unsaved), 4),
        submitted_again_s=None if reclaim.back_at is None else round(reclaim.back_at, 1),
    )
