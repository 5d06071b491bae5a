"""This module finds waste in the runs of a past period. It sums GPU-hours, and has no rates."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from giveway._audit.findings.finding import first_few
from giveway._audit.findings.slurm.time_limits import long_limits
from giveway._audit.findings.utilization import MIN_COVERAGE
from giveway._audit.fleet import PastRun
from giveway._model.resources import WHOLE
from giveway._policy.schema import IdleRules
from giveway._protocol.units import count_of, show_duration

Hours = dict[str, float]
"""GPU-hours by model."""


class PastKind(StrEnum):
    """These are the kinds of finding about a period. Their values are public, in JSON."""

    WAS_IDLE = "was-idle"
    PREEMPTED = "preempted"
    TIMED_OUT = "timed-out"
    NODE_FAILED = "node-failed"
    LONG_LIMITS = "long-limits"


class Heading(NamedTuple):
    """This is what a report says of a whole kind."""

    title: str
    bound: str | None
    """Whether the true sum is `at least` or `at most` what is shown. None if it has no sum."""


HEADINGS = {
    PastKind.WAS_IDLE: Heading("Held and idle", "at least"),
    PastKind.PREEMPTED: Heading("Work lost to preemptions and requeues", "at most"),
    PastKind.TIMED_OUT: Heading("Work lost to time-outs", "at most"),
    PastKind.NODE_FAILED: Heading("Work lost to failed nodes", "at most"),
    PastKind.LONG_LIMITS: Heading("Time limits far above run times", None),
}
_KIND_OF_STATE = {
    "PREEMPTED": PastKind.PREEMPTED,
    "REQUEUED": PastKind.PREEMPTED,
    "TIMEOUT": PastKind.TIMED_OUT,
    "NODE_FAIL": PastKind.NODE_FAILED,
}
_WHAT_AND_ADVICE = {
    PastKind.WAS_IDLE: (
        "left GPUs idle for hours on end",
        "Give interactive jobs a QOS with a short MaxWall. 'giveway serve --slurm' can warn the "
        "owners of idle jobs, and reclaim their GPUs.",
    ),
    PastKind.PREEMPTED: (
        "ended in a preemption or a requeue",
        "Give the QOS a GraceTime, and have the job save on the signal, as giveway.checkpoint "
        "does.",
    ),
    PastKind.TIMED_OUT: (
        "reached the time limit",
        "Raise --time, or add --signal and --requeue, and have the job save on the signal, as "
        "giveway.checkpoint does.",
    ),
    PastKind.NODE_FAILED: (
        "ended when a node failed",
        "Save at intervals, and submit with --requeue. A HealthCheckProgram can drain a failing "
        "node sooner.",
    ),
}


class PastFinding(NamedTuple):
    """This sums up one kind of waste in the runs of one user and team."""

    kind: PastKind
    user: str
    team: str
    runs: int
    hours: Hours | None
    """None if it cannot be priced."""
    evidence: str
    advice: str


class PastAudit:
    """This counts each hour of a run once: as idle if it was, or else as lost if the run was."""

    def __init__(self, runs: list[PastRun], rules: IdleRules) -> None:
        self._runs = runs
        self._rules = rules
        rates = [usage.samples / length for past in runs for length, usage in past.usage if usage]
        self._sample_rate = statistics.median_high(rates) if rates else 0

    def held(self) -> Hours:
        return _hours((past, past.seconds) for past in self._runs)

    def measured(self) -> Hours:
        """Return the hours for which telemetry tells whether the job was idle."""
        return _hours(
            (past, sum(length for length, is_idle in self._spans(past) if is_idle is not None))
            for past in self._runs
        )

    def findings(self) -> Iterator[PastFinding]:
        groups: dict[tuple[PastKind, str, str], list[tuple[PastRun, float]]] = defaultdict(list)
        for past in self._runs:
            idle = self._idle_seconds(past)
            if idle:
                groups[PastKind.WAS_IDLE, past.run.user, past.team].append((past, idle))
            kind = _KIND_OF_STATE.get(past.run.state)
            if kind and past.seconds > idle:
                groups[kind, past.run.user, past.team].append((past, past.seconds - idle))
        for (kind, user, team), group in groups.items():
            group.sort(key=lambda each: -each[0].gpus.total() * each[1])
            what, advice = _WHAT_AND_ADVICE[kind]
            ids = first_few(past.run.id for past, _ in group)
            evidence = f"{count_of(len(group), 'run')} {what}. The jobs, largest first: {ids}."
            if requeued := sum(past.run.state == "REQUEUED" for past, _ in group):
                evidence += (
                    f" {requeued:,} of them {'is' if requeued == 1 else 'are'} REQUEUED, as is a "
                    "job that has saved on notice and lost nothing."
                )
            yield PastFinding(kind, user, team, len(group), _hours(group), evidence, advice)
        yield from self._long_limits()

    def _long_limits(self) -> Iterator[PastFinding]:
        for found in long_limits(self._runs).values():
            latest = found.runs[-1]
            evidence = (
                f"{count_of(len(found.runs), 'run')}, such as job {latest.run.id}, asked for "
                f"{show_duration(found.limit)}. The longest took {show_duration(found.longest)}."
            )
            advice = f"Submit with {found.option}, or a --time-min, so that backfill finds room."
            yield PastFinding(
                PastKind.LONG_LIMITS,
                found.user,
                latest.team,
                len(found.runs),
                None,
                evidence,
                advice,
            )

    def _idle_seconds(self, past: PastRun) -> float:
        """Add up the unbroken stretches of idleness that are as long as the policy's idle time."""
        stretches = [0.0]
        for length, is_idle in self._spans(past):
            if is_idle:
                stretches[-1] += length
            else:
                stretches.append(0)
        return sum(stretch for stretch in stretches if stretch >= self._rules.after)

    def _spans(self, past: PastRun) -> Iterator[tuple[float, bool | None]]:
        """Yield the length of each span, and whether the run was idle in it, if that is known."""
        for length, usage in past.usage:
            if usage is None:
                yield length, None
            elif usage.peak >= self._rules.below:
                yield length, False if usage.is_exclusive else None
            else:
                is_covered = usage.samples + 1 >= length * self._sample_rate * MIN_COVERAGE
                yield length, True if usage.is_complete and is_covered else None


def _hours(runs_and_seconds: Iterable[tuple[PastRun, float]]) -> Hours:
    hours: Hours = defaultdict(float)
    for past, seconds in runs_and_seconds:
        for model, gpus in past.gpus.items():
            hours[model] += gpus / WHOLE * seconds / 3600
    return hours
