"""The meter gathers runs, usage, decisions and deadlines in memory, until the ledger has them."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from giveway._model.checkpoints import CheckpointStats, NoticeOutcome
from giveway._model.events import Hours
from giveway._model.job import Checkpointing
from giveway._model.reasons import (
    BrokenGang,
    Cleared,
    Preempted,
    Reason,
    Reclaimed,
    Requeued,
    Resized,
    RunLost,
)
from giveway._model.resources import WHOLE
from giveway._model.use import Stretch, UseRecorder
from giveway._service.metering.period_meter import PeriodMeter
from giveway._service.metering.reserved_meter import ReservedMeter
from giveway._store.ledger.rows import Batch, DeadlineRow, DecisionRow, Ending, Run, UsageInterval

_MAX_BUFFERED = 200_000
_ENDINGS_REMEMBERED = 10_000


def ending_of(
    reason: Reason, started_at: float, at: float, declared: Checkpointing, stats: CheckpointStats
) -> Ending:
    """Return the ledger's account of a run that ended at the time `at`."""
    idle = reason.idle_for if isinstance(reason, Reclaimed) else 0.0
    redone = 0.0
    if _loses_work(reason, declared, stats):
        redone = max(0.0, _seconds_since_checkpoint(started_at, at, declared, stats))
    return Ending(reason.kind, reason.describe(at), redone, idle)


def _loses_work(reason: Reason, declared: Checkpointing, stats: CheckpointStats) -> bool:
    if isinstance(reason, RunLost):
        return True
    if not isinstance(reason, Preempted | Cleared | Resized | Requeued | BrokenGang):
        return False
    may_have_saved = stats.at_notice in (NoticeOutcome.SAVED, NoticeOutcome.UNREPORTED)
    return not (declared.on_notice and may_have_saved)


def _seconds_since_checkpoint(
    started_at: float, at: float, declared: Checkpointing, stats: CheckpointStats
) -> float:
    if stats.at is not None and stats.at >= started_at:
        return at - stats.at
    if declared.interval:
        return (at - started_at) % declared.interval
    return at - started_at


