"""The live loop runs the engine in real time, for any driver.

A driver connects the engine to one kind of system, such as a machine or a Kubernetes cluster. The
loop decides when the engine runs, and calls the driver in this order at each step:

1. `take_events`, for what has happened since the last step;
2. `apply_decisions`, with what the engine made of that;
3. `set_policy`, if the policy has changed;
4. `save_state`, if the engine has learned something that a crash must not lose;
5. `finish_step`, and then `next_wake`.

A driver can start a step in two ways. `LiveLoop.step` runs one at once, which suits a command that
waits for its answer. Setting `LiveLoop.wakeup` runs one soon, so that changes which arrive
together are decided together.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from giveway._engine import Engine, earliest
from giveway._model.decisions import Decision
from giveway._model.events import ClockSet, Event, PersistentState
from giveway._model.resources import Node
from giveway._policy.advice import dropped_tier_problem, fleet_warnings, policy_warnings
from giveway._policy.calendar_advice import past_warnings, unknown_team_warnings
from giveway._policy.clashes import find_clashes, new_clash
from giveway._policy.schema import CalendarEntry, Policy
from giveway._protocol.status import BookingStatus
from giveway._service.clock import Clock
from giveway._service.policy_file import PolicyFile
from giveway._service.reports import calendar_reports, calendar_warnings

log = logging.getLogger(__name__)

_POLL_POLICY_EVERY = 0.25
_SAVE_STATE_EVERY = 60.0
_RECHECK_CLASH_AFTER = 10.0
_CHECK_CALENDAR_EVERY = 5.0
_CLOCKS_AGREE_WITHIN = 1.0


class Driver(Protocol):
    """A driver is the loop's link to the system that runs the jobs. No method may wait."""

    def is_ready(self) -> bool:
        """Say whether the driver's view of its system is current. No step runs unless it is."""

    def take_events(self, now: float) -> Iterable[Event]:
        """Return the events that the driver has gathered since the last step."""

    def apply_decisions(self, decisions: Sequence[Decision], now: float) -> None:
        """Record decisions, and carry them out now or in `finish_step`."""

    def finish_step(self) -> None:
        """Complete a step. All of its decisions have been given to `apply_decisions`."""

    def next_wake(self) -> float | None:
        """Return when the driver needs a step even if nothing happens. The past means at once."""

    def tiers_in_use(self) -> Mapping[str, str]:
        """Return jobs' tiers by job id. A policy that drops one of these is refused."""

    def set_policy(self, policy: Policy) -> None:
        """Take up a changed policy, which the engine has already."""

    def save_policy(self, policy_file: PolicyFile) -> None:
        """Store the file's accepted text, for the next server to pass as `last_good`."""

    def save_state(self, state: PersistentState) -> None:
        """Store the engine's persistent state, for the next server to send as an event."""


class PolicyAdditions(Protocol):
    """These are the teams and reservations that are declared outside the policy file."""

    reservations: Mapping[str, CalendarEntry]
    """Those of their reservations that are in force."""

    @property
    def policy(self) -> Policy:
        """The file's policy, with them."""

    def poll(self, nodes: Callable[[], Sequence[Node]], date: float) -> Policy | None:
        """Return `policy` if it has changed, with them or with the file."""


