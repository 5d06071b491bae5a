"""This module calls a job's --on-exit command, and its submitter's standing hook.

A call that is due gets a file, its ticket. The process that makes the call removes that first, so
no call is made twice, whenever a server is killed. Nor is one lost: the store says up to when
decisions have had their tickets, and a new server goes through the later ones.
"""

import contextlib
import logging
import subprocess
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from giveway._drivers.local.runs.cgroups import Limits
from giveway._drivers.local.runs.environment import hook_environment
from giveway._drivers.local.runs.spawn import spawn_hook
from giveway._model.decisions import ACTIONS, Finish, Requeue
from giveway._model.reasons import (
    Cleared,
    DeadlineAtRisk,
    DeadlineMissed,
    Preempted,
    Reason,
    Reclaimed,
    WillLoseWork,
)
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles
from giveway._store.job_store import JobStore, StoreError
from giveway._store.records import JobRecord, JobState, KeyValue

log = logging.getLogger(__name__)

TIME_LIMIT = 300.0
MAX_AT_ONCE = 16
MAX_AT_ONCE_PER_USER = 4

_POSITION_KEY = "hooks-ticketed-until"
_STORE_POSITION_EVERY = 60.0
_WARN_OF_FAILURE_FOR = 3600.0


class Call(Struct, frozen=True):
    """This is one call of a hook, with the job as it was when the call fell due."""

    job_id: str
    user: str
    attempt: int
    """The job's last attempt to have ended, or 0."""
    is_on_exit: bool
    """Whether it is of the --on-exit command, and not of the standing hook."""
    event: str
    state: str
    exit_code: int | None
    reason: str

    @property
    def title(self) -> str:
        kind = "the --on-exit command of" if self.is_on_exit else "the standing hook for"
        return f"{kind} job {self.job_id}"


class _Ticket(NamedTuple):
    """This is a call that waits or runs."""

    call: Call
    name: str
    """The name of its file, and of its control group."""
    is_written: bool = True


