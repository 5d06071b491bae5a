"""Watching runs go by, for the ledger. What cannot be written yet waits here, in bounded room."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from giveway._model.checkpoints import CheckpointStats, NoticeOutcome
from giveway._model.events import Hours
from giveway._model.job import Checkpointing
from giveway._model.reasons import BrokenGang, Preempted, Reason, Reclaimed, Resized, RunLost
from giveway._model.resources import WHOLE
from giveway._store.ledger.rows import Batch, DecisionRow, Ending, Run, UsageInterval

_MOST_WAITING = 200_000


def ending_of(
    reason: Reason, started_at: float, at: float, declared: Checkpointing, saving: CheckpointStats
) -> Ending:
    idle = reason.idle_for if isinstance(reason, Reclaimed) else 0.0
    cut_off = isinstance(reason, Preempted | Resized | BrokenGang | RunLost)
    saved = (
        saving.at_notice in (NoticeOutcome.SAVED, NoticeOutcome.UNREPORTED) and declared.on_notice
    )
    if not cut_off or (saved and not isinstance(reason, RunLost)):
        redone = 0.0
    elif saving.at is not None and saving.at >= started_at:
        redone = at - saving.at
    else:
        redone = (at - started_at) % declared.interval if declared.interval else at - started_at
    return Ending(reason.kind, reason.describe(at), max(0.0, redone), idle)


@dataclass(slots=True)
class _Watched:
    stretch: UsageInterval
    borrowed_part: float
    is_new: bool = True

    def advance(self, now: float) -> None:
        stretch = self.stretch
        stretch.borrowed += (max(now, stretch.since) - stretch.until) * self.borrowed_part
        stretch.until = max(now, stretch.since)


class Meter:
    def __init__(self, began: float, borrowed_part: Callable[[str], float | None]) -> None:
        self._began, self._borrowed_part = began, borrowed_part
        self._running: dict[str, _Watched] = {}
        self._ended: deque[UsageInterval] = deque(maxlen=_MOST_WAITING)
        self._decisions: deque[DecisionRow] = deque(maxlen=_MOST_WAITING)
        self._has_new_runs = False

    def __contains__(self, key: str) -> bool:
        return key in self._running

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_news(self) -> bool:
        return bool(self._ended or self._decisions or self._has_new_runs)

    @property
    def is_overflowing(self) -> bool:
        return _MOST_WAITING in (len(self._ended), len(self._decisions))

    def decided(self, decision: DecisionRow) -> None:
        self._decisions.append(decision)

    def began(self, run: Run, *, borrows: bool = False) -> None:
        """`borrows` serves for a run that the engine does not know."""
        stretch = UsageInterval(run, run.started_at, run.started_at)
        part = self._borrowed_part(run.job)
        self._running[run.key] = _Watched(stretch, float(borrows) if part is None else part)
        self._has_new_runs = True

    def ended(self, key: str, at: float, ending: Ending) -> None:
        if watched := self._running.pop(key, None):
            watched.advance(at)
            self._ended.append(replace(watched.stretch, ending=ending))

    def set_tier(self, key: str, tier: str) -> None:
        if watched := self._running.get(key):
            watched.stretch.run.tier = tier

    def measured(self, key: str, since: float, until: float, mean: float) -> None:
        """`mean` is in per cent. Time from before this meter may have been counted by another."""
        if watched := self._running.get(key):
            stretch = watched.stretch
            seconds = max(0.0, until - max(since, stretch.run.started_at, self._began))
            stretch.measured += seconds
            stretch.used += seconds * mean / 100

    def take(self, source: str, now: float, *, everything: bool) -> Batch:
        """Hand over the news, or `everything`. If it cannot be written, `put_back` must follow."""
        batch = Batch(source, self._began, list(self._ended), list(self._decisions))
        self._ended.clear()
        self._decisions.clear()
        self._has_new_runs = False
        for watched in self._running.values():
            if not (everything or watched.is_new):
                continue
            whole = watched.stretch
            if (part := self._borrowed_part(whole.run.job)) is not None:
                watched.borrowed_part = part
            watched.advance(now)
            watched.is_new = False
            # Measurements come late and in lumps, so any excess waits for the next stretch.
            room = whole.until - max(whole.since, self._began)
            kept = min(1.0, max(0.0, room) / whole.measured) if whole.measured else 1.0
            taken = replace(whole, measured=whole.measured * kept, used=whole.used * kept)
            left = (whole.measured - taken.measured, whole.used - taken.used)
            watched.stretch = UsageInterval(whole.run, whole.until, whole.until, 0, *left)
            batch.intervals.append(taken)
        return batch

    def put_back(self, batch: Batch) -> None:
        """Each stretch is joined to what has followed it, so an outage takes no more room."""
        followers = {stretch.run.key: stretch for stretch in self._ended}
        followers |= {key: watched.stretch for key, watched in self._running.items()}
        ended = [stretch for stretch in batch.intervals if stretch.ending]
        for stretch in batch.intervals:
            if not stretch.ending and (rest := followers.get(stretch.run.key)):
                rest.since = stretch.since
                rest.borrowed += stretch.borrowed
                rest.measured += stretch.measured
                rest.used += stretch.used
        self._ended = deque([*ended, *self._ended], _MOST_WAITING)
        self._decisions = deque([*batch.decisions, *self._decisions], _MOST_WAITING)

    def unwritten_hours(self, since: float, now: float) -> Hours:
        hours = Hours()
        for stretch in (*self._ended, *(watched.stretch for watched in self._running.values())):
            end = stretch.until if stretch.ending else now
            seconds = max(0.0, end - max(stretch.since, since, self._began))
            own = hours.setdefault(stretch.run.team, {})
            for model, gpus in stretch.run.gpus.items():
                own[model] = own.get(model, 0) + seconds * gpus / WHOLE / 3600
        return hours
