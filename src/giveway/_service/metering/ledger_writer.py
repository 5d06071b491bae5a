"""This module keeps the ledger written, and tells the engine what teams have spent."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from giveway._engine import Engine, spend_limits_used
from giveway._model.events import Event, Hours, Spent
from giveway._protocol.errors import UserError
from giveway._service.clock import Clock
from giveway._service.metering.fleet_meter import FleetMeter
from giveway._service.metering.meter import Meter
from giveway._service.metering.usage_report import PRICES, SHADOW_PRICES, month_start
from giveway._service.worker_thread import WorkerThread
from giveway._store.ledger import pruning, reading, writing
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import Wait

log = logging.getLogger(__name__)

T = TypeVar("T")

WARN_AT = 0.8
"""The fraction of its monthly budget at which a team is warned."""

_POLL_INTERVAL = 1.0
_RUNS_WRITTEN_PER_SECOND = 100
_MIN_FULL_WRITE_INTERVAL = 3.0
_MAX_FULL_WRITE_INTERVAL = 60.0
_PAUSE_PER_SECOND_OF_WORK = 10
_LAST_WRITE_TIMEOUT = 4.0
_PRUNE_INTERVAL = 3600.0
_READ_WAITS_EVERY = 10.0
_READ_WAITS_WITHIN = 0.75


class _MonthTotals(NamedTuple):
    """These are the GPU-hours of one month, as they were last read."""

    start: float
    hours: Hours


class LedgerWriter:
    """A LedgerWriter moves what its meter gathers into the ledger, without delaying scheduling.

    Starts, endings and decisions are written within a second. A full write, which also has the
    usage of every running job, is made less often.
    """

    def __init__(
        self,
        ledger: Ledger,
        source: str,
        engine: Engine,
        clock: Clock,
        send_events: Callable[[list[Event]], None],
        announce: Callable[[str], None],
    ) -> None:
        self._ledger = ledger
        self._source = source
        self._engine = engine
        self._clock = clock
        self._send_events = send_events
        self._announce = announce
        self.meter = Meter(clock.now(), engine.borrowed_fraction)
        self._fleet_meter = FleetMeter(engine, clock.now())
        self.problem: str | None = None
        """Why the last write failed, if it did."""
        self.written_at: float | None = None
        """All decisions and endings from before this time are in the ledger."""
        self.all_written_at = 0.0
        """The usage of running jobs up to this time is in the ledger too."""
        self.must_wait: Callable[[], bool] = lambda: False
        """Whether the meter holds something that a crash could still undo."""
        self.enforces_budgets = True
        """Whether a spent budget keeps its team from borrowing."""
        self.is_shadow = False
        """Whether it must leave alone what a real scheduler keeps in the same ledger."""
        self._worker = WorkerThread("ledger")
        self._write_lock = asyncio.Lock()
        self._month: _MonthTotals | None = None
        self._written_prices: object = None
        self._prune_at = 0.0
        self._warnings_given: set[str] = set()
        self._over_budget_at_start: set[str] = set()
        self._waits: list[Wait] = []
        self._reading_waits: asyncio.Task[None] | None = None
        self._read_waits_at = 0.0

    async def ask(self, query: Callable[[Ledger], T]) -> T:
        """Call a function of the ledger on the ledger's thread."""
        return await self._worker.call(partial(query, self._ledger))

    async def recent_waits(self) -> list[Wait]:
        """Return how long jobs have lately waited. If the ledger is slow, its last word serves."""
        if self._reading_waits is None and time.monotonic() >= self._read_waits_at:
            self._reading_waits = asyncio.create_task(self._read_waits())
        if self._reading_waits and not self.problem:
            await asyncio.wait([self._reading_waits], timeout=_READ_WAITS_WITHIN)
        return self._waits

    async def _read_waits(self) -> None:
        query = partial(reading.recent_waits, source=self._source, now=self._clock.now())
        with contextlib.suppress(UserError):
            self._waits = await self.ask(query)
        self._read_waits_at = time.monotonic() + _READ_WAITS_EVERY
        self._reading_waits = None

    async def run(self) -> None:
        """Write until cancelled. The meter must already know of every run."""
        self._over_budget_at_start = self._engine.over_budget
        full_write_at = 0.0
        while True:
            began = time.monotonic()
            if began >= full_write_at:
                await self.write(everything=True)
                await self._update_spending()
                await self._prune()
                full_write_at = began + self._full_write_interval(time.monotonic() - began)
            elif self.meter.has_news and not self.problem:
                await self.write(everything=False)
            await asyncio.sleep(_POLL_INTERVAL)

    def _full_write_interval(self, last_took: float) -> float:
        interval = len(self.meter) / _RUNS_WRITTEN_PER_SECOND
        interval = min(max(interval, _MIN_FULL_WRITE_INTERVAL), _MAX_FULL_WRITE_INTERVAL)
        if self.problem:
            return interval  # The time went on waiting for the database, not on work.
        return max(interval, last_took * _PAUSE_PER_SECOND_OF_WORK)

    async def write_the_last(self) -> None:
        """Make a full write before exiting, unless that takes too long."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.write(everything=True), _LAST_WRITE_TIMEOUT)

    def close(self) -> None:
        self._worker.close(self._ledger.close)

    async def write(self, *, everything: bool) -> None:
        """Write one batch. If that fails, the meter keeps the batch and `problem` says why."""
        async with self._write_lock:
            if self.must_wait():
                return
            now = self._clock.now()
            policy = self._engine.policy
            prices = [policy.prices, policy.currency]
            batch = self.meter.take(self._source, now, everything=everything)
            batch.is_complete = everything and self.written_at is None
            batch.is_shadow = self.is_shadow
            batch.key_values = {SHADOW_PRICES if self.is_shadow else PRICES: prices}
            has_rows = any(
                (batch.intervals, batch.decisions, batch.deadlines, batch.reserved, batch.periods)
            )
            has_sizes = everything and self._fleet_meter.add_to(batch, now)
            has_changes = has_rows or has_sizes or prices != self._written_prices
            try:
                if has_changes or self.problem or batch.is_complete:
                    await self.ask(partial(writing.write, batch=batch))
                    self._fleet_meter.note_written(batch)
            except asyncio.CancelledError:
                self.meter.put_back(batch)
                raise
            except UserError as error:
                self.meter.put_back(batch)
                self._record_failure(error)
                return
            if self.problem:
                log.info("the ledger is being written again")
            self.problem = None
            self._written_prices = prices
            self.written_at = now
            if everything:
                self.all_written_at = now

    def _record_failure(self, error: UserError) -> None:
        if not self.problem:
            log.warning("%s", error)
        fate = "is losing its oldest part" if self.meter.is_overflowing else "is kept meanwhile"
        self.problem = f"{str(error).rstrip('.')}. Scheduling goes on, and the record {fate}."

    async def _prune(self) -> None:
        if self.problem or time.monotonic() < self._prune_at:
            return
        days = self._engine.policy.retention

        def prune(ledger: Ledger) -> bool:
            if self.is_shadow and reading.get_value(ledger, PRICES):
                # A real scheduler has written here, and a trial must not shorten its record.
                return pruning.prune_shadow(ledger, days.ledger)
            return pruning.prune(ledger, days.ledger, days.decisions)

        try:
            has_more = await self.ask(prune)
        except UserError as error:
            log.warning("old records stay for now: %s", error)
            has_more = False
        self._prune_at = time.monotonic() + (0 if has_more else _PRUNE_INTERVAL)

    async def _update_spending(self) -> None:
        """Tell the engine this month's GPU-hours, and warn the teams that near their budgets."""
        policy = self._engine.policy
        if not any(team.budget for team in (policy.team_defaults, *policy.teams.values())):
            return
        now = self._clock.now()
        month = month_start(now)
        hours = await self._hours_this_month(month, now)
        self._send_events([Spent(hours)])
        for team, fraction in spend_limits_used(policy, hours).items():
            if fraction >= WARN_AT:
                await self._warn_once(team, fraction, f"{month:.0f} {policy.team(team).budget}")

    async def _hours_this_month(self, month: float, now: float) -> Hours:
        """Add what the meter holds to the ledger's totals. In an outage, the last totals serve."""
        if not self.problem:
            with contextlib.suppress(UserError):
                written = await self.ask(partial(reading.hours_held, since=month))
                self._month = _MonthTotals(month, written)
        if self._month is None:
            self._month = _MonthTotals(month, self._engine.spent_since(month))
        hours = self.meter.unwritten_hours(month, now)
        if self._month.start == month:
            for team, written_by_model in self._month.hours.items():
                by_model = hours.setdefault(team, {})
                for model, held in written_by_model.items():
                    by_model[model] = by_model.get(model, 0) + held
        return hours

    async def _warn_once(self, team: str, fraction: float, month_and_budget: str) -> None:
        """Warn once a month at each level. A mark in the ledger makes that hold across restarts."""
        level = "spent" if fraction >= 1 else "nearly"
        name = f"budget {team} {month_and_budget} {level}"
        if name in self._warnings_given or (self.problem and team in self._over_budget_at_start):
            return
        self._warnings_given.add(name)
        if await self.is_news(name):
            self._announce(self.budget_warning(team, fraction))

    def require_open(self) -> None:
        """Raise UserError unless the last write succeeded, so that no page waits on an outage."""
        if self.problem or self.written_at is None:
            raise UserError(self.problem or "the ledger is being opened.")

    async def is_news(self, name: str) -> bool:
        """Set a mark, and say whether no server had. In an outage, it is better to speak twice."""
        name = f"shadow {name}" if self.is_shadow else name
        with contextlib.suppress(UserError):
            return bool(self.problem) or await self.ask(partial(writing.mark_once, name=name))
        return True

    def budget_warning(self, team: str, fraction: float) -> str:
        used = f"team {team} has used {int(fraction * 100)}% of this month's budget"
        if not self.enforces_budgets:
            return f"{used}."
        return f"{used}, {'and' if fraction >= 1 else 'past which it'} may not borrow."
