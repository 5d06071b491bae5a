"""Monitoring is what a live server does beside scheduling: the ledger, warnings and counts."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from giveway._engine import Engine
from giveway._model.calendar import BookingView, Period
from giveway._model.decisions import ACTIONS, Decision, FlagDeadline, GiveNotice, MarkIdle, Promote
from giveway._model.events import Event
from giveway._model.job import Job
from giveway._model.reasons import Cleared, Reason, Reclaimed
from giveway._protocol.units import show_duration
from giveway._service.clock import Clock, to_the_second
from giveway._service.fleet_forecast import FleetForecast
from giveway._service.job_source import JobSource
from giveway._service.metering.drain_meter import DrainMeter
from giveway._service.metering.ledger_writer import WARN_AT, LedgerWriter
from giveway._service.webhook import Webhook
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import EXTERNAL_TIER, DecisionRow

log = logging.getLogger(__name__)

EXTERNAL = EXTERNAL_TIER
"""Pages and metrics give work that Giveway did not start the tier that the ledger does."""

_UTILISATION_IS_CURRENT_FOR = 300.0
_MAX_BUDGET_WARNINGS = 10
_LOOK_AT_CALENDAR_EVERY = 1.0
_PAUSE_PER_SECOND_OF_WORK = 50
_MAX_ANNOUNCEMENTS_REMEMBERED = 10_000
_NO_TELEMETRY = (
    "the policy reclaims idle GPUs, but nothing measures their use. Give 'serve' --prometheus."
)


class Sinks(NamedTuple):
    """These are the places where a server's output goes.

    The two that listen for HTTP are made by a layer above the drivers.
    """

    database: str
    """The ledger's file or URL."""
    webhook: str | None
    dashboard: "Callable[[Monitoring, str], AbstractAsyncContextManager[str]]"
    """Serves the dashboard with the given token, and yields its address."""
    metrics: "Callable[[Callable[[], Monitoring | None]], AbstractAsyncContextManager[object]]"
    """Serves the metrics. It asks for the Monitoring each time, as a standby replica has none."""
    dashboard_port: int
    """The port that the user has named for the dashboard, or 0."""


class WaitingJob(NamedTuple):
    """This is a job in another scheduler's queue, with that scheduler's reason in words."""

    name: str
    team: str
    user: str
    tier: str
    gpus: int
    since: float
    reason: str


class WaitingGroup(NamedTuple):
    """This counts waiting jobs of one team and tier, and says since when the first has waited."""

    team: str
    tier: str
    jobs: int
    gpus: int
    since: float


class OtherQueue(NamedTuple):
    """This sums up the queue of the scheduler that starts the jobs, if the engine does not."""

    first: list[WaitingJob]
    groups: list[WaitingGroup]


class DriverInfo(NamedTuple):
    """This is what messages and pages need to know from a driver."""

    title: str
    """What the server schedules, such as a machine's name."""
    snooze_command: str
    """The command that keeps an idle job, with {} for the job's id."""
    problems: Callable[[], list[str]]
    job_name: Callable[[str], str | None] = lambda job_id: None
    policy_is_refused: Callable[[], bool] = lambda: False
    why_not_started: Callable[[str], str | None] = lambda job_id: None
    """What a job that holds its GPUs still waits for, if anything."""
    devices_allocated_twice: Callable[[], int] = lambda: 0
    other_queue: Callable[[], OtherQueue | None] = lambda: None
    cluster_is_unread: Callable[[], bool] | None = None
    """For a driver that polls, whether its last poll failed."""
    knows_cards: bool = False
    """Whether the engine's number of a job's device is that of the very card."""
    other_forecast: Callable[[float], Awaitable[FleetForecast]] | None = None
    """What the scheduler that starts the jobs expects up to a moment, if the engine does not."""
    is_shadow: bool = False
    """Whether the engine's decisions are only pretended."""


