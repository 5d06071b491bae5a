"""The live loop: events to the engine, decisions to the job store, and only then to the driver."""

import asyncio
import logging
from collections.abc import Callable, Iterable

import msgspec

from giveway._engine import Engine
from giveway._model.decisions import Decision
from giveway._model.events import Event, PersistentState
from giveway._policy.advice import dropped_tier_problem, fleet_warnings, policy_warnings
from giveway._policy.schema import Policy
from giveway._service.clock import Clock
from giveway._service.journal import Journal
from giveway._service.policy_file import PolicyFile
from giveway._store.job_store import StoreError
from giveway._store.records import KeyValue

log = logging.getLogger(__name__)

_POLICY_POLL = 0.25
_REMEMBER_EVERY = 60.0
_MEMORY = "engine-memory"


class LiveLoop:
    def __init__(
        self,
        policy_file: PolicyFile,
        journal: Journal,
        clock: Clock,
        carry_out: Callable[[Decision], None],
        on_new_policy: Callable[[], None],
        on_decision: Callable[[Decision, float], None],
    ) -> None:
        self.policy_file, self.journal, self.clock = policy_file, journal, clock
        self.engine = Engine(policy_file.policy)
        self.store_problem: str | None = None
        self._carry_out, self._on_new_policy = carry_out, on_new_policy
        self._on_decision = on_decision
        self._closed = False
        self._over_budget: set[str] = set()
        self._failure: Exception | None = None
        self._unperformed: list[Decision] = []
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}

    def stored_memory(self) -> list[Event]:
        stored = self.journal.store.fact(_MEMORY)
        return [msgspec.convert(stored, PersistentState)] if stored else []

    def step(self, events: Iterable[Event] = ()) -> None:
        if self._closed:
            return
        now = self.clock.now()
        try:
            self._take(self.engine.handle(now, events), now)
        except Exception as error:
            # The engine's state can no longer be trusted, and the job store's can: start again.
            self._closed, self._failure = True, error
            raise

    def close(self) -> None:
        self.remember()
        self._closed = True

    async def keep_house(self) -> None:
        remembered_at = self.clock.now()
        while True:
            await asyncio.sleep(_POLICY_POLL)
            if self._failure:
                raise self._failure
            now = self.clock.now()
            if policy := self.policy_file.poll(self._objection):
                self._take(self.engine.set_policy(now, policy), now)
                self._on_new_policy()
                for warning in self.policy_advice():
                    log.warning("%s", warning)
            if now - remembered_at >= _REMEMBER_EVERY:
                remembered_at = now
                self.remember()
            elif self.store_problem:
                self.flush()

    def remember(self) -> None:
        if not self.store_problem:
            self.journal.changed(KeyValue(_MEMORY, self.engine.persistent_state(self.clock.now())))
        self.flush()

    def flush(self) -> None:
        """Nothing is done until it is on record, so a crash can neither lose nor repeat it."""
        try:
            self.journal.flush()
        except StoreError as error:
            if not self.store_problem:
                log.error("cannot write to the database: %s", error)
            self.store_problem = (
                f"the database cannot be written ({error}). No job starts or stops until it can."
            )
            return
        self.store_problem = None
        decisions, self._unperformed = self._unperformed, []
        for decision in decisions:
            self._carry_out(decision)
            for watcher in self._watchers.get(decision.job_id, ()):
                watcher.set()

    async def next_decision_on(self, job_id: str, within: float) -> None:
        watcher = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(watcher)
        try:
            await asyncio.wait_for(watcher.wait(), within)
        except TimeoutError:
            pass
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[job_id]

    def policy_advice(self) -> list[str]:
        policy = self.engine.policy
        own = policy_warnings(policy) if self.policy_file.in_use else []
        return [*own, *fleet_warnings(policy, self.engine.capacity)]

    def problems(self) -> list[str]:
        found = [problem for problem in (self.store_problem, self.policy_file.problem) if problem]
        return found + fleet_warnings(self.engine.policy, self.engine.capacity)

    def _take(self, decisions: list[Decision], now: float) -> None:
        for decision in decisions:
            self.journal.note(decision, now)
            self._on_decision(decision, now)
        self._unperformed += decisions
        if self._timer:
            self._timer.cancel()
        if (wake := self.engine.next_wake()) is not None:
            self._timer = asyncio.get_running_loop().call_later(wake - now, self.step)
        if self.engine.over_budget != self._over_budget:
            self._over_budget = self.engine.over_budget
            self.remember()  # The ledger may be out of reach after a crash.
        self.flush()

    def _objection(self, policy: Policy) -> str | None:
        tiers = {record.id: record.spec.tier for record in self.journal.jobs.values()}
        return dropped_tier_problem(self.engine.policy, policy, tiers)
