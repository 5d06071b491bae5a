"""This module cuts a history in two, and makes variants of a part that differ only by chance."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from giveway._drivers.replay.outcome import actual_runs
from giveway._drivers.replay.scenario import Scenario, TraceJob
from giveway._model.use import excerpt
from giveway._protocol.errors import UserError
from giveway._sources.records import MeasuredUse

_FIRST_PART = 0.6
"""The fraction of the jobs that the search sees."""
_MIN_JOBS_IN_A_PART = 20
_MAX_SHIFT = 3 * 3600
_MAX_SHIFT_OF_PERIOD = 0.02
_MAX_STRETCH = 0.1


class Parts(NamedTuple):
    """These are the two parts of a history. A job that spans the cut has a piece in each."""

    first: Scenario
    """What an export at the time of the cut would have held."""
    rest: Scenario
    cut_at: float


def cut_in_two(scenario: Scenario, source: str) -> Parts:
    """Cut a history at a time. The first part does not even tell how long a job ran after that."""
    cut_at = scenario.jobs[int(len(scenario.jobs) * _FIRST_PART)].record.submit
    first = []
    rest = []
    for traced in scenario.jobs:
        record = traced.record
        if record.submit >= cut_at:
            rest.append(traced)
            continue
        runs = actual_runs(record)
        if runs[-1][1] <= cut_at:
            first.append(traced)
            continue
        done = min(record.duration, sum(max(0, min(end, cut_at) - start) for start, end in runs))
        if done:
            first.append(_piece(traced, record.submit, 0, done))
        if done < record.duration:
            rest.append(_piece(traced, cut_at, done, record.duration))
    if min(len(first), len(rest)) < _MIN_JOBS_IN_A_PART:
        raise UserError(
            f"{source} is too short for --tune, which needs {_MIN_JOBS_IN_A_PART} jobs that ran "
            f"before some time and {_MIN_JOBS_IN_A_PART} that ran after it. It has {len(first):,} "
            f"and {len(rest):,}. Give a longer history."
        )
    return Parts(scenario._replace(jobs=first), scenario._replace(jobs=rest), cut_at)


def variant_of(part: Scenario, number: int) -> Scenario:
    """Return the same work as it might as well have come. Variant 0 is the part itself.

    All of a user's jobs come later by one amount, so that their bursts stay whole, but meet others'
    differently. Each job also runs a little longer or shorter.
    """
    if not number:
        return part
    random = np.random.default_rng(number)
    period = part.jobs[-1].record.submit - part.jobs[0].record.submit
    users = dict.fromkeys((traced.job.team, traced.job.user) for traced in part.jobs)
    shifts = random.uniform(0, min(_MAX_SHIFT, period * _MAX_SHIFT_OF_PERIOD), len(users))
    shift_by_user = dict(zip(users, shifts.round().tolist(), strict=True))
    stretches = random.uniform(-_MAX_STRETCH, _MAX_STRETCH, len(part.jobs)).tolist()

    jobs = []
    for traced, stretch in zip(part.jobs, stretches, strict=True):
        record = traced.record
        shift = shift_by_user[traced.job.team, traced.job.user]
        # A job with measured use keeps its length, since time that is added would count as work.
        duration = record.duration + (0 if record.use else int(record.duration * stretch))
        if record.time_limit and not record.work_past_limit:
            duration = min(duration, record.time_limit)
        jobs.append(_retimed(traced, record.submit + shift, duration, deadline_shift=shift))
    jobs.sort(key=lambda traced: traced.record.submit)
    return part._replace(jobs=jobs)


def _piece(traced: TraceJob, submit: float, since: float, until: float) -> TraceJob:
    """Return the job that does what another did between two moments of its running time."""
    piece = _retimed(traced, submit, until - since)
    if use := traced.record.use:
        stretches = excerpt(use.stretches, since, until, to=0)
        is_last = until == traced.record.duration
        piece.record.use = MeasuredUse.of(
            stretches, step=use.step, ends_in_reclaim=use.ends_in_reclaim and is_last
        )
    return piece


def _retimed(
    traced: TraceJob, submit: float, duration: float, deadline_shift: float = 0
) -> TraceJob:
    """Return a job with another arrival and duration, and with no record of its real runs."""

    def shifted(deadline: float | None) -> float | None:
        return None if deadline is None else deadline + deadline_shift

    job = replace(traced.job, submitted_at=submit, deadline=shifted(traced.job.deadline))
    record = replace(
        traced.record,
        submit=submit,
        duration=duration,
        deadline=shifted(traced.record.deadline),
        start=None,
        spans=(),
    )
    return replace(traced, job=job, record=record)
