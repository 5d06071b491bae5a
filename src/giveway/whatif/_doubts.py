"""This module finds the reasons not to trust a comparison's gains, savings and costs."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from giveway._drivers.replay.fitting import FITS_NO_NODES
from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.step_function import StepFunction
from giveway._engine import BaselineName
from giveway._model.doubts import GAIN_AND_SIZING, SIZING, Doubt, DoubtKind, Figure
from giveway._model.gpu_models import models_named
from giveway._policy.prices import Prices
from giveway._protocol.units import count_of, show_duration
from giveway._sources.files.skipped_rows import ABOVE_HEADER, REMARK, TOTALS
from giveway._sources.records import (
    LISTED_TWICE,
    NEVER_STARTED,
    NO_GPU,
    NOT_SEEN_RUNNING,
    ONLY_SHARDS,
    STEP,
    History,
)
from giveway.whatif._changes import NOTICEABLE_SECONDS, mean_delays
from giveway.whatif._schedulers import ACTUAL, policy_name

_DAY = 86400
_SHORT_PERIOD = 6 * _DAY
"""A shorter period is not a whole week, even allowing for the hours before its first job."""
_UNEXPLAINED_BELOW = 0.1
"""If a baseline has less than this fraction of the real delay, the replay is not like reality."""
_MUCH_LEFT_OUT = 0.01
"""The jobs that are left out matter if they have this fraction of the work, or of the rows."""
_MANY_MISSING = 0.1
"""The jobs whose work is unknown matter if they are this fraction of those replayed."""
_WORK_UNKNOWN = {NEVER_STARTED: "never started", ONLY_SHARDS: "had shards of a GPU"}
"""The reasons to skip such a job, each with the end of a sentence about it."""
_NO_WORK = (NO_GPU, STEP, LISTED_TWICE, NOT_SEEN_RUNNING, TOTALS, ABOVE_HEADER)
"""These reasons to skip a row lose no work. Any other is taken to lose some."""
_MANY_REMARKS = 20
"""More remarks than this may be rows that were not understood."""
_SAME_FLEET = 0.95
"""Two fleets count as the same if they agree in this fraction of their GPUs, or of the time."""
_MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]+gb", re.IGNORECASE)


class Evidence(NamedTuple):
    """This is what a comparison's figures rest on."""

    history: History
    scenario: Scenario
    period: tuple[float, float]
    until: float
    """When the replays were stopped."""
    gpu_seconds: float
    """The work of the jobs that were replayed."""
    prices: Prices
    outcomes: Mapping[str, ScheduleOutcome]
    policies: Collection[str]
    """The names of the outcomes that are Giveway's."""
    today: str | None
    """None if only one scheduler was replayed."""
    is_sized: bool
    crowded: Mapping[str, float] = {}
    """By policy, the GPU-seconds of work that it puts on shares which may be too small."""


def find_doubts(evidence: Evidence) -> list[Doubt]:
    """Return the doubts about those figures that the report has."""
    found = [
        *_unexplained_waits(evidence),
        *_unfinished_jobs(evidence),
        *_missing_jobs(evidence),
        *_unread_jobs(evidence),
        *_work_past_limits(evidence),
        *_other_fleet(evidence),
        *_slices_as_cards(evidence),
        *_crowded_cards(evidence),
        *_short_period(evidence),
        *_doubts_of_readers(evidence),
    ]
    in_report = {Figure.COST}
    if evidence.today:
        in_report.add(Figure.GAIN)
    if evidence.is_sized:
        in_report.update(SIZING)
    return [doubt for doubt in found if in_report.intersection(doubt.figures)]


def outgrows(actual: ScheduleOutcome, gpus: int, period: tuple[float, float]) -> bool:
    """Return whether the real cluster had more GPUs, and not just jobs whose times overlap."""
    return actual.held.quantile(_SAME_FLEET, *period) > gpus + 0.01


def _unexplained_waits(evidence: Evidence) -> Iterator[Doubt]:
    if evidence.today != ACTUAL:
        return
    outcomes = evidence.outcomes

    def fails_to_explain(baseline: ScheduleOutcome) -> bool:
        real, replayed = mean_delays(outcomes[ACTUAL].delays, baseline.delays)
        if real is None or replayed is None:
            return False
        return replayed < min(real * _UNEXPLAINED_BELOW, real - NOTICEABLE_SECONDS)

    baselines = [outcomes[BaselineName.POOLED]]
    partitioned = outcomes.get(BaselineName.PARTITIONED)
    if partitioned and not partitioned.never_started:
        baselines.append(partitioned)
    if all(map(fails_to_explain, baselines)):
        yield Doubt(
            DoubtKind.UNEXPLAINED_WAITS,
            GAIN_AND_SIZING,
            "These jobs and nodes hardly explain the real waits: one plain queue would remove "
            "over nine tenths of them. The real cluster had other jobs, fewer GPUs, or quotas or "
            "partitions that the replay lacks, so no gain over it can be stated. Check --nodes "
            "and the export, or compare replays with --today pooled.",
        )