class Monitoring:
    """This records a server's decisions, sends its warnings, and is read by pages and metrics."""

    def __init__(
        self,
        sinks: Sinks,
        source: str,
        engine: Engine,
        clock: Clock,
        send_events: Callable[[list[Event]], None],
        driver_info: DriverInfo,
    ) -> None:
        """`source` names this machine or cluster in a ledger that several may share."""
        self.engine = engine
        self.clock = clock
        self.driver_info = driver_info
        self.send_events = send_events
        self.ledger_writer = LedgerWriter(
            Ledger(sinks.database), source, engine, clock, send_events, self.announce
        )
        self.ledger_writer.is_shadow = driver_info.is_shadow
        self.job_source = JobSource(engine, clock, driver_info.job_name)
        """Where the dashboard reads jobs. A driver replaces it before the dashboard starts."""
        self.webhook = Webhook(sinks.webhook) if sinks.webhook else None
        self.decision_counts: Counter[tuple[str, str]] = Counter()
        """How many decisions there have been, by action and kind of reason."""
        self.gpus_under_verdict: Counter[str] = Counter()
        """In shadow mode, the thousandths of a GPU that each kind of verdict is about now."""
        self.has_telemetry = True
        """Whether anything measures how busy the GPUs are."""
        self.telemetry_problem: str | None = None
        self._utilisation: dict[str, float] = {}
        self._measured_at = 0.0
        self.source = source
        self.bookings: list[BookingView] = []
        """The calendar, as of a moment ago."""
        self.drains = DrainMeter()
        self._announced: dict[object, None] = {}
        """What has lately been said of the calendar, the oldest first."""

    async def run(self) -> None:
        work = [self.ledger_writer.run(), self._watch_the_calendar()]
        if self.webhook:
            work += [self.webhook.run(), self._post_jobs_in_the_way()]
        await asyncio.gather(*work)

    async def _watch_the_calendar(self) -> None:
        while True:
            began = time.monotonic()
            self.bookings = self.engine.bookings()
            if not self.driver_info.is_shadow:  # No team is charged for a pretended reservation.
                self.ledger_writer.meter.reserved.look_at(self.bookings, self.clock.now())
            if not self.driver_info.other_forecast:
                self.record_periods(self.bookings)
            worked = time.monotonic() - began
            await asyncio.sleep(max(_LOOK_AT_CALENDAR_EVERY, worked * _PAUSE_PER_SECOND_OF_WORK))

    def record_periods(self, bookings: list[BookingView]) -> None:
        """Take a look at the calendar that is in force, and at the drains, for the timeline."""
        now, date_ahead = self.clock.now(), self.clock.date_ahead()
        self.drains.look_at(self.engine.nodes(), bookings, now, date_ahead)
        periods = self.ledger_writer.meter.periods
        periods.look_at([*bookings, *self.drains.under_way], now, date_ahead)

    async def _post_jobs_in_the_way(self) -> None:
        """Name each such job once for each period. The live loop has them in the log already."""
        while True:
            for booking in self.bookings:
                for view in filter(None, map(self.engine.job, booking.in_the_way)):
                    await self._post_job_in_the_way(view.job, booking.period)
            await asyncio.sleep(_LOOK_AT_CALENDAR_EVERY)

    async def _post_job_in_the_way(self, job: Job, period: Period) -> None:
        if not self._is_unsaid((job.id, job.submitted_at, "in the way", period)):
            return
        date = to_the_second(self.clock.to_wall(period.starts_at))
        mark = f"in the way {self.source} {job.id!a} {period.name!a} {date}"
        if await self.ledger_writer.is_news(mark):
            what = Cleared(period).describe(self.clock.now())
            self._post(f"{self._describe(job)} cannot be stopped, so it will not be {what}.")

    def _is_unsaid(self, news: object) -> bool:
        if news in self._announced:
            return False
        if len(self._announced) == _MAX_ANNOUNCEMENTS_REMEMBERED:
            del self._announced[next(iter(self._announced))]
        self._announced[news] = None
        return True

    def record_decision(self, decision: Decision, job: Job, now: float, handle: str = "") -> None:
        """Count a decision, put it in the ledger, and announce what is about idleness or dates.

        `handle` is what commands know the job by, if not by its id.
        """
        action = ACTIONS[type(decision)]
        reason = decision.reason
        why = reason.describe(now)
        self.decision_counts[action, reason.kind] += 1
        row = DecisionRow(now, job.id, job.team, action, reason.kind, why)
        self.ledger_writer.meter.decided(row)
        if isinstance(decision, MarkIdle):
            text = f"{self._describe(job)}: {why}."
            if decision.reason.stop_at:
                text += f" To keep it: {self.driver_info.snooze_command.format(handle or job.id)}"
            self.announce(text)
        elif isinstance(decision, GiveNotice) and self._is_stop_to_announce(job, reason):
            time_left = show_duration(decision.deadline - now)
            self.announce(f"{self._describe(job)} is being stopped in {time_left}: {why}.")
        elif isinstance(decision, Promote | FlagDeadline):
            # A sweep's tasks are promoted one by one, and the first speaks for them all.
            news = job.sweep_id or job.id, job.deadline, reason.kind
            if self._is_unsaid(news):
                self.announce(f"{self._describe(job)}: {why}.")

    def _is_stop_to_announce(self, job: Job, reason: Reason) -> bool:
        if isinstance(reason, Cleared):
            return self._is_unsaid((job.id, job.submitted_at, reason.period))
        return isinstance(reason, Reclaimed)

    def set_utilisation(self, by_job: dict[str, float]) -> None:
        self._utilisation = by_job
        self._measured_at = self.clock.now()

    @property
    def is_measuring(self) -> bool:
        """Whether the use of any job's GPUs is known at present, or else there is none to know."""
        is_current = self.clock.now() - self._measured_at < _UTILISATION_IS_CURRENT_FOR
        return is_current and bool(self._utilisation or not self.telemetry_problem)

    @property
    def utilisation(self) -> dict[str, float]:
        """How busy each job that could be measured has just been, in per cent."""
        if self.clock.now() - self._measured_at < _UTILISATION_IS_CURRENT_FOR:
            return self._utilisation
        return {}

    def waiting_groups(self) -> list[WaitingGroup]:
        if other := self.driver_info.other_queue():
            return other.groups
        return [
            WaitingGroup(view.job.team, view.tier, count, count * view.gpus, view.waiting_since)
            for view, count in self.engine.waiting()
        ]

    def problems(self) -> list[str]:
        problems = [self.ledger_writer.problem, self.telemetry_problem]
        if self.webhook:
            problems.append(self.webhook.problem)
        if not self.has_telemetry and self._policy_reclaims_idle_gpus():
            problems.append(_NO_TELEMETRY)
        return [*filter(None, problems), *self._budget_warnings()]

    def _policy_reclaims_idle_gpus(self) -> bool:
        policy = self.engine.policy
        teams = [*policy.teams.values(), policy.team_defaults]
        return any(team.reclaim_idle for team in teams) or any(
            tier.reclaim_idle for tier in policy.tiers
        )

    def _budget_warnings(self) -> list[str]:
        """Return warnings for the teams that have used the largest part of their budgets."""
        used = self.engine.spend_limits_used()
        ranked = sorted((fraction, team) for team, fraction in used.items() if fraction >= WARN_AT)
        warning = self.ledger_writer.budget_warning
        return [warning(team, fraction) for fraction, team in ranked[-_MAX_BUDGET_WARNINGS:]]

    def _describe(self, job: Job) -> str:
        name = self.driver_info.job_name(job.id)
        label = f"{job.id} ({name})" if name else job.id
        return f"job {label} of {job.user}, team {job.team}"

    def announce(self, text: str) -> None:
        """Write a warning to the log, and post it to the webhook."""
        log.warning("%s", text)
        self._post(text)

    def _post(self, text: str) -> None:
        if self.webhook:
            self.webhook.post(f"Giveway on {self.driver_info.title}: {text}")
