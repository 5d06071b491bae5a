"""Keeping the ledger written, and the engine told what teams have spent. It holds nothing up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from giveway._engine import Engine, spend_limits_used
from giveway._model.events import Event, Hours, Spent
from giveway._protocol.errors import UserError
from giveway._service.clock import Clock
from giveway._service.meter import Meter
from giveway._service.usage_report import PRICES, month_start
from giveway._service.worker_thread import WorkerThread
from giveway._store.ledger import pruning, reading, writing
from giveway._store.ledger.connection import Ledger

log = logging.getLogger(__name__)

T = TypeVar("T")

WARN_AT = 0.8

_NEWS_EVERY = 1.0
_RUNS_WRITTEN_EACH_SECOND = 100
_SOONEST, _LATEST = 3.0, 60.0
_REST_FOR_EACH_SECOND_OF_WORK = 10
_LAST_WRITE_WITHIN = 4.0
_PRUNE_EVERY = 3600.0


class LedgerWriter:
    def __init__(
        self,
        ledger: Ledger,
        source: str,
        engine: Engine,
        clock: Clock,
        tell: Callable[[list[Event]], None],
        announce: Callable[[str], None],
    ) -> None:
        self._ledger, self._source, self._engine, self._clock = ledger, source, engine, clock
        self._tell, self._announce = tell, announce
        self.meter = Meter(clock.now(), engine.borrowed_fraction)
        self.problem: str | None = None
        self.written_at: float | None = None
        """All decisions and endings from before this are in the ledger."""
        self.all_written_at = 0.0
        """So is what running jobs had held by this time."""
        self.must_wait: Callable[[], bool] = lambda: False
        """Whether the meter has news that a crash could still undo."""
        self._aside, self._one_write = WorkerThread("ledger"), asyncio.Lock()
        self._month: tuple[float, Hours] | None = None
        self._prices: object = None
        self._prune_at = 0.0
        self._warned: set[str] = set()
        self._over_at_start: set[str] = set()

    async def ask(self, question: Callable[[Ledger], T]) -> T:
        return await self._aside.do(partial(question, self._ledger))

    async def run(self) -> None:
        """From when the meter knows every run that there is."""
        all_due, self._over_at_start = 0.0, self._engine.over_budget
        while True:
            began = time.monotonic()
            everything = began >= all_due
            if everything or (self.meter.has_news and not self.problem):
                await self.write(everything=everything)
            if everything:
                await self._reckon()
                await self._prune()
                pause = min(max(len(self.meter) / _RUNS_WRITTEN_EACH_SECOND, _SOONEST), _LATEST)
                worked = 0 if self.problem else time.monotonic() - began
                all_due = began + max(pause, worked * _REST_FOR_EACH_SECOND_OF_WORK)
            await asyncio.sleep(_NEWS_EVERY)

    async def write_the_last(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.write(everything=True), _LAST_WRITE_WITHIN)

    def close(self) -> None:
        self._aside.end_with(self._ledger.close)

    async def write(self, *, everything: bool) -> None:
        async with self._one_write:
            if self.must_wait():
                return
            now, policy = self._clock.now(), self._engine.policy
            batch = self.meter.take(self._source, now, everything=everything)
            batch.is_complete = everything and self.written_at is None
            prices: dict[str, object] = {PRICES: [policy.prices, policy.currency]}
            batch.facts = prices
            is_news = batch.intervals or batch.decisions or prices != self._prices
            try:
                if is_news or self.problem or batch.is_complete:
                    await self.ask(partial(writing.write, batch=batch))
            except (UserError, asyncio.CancelledError) as error:
                self.meter.put_back(batch)
                if not isinstance(error, UserError):
                    raise
                self._failed(error)
                return
            if self.problem:
                log.info("the ledger is being written again")
            self.problem, self.written_at, self._prices = None, now, prices
            self.all_written_at = now if everything else self.all_written_at

    def _failed(self, error: UserError) -> None:
        if not self.problem:
            log.warning("%s", error)
        kept = "is losing its oldest part" if self.meter.is_overflowing else "is kept meanwhile"
        self.problem = f"{str(error).rstrip('.')}. Scheduling goes on, and the record {kept}."

    async def _prune(self) -> None:
        if self.problem or time.monotonic() < self._prune_at:
            return
        kept, more = self._engine.policy.retention, False
        try:
            more = await self.ask(lambda ledger: pruning.prune(ledger, kept.ledger, kept.decisions))
        except UserError as error:
            log.warning("old records stay for now: %s", error)
        self._prune_at = time.monotonic() + (0 if more else _PRUNE_EVERY)

    async def _reckon(self) -> None:
        """Through an outage, budgets go by the last sums and what has been held since."""
        policy, now = self._engine.policy, self._clock.now()
        if not any(team.budget for team in (policy.team_defaults, *policy.teams.values())):
            return
        month = month_start(now)
        if not self.problem:
            with contextlib.suppress(UserError):
                self._month = (month, await self.ask(partial(reading.hours_held, since=month)))
        self._month = self._month or (month, self._engine.spent_since(month))
        hours = self.meter.unwritten_hours(month, now)
        for team, by_model in self._month[1].items() if self._month[0] == month else ():
            own = hours.setdefault(team, {})
            own.update({model: own.get(model, 0) + held for model, held in by_model.items()})
        self._tell([Spent(hours)])
        for team, part in spend_limits_used(policy, hours).items():
            if part >= WARN_AT:
                await self._warn(team, part, f"{month:.0f} {policy.team(team).budget}")

    async def _warn(self, team: str, part: float, terms: str) -> None:
        """Once in a month for each level, across restarts too."""
        name = f"budget {team} {terms} {'spent' if part >= 1 else 'nearly'}"
        if name in self._warned or (self.problem and team in self._over_at_start):
            return
        self._warned.add(name)
        with contextlib.suppress(UserError):
            if not self.problem and not await self.ask(partial(writing.is_first_to_say, name=name)):
                return
        self._announce(budget_warning(team, part))


def budget_warning(team: str, part: float) -> str:
    then = "and may not borrow" if part >= 1 else "past which it may not borrow"
    return f"team {team} has used {int(part * 100)}% of this month's budget, {then}."