def _unfinished_jobs(evidence: Evidence) -> Iterator[Doubt]:
    """Find jobs that do not finish. The others' delays say little then, since they get the room."""
    if not evidence.today:
        return
    unfinished = {
        name: int(np.isnan(outcome.delays).sum())
        for name, outcome in evidence.outcomes.items()
        if name == evidence.today or name in evidence.policies
    }
    if evidence.until < math.inf and any(unfinished.values()):
        yield Doubt(
            DoubtKind.JOBS_UNFINISHED,
            GAIN_AND_SIZING,
            "--until stops the replays before every job has finished. The longest delays are "
            "among those that have not, so no gain can be stated.",
        )
        return
    for name, count in unfinished.items():
        if not count:
            continue
        calendar = evidence.outcomes[name].calendar
        cause = "being larger than a quota or a team's nodes allow"
        if calendar and calendar.reservations:
            cause = "since a quota or the reservations leave too little room"
        text = (
            f"Under {policy_name(name)}, {count_of(count, 'job')} would not finish, {cause}. The "
            "other jobs get those GPUs, so their delays show no fair gain or loss."
        )
        policy = None if name == evidence.today else name
        yield Doubt(DoubtKind.JOBS_UNFINISHED, GAIN_AND_SIZING, text, policy)


def _missing_jobs(evidence: Evidence) -> Iterator[Doubt]:
    history = evidence.history
    left_out = history.gpu_seconds - evidence.gpu_seconds
    if left_out > evidence.gpu_seconds * _MUCH_LEFT_OUT:
        yield Doubt(
            DoubtKind.JOBS_LEFT_OUT,
            GAIN_AND_SIZING,
            f"Jobs with {left_out / history.gpu_seconds:.0%} of the work fit none of these nodes, "
            "and are left out. So any gain or saving would be too high. Give the nodes that they "
            "ran on with --nodes.",
        )
    groups = [group for group in history.skipped.all() if group.reason in _WORK_UNKNOWN]
    if sum(group.count for group in groups) > len(evidence.scenario.jobs) * _MANY_MISSING:
        missing = " and ".join(
            f"{count_of(group.count, 'more job')} {_WORK_UNKNOWN[group.reason]}" for group in groups
        )
        yield Doubt(
            DoubtKind.JOBS_MISSING,
            SIZING,
            f"Real demand was higher than in the replay: {missing}. So it cannot show that any GPU "
            "is spare.",
        )


def _unread_jobs(evidence: Evidence) -> Iterator[Doubt]:
    """Find records that may be of jobs that ran, but whose work could not be read."""
    groups = [
        group
        for group in evidence.history.skipped.all()
        if group.reason not in (*_NO_WORK, *_WORK_UNKNOWN, *FITS_NO_NODES)
        and (group.reason != REMARK or group.count > _MANY_REMARKS)
    ]
    count = sum(group.count for group in groups)
    jobs = len(evidence.scenario.jobs)
    if count > jobs * _MUCH_LEFT_OUT:
        yield Doubt(
            DoubtKind.JOBS_LEFT_OUT,
            GAIN_AND_SIZING,
            f"The replay has {count_of(jobs, 'job')}, and leaves out {count_of(count, 'record')} "
            f"whose work is unknown, such as {groups[0].first}: {groups[0].reason}. So any gain or "
            "saving would be too high. Mend those records, or export them again.",
        )


def _work_past_limits(evidence: Evidence) -> Iterator[Doubt]:
    """Find work that the real cluster did, and that the replays cut off."""
    if evidence.today != ACTUAL:
        return
    records = (traced.record for traced in evidence.scenario.jobs)
    cut = sum(record.request.gpus * record.work_past_limit for record in records)
    if cut > evidence.gpu_seconds * _MUCH_LEFT_OUT:
        yield Doubt(
            DoubtKind.JOBS_LEFT_OUT,
            GAIN_AND_SIZING,
            f"{cut / evidence.gpu_seconds:.0%} of the work that was really done lies past the "
            "jobs' time limits, where the replays stop it. So any gain or saving would be too "
            "high. Check the unit of time_limit, or compare replays with --today pooled.",
        )


