"""What goes on beside scheduling in every live driver: the ledger, warnings, and counts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from giveway._engine import Engine
from giveway._model.decisions import ACTIONS, Decision, GiveNotice, MarkIdle
from giveway._model.events import Event
from giveway._model.job import Job
from giveway._model.reasons import Reclaimed
from giveway._protocol.units import show_duration
from giveway._service.clock import Clock
from giveway._service.ledger_writer import WARN_AT, LedgerWriter, budget_warning
from giveway._service.webhook import Webhook
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import DecisionRow

log = logging.getLogger(__name__)

EXTERNAL = "(outside)"
"""In place of the tier of work that Giveway did not start."""

_USE_IS_CURRENT_FOR = 300.0
_BUDGETS_NAMED = 10
_BLIND = "the policy reclaims idle GPUs, and none is measured. Give 'serve' --prometheus."


class Sinks(NamedTuple):
    """Where a server's news goes. The two that listen are made by a layer above the drivers.

    `dashboard` takes the token, and gives its address. `metrics` asks for the overseer each time,
    since a replica that stands by has none.
    """

    database: str
    webhook: str | None
    dashboard: "Callable[[Monitoring, str], AbstractAsyncContextManager[str]]"
    metrics: "Callable[[Callable[[], Monitoring | None]], AbstractAsyncContextManager[object]]"


class DriverInfo(NamedTuple):
    """What only a driver can say. `snooze` has a place for the job's id."""

    title: str
    snooze: str
    problems: Callable[[], list[str]]
    name_of: Callable[[str], str | None] = lambda _: None


class Monitoring:
    def __init__(
        self,
        outlets: Sinks,
        source: str,
        engine: Engine,
        clock: Clock,
        tell: Callable[[list[Event]], None],
        voice: DriverInfo,
    ) -> None:
        self.engine, self.clock, self.driver_info = engine, clock, voice
        ledger = Ledger(outlets.database)
        self.ledger_writer = LedgerWriter(ledger, source, engine, clock, tell, self._announce)
        self.counts: Counter[tuple[str, str]] = Counter()
        """Decisions, by action and kind of reason."""
        self.webhook = Webhook(outlets.webhook) if outlets.webhook else None
        self.telemetry_problem: str | None = None
        self.is_blind = False
        self._uses: dict[str, float] = {}
        self._measured_at = 0.0

    async def run(self) -> None:
        await asyncio.gather(
            self.ledger_writer.run(), *([self.webhook.run()] if self.webhook else [])
        )

    def decided(self, decision: Decision, job: Job, now: float, handle: str = "") -> None:
        """`handle` is what commands know the job by, if not by its id."""
        action, reason = ACTIONS[type(decision)], decision.reason
        said = reason.describe(now)
        self.counts[action, reason.kind] += 1
        self.ledger_writer.meter.decided(
            DecisionRow(now, job.id, job.team, action, reason.kind, said)
        )
        if isinstance(decision, MarkIdle):
            snooze = f" To keep it: {self.driver_info.snooze.format(handle or job.id)}"
            self._announce(f"{self._call(job)}: {said}.{snooze if decision.reason.stop_at else ''}")
        elif isinstance(decision, GiveNotice) and isinstance(reason, Reclaimed):
            left = show_duration(decision.deadline - now)
            self._announce(f"{self._call(job)} is being stopped in {left}: {said}.")

    def _call(self, job: Job) -> str:
        name = self.driver_info.name_of(job.id)
        return f"job {job.id}{f' ({name})' if name else ''} of {job.user}, team {job.team}"

    def _announce(self, text: str) -> None:
        log.warning("%s", text)
        if self.webhook:
            self.webhook.post(f"Giveway on {self.driver_info.title}: {text}")

    def set_uses(self, by_job: dict[str, float]) -> None:
        self._uses, self._measured_at = by_job, self.clock.now()

    @property
    def uses(self) -> dict[str, float]:
        """How busy each job that could be measured has just been, in per cent."""
        return self._uses if self.clock.now() - self._measured_at < _USE_IS_CURRENT_FOR else {}

    def problems(self) -> list[str]:
        found = (
            self.ledger_writer.problem,
            self.telemetry_problem,
            self.webhook.problem if self.webhook else None,
        )
        nearly = [
            (part, team)
            for team, part in self.engine.spend_limits_used().items()
            if part >= WARN_AT
        ]
        budgets = (budget_warning(team, part) for part, team in sorted(nearly)[-_BUDGETS_NAMED:])
        policy = self.engine.policy
        opted = [team.reclaim_idle for team in (*policy.teams.values(), policy.team_defaults)]
        blind = self.is_blind and any([*opted, *(tier.reclaim_idle for tier in policy.tiers)])
        return [*filter(None, found), *[_BLIND] * blind, *budgets]