class Hooks:
    """Hooks turns stored decisions into calls, and makes a limited number of those at a time."""

    def __init__(
        self, home: Home, store: JobStore, limits: Limits, now: Callable[[], float]
    ) -> None:
        self._home = home
        self._folder = home.path / "hooks"
        self._store = store
        self._limits = limits
        self._now = now
        self._waiting: dict[str, deque[_Ticket]] = {}
        """Each user has a queue, so that one's slow hooks do not hold up another's."""
        self._running: dict[_Ticket, subprocess.Popen[bytes]] = {}
        self._failures: dict[str, tuple[float, str]] = {}
        """When each user's latest failure was, and the warning of it."""
        self._position: float = store.value_of(_POSITION_KEY) or 0.0
        """Every decision up to this time has had its tickets."""
        self._has_new_tickets = False
        self._has_new_decisions = True
        self._recover()

    def note_decision(self, job_id: str, action: str, reason: Reason) -> None:
        """Queue the calls that a stored decision makes due."""
        self._has_new_decisions = True
        for call in self._calls_for(job_id, action, reason):
            self._add(call)

    def advance(self) -> None:
        """Collect the calls that have ended, and start those that there is room for."""
        for ticket, process in list(self._running.items()):
            if process.poll() is not None:
                self._collect(ticket, process)
        if self._store_position():
            self._start_waiting()

    def failures_of(self, user: str) -> list[str]:
        """Return the warning of a user's latest failure, if that is recent."""
        at, warning = self._failures.get(user, (0.0, ""))
        return [warning] if at > self._now() - _WARN_OF_FAILURE_FOR else []

    def _recover(self) -> None:
        found = set()
        for path in sorted(self._folder.glob("hook-*")):
            try:
                call = msgspec.json.decode(path.read_bytes(), type=Call)
            except FileNotFoundError:
                continue  # The last server had just started the process that took it.
            except msgspec.MsgspecError:
                log.error("the ticket %s is damaged, so its hook is not called", path)
                path.unlink()
                continue
            found.add((call.job_id, call.is_on_exit, call.event))
            self._queue(_Ticket(call, path.name))
        self._has_new_tickets = bool(found)
        if not self._position:
            self._store_position()
            return
        for decision in self._store.decisions_since(self._position):
            if decision.at > self._position:
                for call in self._calls_for(decision.job_id, decision.action, decision.reason):
                    if (call.job_id, call.is_on_exit, call.event) not in found:
                        self._add(call)

    def _calls_for(self, job_id: str, action: str, reason: Reason) -> list[Call]:
        is_finish = action == ACTIONS[Finish]
        has_stopped = is_finish or action == ACTIONS[Requeue]
        was_preempted = has_stopped and isinstance(reason, Preempted | Reclaimed | Cleared)
        is_warning = isinstance(reason, DeadlineAtRisk | DeadlineMissed | WillLoseWork)
        has_ended = is_finish and "." not in job_id  # A task's end is left to its sweep's.
        job = self._store.job(job_id) if was_preempted or is_warning or has_ended else None
        if job is None:
            return []
        due = []
        if was_preempted and job.launch.get("hook"):
            due.append((False, "preempted", JobState.PREEMPTED))
        if is_warning and job.launch.get("hook"):
            due.append((False, reason.kind, job.state))
        if has_ended and job.launch.get("on_exit"):
            due.append((True, "ended", job.state))
        if has_ended and job.launch.get("hook"):
            due.append((False, "ended", job.state))
        if not due:
            return []
        # By now the job may have started again.
        attempts = [run.attempt for run in self._store.runs_of(job_id) if run.ended_at is not None]
        attempt = max(attempts, default=0)
        why = reason.describe(self._now())
        return [
            Call(job_id, job.spec.user, attempt, is_on_exit, event, state, job.exit_code, why)
            for is_on_exit, event, state in due
        ]

    def _add(self, call: Call) -> None:
        ticket = _Ticket(call, f"hook-{time.time_ns()}")
        path = self._folder / ticket.name
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            path.write_bytes(msgspec.json.encode(call))
        except OSError as error:
            log.error("%s will be lost if the server stops first: %s", call.title, error)
            ticket = ticket._replace(is_written=False)
            with contextlib.suppress(OSError):
                path.unlink()
        self._has_new_tickets = True
        self._queue(ticket)

    def _queue(self, ticket: _Ticket) -> None:
        self._waiting.setdefault(ticket.call.user, deque()).append(ticket)

    def _store_position(self) -> bool:
        """Return whether the position covers every ticket. Until then, none may be used."""
        now = self._now()
        is_behind = self._has_new_decisions and now > self._position + _STORE_POSITION_EVERY
        if self._has_new_tickets or is_behind:
            try:
                self._store.write([KeyValue(_POSITION_KEY, max(self._position, now))])
            except StoreError:
                return False
            self._position = max(self._position, now)
            self._has_new_tickets = self._has_new_decisions = False
        return True

    def _start_waiting(self) -> None:
        counts = Counter(ticket.call.user for ticket in self._running)
        for _ in range(MAX_AT_ONCE - len(self._running)):
            user = min(self._waiting, key=counts.__getitem__, default=None)
            if user is None or counts[user] >= MAX_AT_ONCE_PER_USER:
                return
            counts[user] += 1
            queue = self._waiting.pop(user)
            ticket = queue.popleft()
            if queue:
                self._waiting[user] = queue  # It goes to the back, so that users take turns.
            try:
                self._start(ticket)
            except OSError as error:
                self._limits.release(ticket.name)
                self._note_failure(ticket.call, f"could not be started: {error.strerror}.")

    def _start(self, ticket: _Ticket) -> None:
        call = ticket.call
        path = self._folder / ticket.name
        job = self._job_with_environment(call.job_id)
        if job is None:
            path.unlink(missing_ok=True)
            self._note_failure(call, "was not called, since the job has no record any more.")
            return
        variables = {
            "GIVEWAY_EVENT": call.event,
            "GIVEWAY_ATTEMPT": str(call.attempt),
            "GIVEWAY_JOB_NAME": job.name or "",
            "GIVEWAY_JOB_STATE": call.state,
            "GIVEWAY_EXIT_CODE": "" if call.exit_code is None else str(call.exit_code),
            "GIVEWAY_REASON": call.reason,
        }
        launch = {
            "command": job.launch["on_exit"] if call.is_on_exit else [job.launch["hook"]],
            "environment": hook_environment(self._home, job) | variables,
            "cgroup": self._limits.confine(ticket.name, devices=[]).group,
            "title": call.title,
            "time_limit": TIME_LIMIT,
            "ticket": str(path) if ticket.is_written else None,
        }
        self._running[ticket] = spawn_hook(self._home, job, self._files_of(call), launch)

    def _job_with_environment(self, job_id: str) -> JobRecord | None:
        job = self._store.job(job_id)
        if job and job.spec.sweep_id and (sweep := self._store.job(job.spec.sweep_id)):
            job.environment = sweep.environment
        return job

    def _collect(self, ticket: _Ticket, process: subprocess.Popen[bytes]) -> None:
        del self._running[ticket]
        self._limits.release(ticket.name)
        assert process.stdout
        with process.stdout:
            failure = process.stdout.read().decode().strip()
        if failure:
            self._note_failure(ticket.call, f"{failure}. See {self._files_of(ticket.call).hooks}")
        elif process.returncode:
            self._note_failure(ticket.call, "lost its supervisor, so its result is unknown.")

    def _note_failure(self, call: Call, failure: str) -> None:
        warning = f"{call.title} {failure}"
        log.warning("%s", warning)
        self._failures[call.user] = (self._now(), warning)

    def _files_of(self, call: Call) -> RunFiles:
        return RunFiles(str(self._home.run_folder(call.job_id, call.attempt)))