def _doubts_of_readers(evidence: Evidence) -> Iterator[Doubt]:
    for doubt in (*evidence.history.doubts, *evidence.scenario.fleet.doubts):
        if doubt.kind is DoubtKind.OTHER_FLEET and evidence.today != ACTUAL:
            # Two replays have the same fleet, so one's gain over the other stands.
            yield replace(doubt, figures=[each for each in doubt.figures if each != Figure.GAIN])
        else:
            yield doubt


def _other_fleet(evidence: Evidence) -> Iterator[Doubt]:
    """Find signs that the replays have more or fewer GPUs than the real cluster had."""
    history = evidence.history
    fleet = evidence.scenario.fleet
    is_against_actual = evidence.today == ACTUAL
    if history.mean_gpus is not None and history.mean_gpus < fleet.gpus * _SAME_FLEET:
        figures = list(GAIN_AND_SIZING if is_against_actual else SIZING)
        if fleet is history.fleet:
            figures.append(Figure.COST)
        yield Doubt(
            DoubtKind.OTHER_FLEET,
            figures,
            f"The real cluster had {history.mean_gpus:,.0f} GPUs on average, and the replays have "
            f"{fleet.gpus:,} throughout. So gains over it, costs and savings would be too high. "
            "Give a fleet of its usual size with --nodes.",
        )
    elif is_against_actual and outgrows(evidence.outcomes[ACTUAL], fleet.gpus, evidence.period):
        yield Doubt(
            DoubtKind.OTHER_FLEET,
            GAIN_AND_SIZING,
            f"The real cluster had more than these {count_of(fleet.gpus, 'GPU')}, so a change from "
            "its delays is not due to the policy. Give all of its nodes with --nodes, or compare "
            "replays with --today pooled.",
        )


def _slices_as_cards(evidence: Evidence) -> Iterator[Doubt]:
    """Find MIG slices among the fleet's GPUs, which is how Slurm lists them."""
    priced = [name for name in evidence.prices.stated if _MIG_PROFILE.search(name)]
    slices = [
        model
        for model in sorted(evidence.scenario.fleet.models)
        if _MIG_PROFILE.search(model) and not (priced and models_named(priced, [model]))
    ]
    if slices:
        yield Doubt(
            DoubtKind.CARDS_UNKNOWN,
            [Figure.COST, Figure.SAVING],
            f"Some GPUs, such as {slices[0]}, are MIG slices. Each is replayed as a whole GPU, "
            "so costs and savings would be too high. Give each kind of slice a --price.",
        )


def _crowded_cards(evidence: Evidence) -> Iterator[Doubt]:
    for name, gpu_seconds in evidence.crowded.items():
        if gpu_seconds > evidence.gpu_seconds * _MUCH_LEFT_OUT:
            yield Doubt(
                DoubtKind.SLOW_DOWN_UNKNOWN,
                GAIN_AND_SIZING,
                f"Under {policy_name(name)}, {gpu_seconds / evidence.gpu_seconds:.0%} of the work "
                "gets a tier's share of a card, though it used more than that share or was not "
                "measured. A replay cannot know how much slower it would run, so any gain or "
                "saving would be too high. Replay the policy without the share too.",
                name,
            )


def _short_period(evidence: Evidence) -> Iterator[Doubt]:
    since, until = evidence.period
    gap = _longest_gap(evidence)
    if gap > max(_DAY, (until - since) / 2):
        yield Doubt(
            DoubtKind.SHORT_PERIOD,
            [Figure.SAVING],
            f"The history has a gap of {show_duration(gap)}, which is most of its period. That "
            "lowers every percentage, and a year cannot be judged by it. Look for a stray date, "
            "or export a period with no gap.",
        )
    elif until - since < _SHORT_PERIOD:
        yield Doubt(
            DoubtKind.SHORT_PERIOD,
            [Figure.SAVING],
            f"A period of {show_duration(until - since)} is too short to judge a year by. "
            "For a yearly saving, replay a week or more.",
        )


def _longest_gap(evidence: Evidence) -> float:
    """Return the longest time in the period for which no job has work, if none waits."""
    times, jobs = StepFunction.of_spans(
        (traced.record.submit, traced.record.submit + traced.record.duration, 1)
        for traced in evidence.scenario.jobs
    )
    lengths = np.diff(times.clip(*evidence.period))
    return float(lengths[jobs[:-1] == 0].max(initial=0))