class LiveLoop:
    """The loop owns the engine, and runs it when there are events or when a timer is due."""

    def __init__(
        self,
        driver: Driver,
        policy_file: PolicyFile,
        clock: Clock,
        wakeup: asyncio.Event | None = None,
        additions: PolicyAdditions | None = None,
    ) -> None:
        self.engine = Engine((additions or policy_file).policy)
        self.policy_file = policy_file
        self.clock = clock
        self.wakeup = wakeup or asyncio.Event()
        """Setting this asks for a step."""
        self.steps = 0
        """How many steps have run. Before the first, the engine knows nothing."""
        self.date_ahead = round(clock.date_ahead(), 2)
        """How far the date is ahead of the engine's clock, as far as the engine is told."""
        self._driver = driver
        self._additions = additions
        self._events: list[Event] = []
        self._new_policy: Policy | None = None
        self._clash: tuple[Policy, float, str] | None = None
        """A policy that was refused for a clash, when to check it again, and the message."""
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at: float | None = None
        self._urgent_state = self.engine.urgent_state()
        self._state_saved_at = clock.now()
        self._calendar_checked_at = clock.now()
        self._calendar_warnings: list[str] = []
        self._closed = False
        self._failure: Exception | None = None

    async def run(self) -> None:
        """Run until cancelled. If any step fails, raise its error, so that the server stops."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._step_when_woken())
            tasks.create_task(self._poll())

    def post(self, events: Iterable[Event]) -> None:
        """Queue events for the next step, and ask for one."""
        self._events += events
        self.wakeup.set()

    def step(self, events: Iterable[Event] = ()) -> None:
        """Run a step now. If the driver is not ready, the events wait until it is."""
        if self._closed:
            return
        self._events += events
        if not self._driver.is_ready():
            return
        try:
            self._step(self.clock.now())
        except Exception as error:
            # The engine can no longer be trusted, but what the driver has stored can. The caller
            # may swallow the error, so `run` raises it too, and the next server starts afresh.
            self._closed = True
            self._failure = error
            self.wakeup.set()
            raise

    def set_drains(self, drains: Mapping[str, CalendarEntry]) -> None:
        """Replace the maintenance that is not in the policy, and ask for a step.

        A driver may call this before the first step, or from `take_events`.
        """
        self.engine.set_drains(drains)
        self.wakeup.set()

    def calendar(self) -> list[BookingStatus]:
        """Report the reservations and the maintenance, as of the last step."""
        return calendar_reports(self.engine, self.date_ahead, self.clock.now())

    def close(self) -> None:
        """Save the engine's state, and decide nothing more."""
        self._save_state()
        self._closed = True

    def fleet_warnings(self) -> list[str]:
        """Return what looks wrong in the policy for this fleet and its teams."""
        policy = self.engine.policy
        warnings = fleet_warnings(policy, self.engine.capacity, self.engine.nodes())
        return [*warnings, *unknown_team_warnings(policy)]

    def log_policy_warnings(self) -> None:
        """Log what looks wrong in the policy, by itself or for this fleet."""
        policy = self.engine.policy
        warnings: list[str] = []
        # Someone who has needed no policy file is not warned of the defaults.
        if self.policy_file.in_use or not self.policy_file.optional:
            warnings += policy_warnings(policy)
        nodes, date = self.engine.nodes(), self.clock.now() + self.date_ahead
        warnings += self.fleet_warnings()
        warnings += past_warnings(policy, date)
        warnings += map(str, find_clashes(policy.reservations, nodes, date))
        for warning in dict.fromkeys(warnings):
            log.warning("%s", warning)

    def _step(self, now: float) -> None:
        driver = self._driver
        events = [*self._clock_events(), *driver.take_events(now), *self._events]
        self._events = []
        driver.apply_decisions(self.engine.handle(now, events), now)
        if self._new_policy is not None:
            self._apply_policy(self._new_policy, now)
        elif not self.steps:
            driver.save_policy(self.policy_file)
        self.steps += 1
        if self.engine.urgent_state() != self._urgent_state:
            self._save_state()
        driver.finish_step()
        self._schedule_next_step()

    def _clock_events(self) -> list[Event]:
        if self._date_was_set():
            self.date_ahead = round(self.clock.date_ahead(), 2)
        elif self.steps:
            return []
        return [ClockSet(self.date_ahead)]

    def _date_was_set(self) -> bool:
        return abs(self.clock.date_ahead() - self.date_ahead) > _CLOCKS_AGREE_WITHIN

    def _is_overdue(self) -> bool:
        """The event loop's timers stand still while the machine is suspended. Our clock runs on."""
        return self._wake_at is not None and self.clock.now() > self._wake_at + _CLOCKS_AGREE_WITHIN

    def _log_calendar_warnings(self) -> None:
        self._calendar_checked_at = self.clock.now()
        logged = self._calendar_warnings
        self._calendar_warnings = calendar_warnings(self.calendar())
        for warning in self._calendar_warnings:
            if warning not in logged:
                log.warning("%s", warning)

    def _apply_policy(self, policy: Policy, now: float) -> None:
        self._new_policy = None
        self._driver.apply_decisions(self.engine.set_policy(now, policy), now)
        self._driver.set_policy(policy)
        self._driver.save_policy(self.policy_file)
        self.log_policy_warnings()

    def _save_state(self) -> None:
        # Before its first step the engine has not had the stored state, and would overwrite it.
        if self._closed or not self.steps:
            return
        self._urgent_state = self.engine.urgent_state()
        self._state_saved_at = self.clock.now()
        self._driver.save_state(self.engine.persistent_state(self._state_saved_at))

    def _schedule_next_step(self) -> None:
        if not self._events:
            self.wakeup.clear()  # This step has dealt with whatever set it.
        if self._timer:
            self._timer.cancel()
        wake_at = earliest(self.engine.next_wake(), self._driver.next_wake())
        self._wake_at = wake_at
        if wake_at is not None:
            delay = wake_at - self.clock.now()
            self._timer = asyncio.get_running_loop().call_later(delay, self.wakeup.set)

    async def _step_when_woken(self) -> None:
        while True:
            await self.wakeup.wait()
            self.wakeup.clear()
            if self._failure:
                raise self._failure
            self.step()
            await asyncio.sleep(0)  # Other tasks get a turn, even if the next step is due.

    async def _poll(self) -> None:
        """Follow the policy file and the date, and save the engine's state from time to time."""
        while True:
            await asyncio.sleep(_POLL_POLICY_EVERY)
            # Before its first step, the engine has no fleet to check a policy against.
            if self.steps and (policy := self._changed_policy()):
                self._new_policy = policy
                self.step()
            if self._date_was_set() or self._is_overdue():
                self.wakeup.set()
            if self.clock.now() - self._calendar_checked_at >= _CHECK_CALENDAR_EVERY:
                self._log_calendar_warnings()
            if self.clock.now() - self._state_saved_at >= _SAVE_STATE_EVERY:
                self._save_state()

    def _changed_policy(self) -> Policy | None:
        of_file = self.policy_file.poll(self._objection_to)
        if not self._additions:
            return of_file
        changed = self._additions.poll(self.engine.nodes, self.clock.now() + self.date_ahead)
        # A file that only reads differently still has to be saved.
        return self._additions.policy if of_file else changed

    def _objection_to(self, policy: Policy) -> str | None:
        old = self.engine.policy
        if problem := dropped_tier_problem(old, policy, self._driver.tiers_in_use()):
            return problem
        # A refused policy is offered at every poll, and the search for a clash may be slow.
        now = self.clock.now()
        if not self._clash or self._clash[0] is not policy or self._clash[1] <= now:
            nodes, date = self.engine.nodes(), now + self.date_ahead
            others = self._additions.reservations if self._additions else {}
            clash = new_clash(old.reservations, {**others, **policy.reservations}, nodes, date)
            self._clash = (policy, now + _RECHECK_CLASH_AFTER, str(clash)) if clash else None
        return self._clash[2] if self._clash else None