def _latest(earlier: Iterable[Stretch], later: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """Join two lists of one run's stretches. One that has grown is in both."""
    return tuple({stretch.since: stretch for stretch in (*earlier, *later)}.values())


@dataclass(slots=True)
class _OpenRun:
    """This is a run that has not ended, with the interval that is not yet in any batch."""

    interval: UsageInterval
    borrowed_fraction: float
    use: UseRecorder = field(default_factory=UseRecorder)

    def advance(self, now: float) -> None:
        interval = self.interval
        until = max(now, interval.since)
        interval.borrowed += (until - interval.until) * self.borrowed_fraction
        interval.until = until


class Meter:
    """A Meter is the ledger's write buffer. When it is full, its oldest entries are dropped."""

    def __init__(self, began: float, borrowed_fraction: Callable[[str], float | None]) -> None:
        """`borrowed_fraction` takes a job's id, and returns None if the engine does not know it."""
        self._began = began
        self._borrowed_fraction = borrowed_fraction
        self._running: dict[str, _OpenRun] = {}
        self._ended: deque[UsageInterval] = deque(maxlen=_MAX_BUFFERED)
        self._decisions: deque[DecisionRow] = deque(maxlen=_MAX_BUFFERED)
        self._new: dict[str, _OpenRun] = {}
        """The open runs that have yet to be in a batch."""
        self._deadlines: dict[str, DeadlineRow] = {}
        self.latest_endings: OrderedDict[str, tuple[Run, float, Ending]] = OrderedDict()
        """By key, the runs that ended last, for readers that cannot wait for the ledger."""
        self.reserved = ReservedMeter()
        self.periods = PeriodMeter()
        self.seen_until = math.inf
        """Open runs are counted only up to this time. What the ledger has counted, it keeps."""

    def __contains__(self, key: str) -> bool:
        return key in self._running

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_news(self) -> bool:
        """Whether a start, an ending or a decision is waiting to be written."""
        return bool(self._ended or self._decisions or self._deadlines or self._new)

    @property
    def is_overflowing(self) -> bool:
        return _MAX_BUFFERED in (len(self._ended), len(self._decisions), len(self._deadlines))

    def decided(self, decision: DecisionRow) -> None:
        self._decisions.append(decision)

    def deadline_settled(self, row: DeadlineRow) -> None:
        known = self._deadlines.get(row.key)
        if known is None and len(self._deadlines) == _MAX_BUFFERED:
            del self._deadlines[next(iter(self._deadlines))]
        if known is None or row.replaces(known):
            self._deadlines[row.key] = row

    def began(self, run: Run, *, borrows: bool = False) -> None:
        """Start metering a run. `borrows` is used only if the engine does not know its job."""
        fraction = self._borrowed_fraction(run.job)
        if fraction is None:
            fraction = 1.0 if borrows else 0.0
        interval = UsageInterval(run, run.started_at, run.started_at)
        self._running[run.key] = self._new[run.key] = _OpenRun(interval, fraction)

    def ended(self, key: str, at: float, ending: Ending) -> None:
        self._new.pop(key, None)
        if open_run := self._running.pop(key, None):
            open_run.advance(at)
            stretches = _latest(open_run.interval.stretches, open_run.use.stretches())
            self._ended.append(replace(open_run.interval, ending=ending, stretches=stretches))
            self._remember(open_run.interval.run, open_run.interval.until, ending)

    def recalled(self, ended_runs: Iterable[tuple[Run, float, Ending]]) -> None:
        """Enter runs from another record, each with its end. The ledger counts what it lacks."""
        unwritten = {interval.run.key: interval for interval in self._ended}
        for run, at, ending in ended_runs:
            if run.key in self._running:
                self.ended(run.key, at, ending)
                continue
            if at >= self._began:
                self._remember(run, at, ending)
            if interval := unwritten.get(run.key):
                interval.until = max(interval.until, at)
                interval.ending = ending
            else:
                self._ended.append(UsageInterval(run, at, at, ending=ending))

    def _remember(self, run: Run, at: float, ending: Ending) -> None:
        self.latest_endings[run.key] = run, at, ending
        if len(self.latest_endings) > _ENDINGS_REMEMBERED:
            self.latest_endings.popitem(last=False)

    def changed(
        self, key: str, at: float, tier: str, time_limit: float | None, deadline: float | None
    ) -> None:
        """Note how a run's job stands now. What it has held so far stays with the tier it had."""
        if open_run := self._running.get(key):
            run = replace(open_run.interval.run, time_limit=time_limit, deadline=deadline)
            if tier != run.tier:
                run = replace(run, tier=tier, earlier_tier=run.tier, tier_changed_at=at)
            open_run.interval.run = run

    def measured(self, key: str, since: float, until: float, mean: float) -> None:
        """Record a run's mean utilisation over a span, in per cent."""
        if open_run := self._running.get(key):
            interval = open_run.interval
            # Time from before this meter began may have been counted by another.
            seconds = max(0.0, until - max(since, interval.run.started_at, self._began))
            interval.measured += seconds
            interval.used += seconds * mean / 100

    def peaked(
        self, key: str, since: float, until: float, peak: float, *, is_complete: bool
    ) -> None:
        """Record the use of a run's busiest GPU over a span, and whether all were measured."""
        if open_run := self._running.get(key):
            since = max(since, open_run.interval.run.started_at)
            open_run.use.add(since, until, peak, is_complete=is_complete)

    def take(self, source: str, now: float, *, everything: bool) -> Batch:
        """Remove and return the starts, endings and decisions, or with `everything` all usage too.

        If the batch cannot be written, the caller must pass it to `put_back`.
        """
        batch = Batch(source, self._began, list(self._ended), list(self._decisions))
        self._ended.clear()
        self._decisions.clear()
        batch.deadlines = list(self._deadlines.values())
        self._deadlines.clear()
        batch.reserved = self.reserved.take(now) if everything else []
        batch.periods = self.periods.take() if everything else []
        for open_run in (self._running if everything else self._new).values():
            batch.intervals.append(self._close_interval(open_run, now))
        self._new.clear()
        return batch

    def _close_interval(self, open_run: _OpenRun, now: float) -> UsageInterval:
        """Return a run's interval up to now, and begin its next."""
        interval = open_run.interval
        fraction = self._borrowed_fraction(interval.run.job)
        if fraction is not None:
            open_run.borrowed_fraction = fraction
        open_run.advance(min(now, self.seen_until))

        # Measurements come late and in lumps, so any excess waits for the next interval.
        length = max(0.0, interval.until - max(interval.since, self._began))
        scale = min(1.0, length / interval.measured) if interval.measured else 1.0
        closed = replace(interval, measured=interval.measured * scale, used=interval.used * scale)
        closed.stretches = _latest(interval.stretches, open_run.use.take_settled())
        open_run.interval = UsageInterval(
            interval.run,
            since=interval.until,
            until=interval.until,
            measured=interval.measured - closed.measured,
            used=interval.used - closed.used,
        )
        return closed

    def put_back(self, batch: Batch) -> None:
        """Undo `take`. Each interval is merged into its successor, so an outage costs no memory."""
        successors = {interval.run.key: interval for interval in self._ended}
        successors |= {key: open_run.interval for key, open_run in self._running.items()}
        ended = []
        for interval in batch.intervals:
            if interval.ending:
                ended.append(interval)
            elif successor := successors.get(interval.run.key):
                successor.since = interval.since
                successor.borrowed += interval.borrowed
                successor.measured += interval.measured
                successor.used += interval.used
                successor.stretches = _latest(interval.stretches, successor.stretches)
        self._ended = deque([*ended, *self._ended], _MAX_BUFFERED)
        self._decisions = deque([*batch.decisions, *self._decisions], _MAX_BUFFERED)
        later = list(self._deadlines.values())
        self._deadlines.clear()
        for row in (*batch.deadlines, *later):
            self.deadline_settled(row)
        self.reserved.put_back(batch.reserved)
        self.periods.put_back(batch.periods)

    def unwritten_hours(self, since: float, now: float) -> Hours:
        """Return the GPU-hours held after `since` that are in no batch yet."""
        hours = Hours()
        open_intervals = [open_run.interval for open_run in self._running.values()]
        for interval in (*self._ended, *open_intervals):
            end = interval.until if interval.ending else min(now, self.seen_until)
            seconds = max(0.0, end - max(interval.since, since, self._began))
            by_model = hours.setdefault(interval.run.team, {})
            for model, gpus in interval.run.gpus.items():
                by_model[model] = by_model.get(model, 0) + seconds * gpus / WHOLE / 3600
        return hours
