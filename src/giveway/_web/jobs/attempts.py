"""This module groups the ledger's runs into attempts. Each pod of a gang is a run."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from giveway._protocol.command.exits import describe_exit
from giveway._service.job_source import RUNNING, ListedJob
from giveway._store.ledger.job_history import PastRun
from giveway._store.ledger.rows import LATER_PART

GAVE_WAY = ("preempted", "calendar", "reclaimed")
"""These are the endings by which a job has its GPUs taken away, for others to use."""

_STATES_BY_ENDING = {
    "preempted": "preempted",
    "calendar": "preempted",
    "reclaimed": "reclaimed",
    "time-limit": "timed-out",
    "cancelled": "cancelled",
    "deleted": "cancelled",
    "run-lost": "failed",
    "broken-gang": "failed",
}
_STATES_BY_EXIT = {describe_exit(0, None): "done", describe_exit(None, None): "ended"}
_PREEMPTOR = re.compile(r"(?:giving way to|.* to make room for) job ([^\s,]+)")


def preemptor_in(reason: str | None) -> str | None:
    """Return the id of the job that a reason gives way to. The ledger keeps only the words."""
    match = _PREEMPTOR.match(reason or "")
    return match[1] if match else None


@dataclass(slots=True)
class Attempt:
    """An attempt is the runs with which a job started once, in the order of their starts."""

    runs: list[PastRun]
    ends_at: float
    """This is infinite until all of them have ended."""

    @property
    def first(self) -> PastRun:
        return self.runs[0]

    @property
    def gpus(self) -> int:
        pods = [run for run in self.runs if LATER_PART not in run.key] or self.runs[:1]
        return sum(sum(run.gpus.values()) for run in pods)

    @property
    def telling_run(self) -> PastRun:
        """The run whose ending speaks for all: the first to go wrong, or else the last to end."""
        if len(self.runs) == 1:
            return self.first
        in_order = sorted(self.runs, key=lambda run: run.ended_at or math.inf)
        wrong = (run for run in in_order if _state_after(run) not in ("done", "ended"))
        return next(wrong, in_order[-1])

    @property
    def state(self) -> str:
        return RUNNING if self.ends_at == math.inf else _state_after(self.telling_run)

    def as_listed(self) -> ListedJob:
        """List a job whose last attempt this is."""
        run = self.telling_run
        return ListedJob(
            run.job,
            self.state,
            run.user,
            run.team,
            run.tier,
            self.gpus,
            run.submitted_at,
            self.first.started_at if self.ends_at == math.inf else self.ends_at,
            run.name,
            run.sweep,
            reason=run.reason or "no record says how it ended",
        )


def _state_after(run: PastRun) -> str:
    if run.ending == "exited":
        return _STATES_BY_EXIT.get(run.reason or "", "failed")
    return _STATES_BY_ENDING.get(run.ending or "", "ended")


def attempts_in(runs: Iterable[PastRun]) -> list[Attempt]:
    """Return the attempts, oldest first. Slurm's accounts number each 1, so times count too."""
    attempts: list[Attempt] = []
    latest: dict[tuple[str, float, int], Attempt] = {}
    for run in sorted(runs, key=lambda run: run.started_at):
        ends_at = math.inf if run.ended_at is None else run.ended_at
        key = run.job, run.submitted_at, run.attempt
        attempt = latest.get(key)
        if attempt and run.started_at <= attempt.ends_at:
            attempt.runs.append(run)
            attempt.ends_at = max(attempt.ends_at, ends_at)
        else:
            latest[key] = Attempt([run], ends_at)
            attempts.append(latest[key])
    return attempts


def with_replaced_pods(
    own: list[Attempt], of_kin: list[Attempt], attempts_made: int
) -> list[Attempt]:
    """Add the attempts that a job made under other ids, since a preempted pod is replaced.

    The pods of one owner may have all else in common, so an attempt that could be any of several
    is left out.
    """
    numbers = [attempt.first.attempt for attempt in own]
    first, last = min(numbers, default=attempts_made + 1), max(numbers, default=math.inf)
    by_number = defaultdict(list)
    for attempt in of_kin:
        if not first <= attempt.first.attempt <= last:
            by_number[attempt.first.attempt].append(attempt)
    others = [attempts[0] for attempts in by_number.values() if len(attempts) == 1]
    if not own or own[-1].state not in _STATES_BY_ENDING.values():
        others = [attempt for attempt in others if attempt.first.attempt < first]
    return sorted([*own, *others], key=lambda attempt: attempt.first.started_at)
