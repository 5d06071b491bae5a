"""This module has an executor's calls, and the one thread that follows all of their jobs."""

import atexit
import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from giveway._protocol.errors import UserError
from giveway.jobs._errors import JobError
from giveway.jobs._future import Call
from giveway.jobs._scheduler import AWAY, Scheduler, remark

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_PAUSE_PER_SECOND_OF_ASKING = 5
"""This leaves a server most of its time for others, however many jobs are asked about."""
_JOBS_IN_A_REQUEST = 500


class CallQueue:
    """A CallQueue lets so many calls be jobs at once, and holds the rest back in their order.

    Its thread exists only while some call is not over.
    """

    def __init__(self, scheduler: Scheduler, at_once: int | None) -> None:
        self._scheduler = scheduler
        self._at_once = at_once or math.inf
        self._lock = threading.Lock()
        """This guards the fields below. No call's method runs under it, as those run callbacks."""
        self._held: deque[Call] = deque()
        self._active: list[Call] = []
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._is_idle = threading.Event()
        self._is_idle.set()

    def add(self, call: Call) -> None:
        """Take a call, and submit it at once if there is room. A refusal is raised."""
        with call.step:  # Or the thread might submit it first, and so be the one to be refused.
            try:
                if self._admit(call):
                    with contextlib.suppress(*AWAY):  # The thread tries again.
                        call.submit()
            except BaseException:
                call.cancel(even_if_started=True)  # The caller will never have its future.
                raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def cancel(self, *, even_if_started: bool) -> None:
        with self._lock:
            calls = [*self._active, *self._held]
        # The last go first, or each would start in the place of the one before.
        for call in reversed(calls):
            call.cancel(even_if_started=even_if_started)

    def wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("a future's callback cannot wait for its own executor")
        self._is_idle.wait()

    def interrupt(self) -> None:
        """Cancel everything, and wait for the jobs to end. After another Ctrl-C, nothing waits."""
        self.close()
        atexit.unregister(self._before_exit)
        self.cancel(even_if_started=True)
        self.wait()

    @contextlib.contextmanager
    def cancelling_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def _admit(self, call: Call) -> bool:
        """Add a call, and return whether it may be a job now."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            has_room = not self._held and len(self._active) < self._at_once
            (self._active if has_room else self._held).append(call)
            if self._thread is None:
                # It is a daemon so that `_before_exit`, which can act on Ctrl-C, does the waiting.
                self._thread = threading.Thread(target=self._run, name="giveway.jobs", daemon=True)
                self._is_idle.clear()
                atexit.register(self._before_exit)
                self._thread.start()
        return has_room

    def _before_exit(self) -> None:
        """Like any executor, this one finishes its calls before Python exits."""
        if not (self._thread and self._thread.is_alive()):
            return  # This is a forked child.
        # In a notebook or at a prompt, the last exception may be from hours ago.
        is_script = not hasattr(sys, "ps1")
        if is_script and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.interrupt()
        else:
            with self.cancelling_on_interrupt():
                self.wait()

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        was_away = False
        while calls := self._take_turns():
            try:
                self._for_each(calls, Call.submit)
                time.sleep(pause)
                asked_at = time.monotonic()
                self._refresh(calls)
                least_pause = _PAUSE_PER_SECOND_OF_ASKING * (time.monotonic() - asked_at)
                self._for_each(calls, Call.advance)
            except AWAY as error:
                # This machine's watch of a job says so itself.
                is_said = self._scheduler.is_local and any(call.tracked for call in calls)
                if not (was_away or is_said):
                    remark(f"the calls are kept until a server answers: {error}")
                was_away = True
                self._wait_for_scheduler(calls)
                continue
            was_away = False
            has_news = any(call.is_over for call in calls)
            pause = _SHORTEST_PAUSE if has_news else min(2 * pause, _LONGEST_PAUSE)
            pause = max(pause, least_pause)

    def _take_turns(self) -> list[Call]:
        """Put held calls in the places of those that are over. With none left, the thread ends."""
        with self._lock:
            self._active = [call for call in self._active if not call.is_over]
            while self._held and len(self._active) < self._at_once:
                if not (call := self._held.popleft()).is_over:
                    self._active.append(call)
            if not self._active:
                self._thread = None
                atexit.unregister(self._before_exit)
                self._is_idle.set()
            return list(self._active)

    def _refresh(self, calls: list[Call]) -> None:
        """Bring what is known of the calls' jobs up to date, with few requests."""
        jobs = {call.tracked.id: call.tracked for call in calls if call.tracked}
        ids = list(jobs)
        try:
            for start in range(0, len(ids), _JOBS_IN_A_REQUEST):
                listed = self._scheduler.backend.status(
                    job_ids=ids[start : start + _JOBS_IN_A_REQUEST]
                )
                for status in listed["jobs"]:
                    jobs[status["id"]].take(status)
        except AWAY:
            raise
        except UserError:
            # One job that has lost its record spoils the request for all, so each is asked alone.
            self._for_each(calls, Call.refresh)

    def _wait_for_scheduler(self, calls: list[Call]) -> None:
        """Pause. Watching a job meanwhile restarts a crashed server, as `giveway wait` would."""
        time.sleep(_LONGEST_PAUSE)
        live = [call for call in calls if call.tracked and not call.tracked.status["ended_at"]]
        with contextlib.suppress(*AWAY):
            self._for_each(live[:1], Call.refresh)

    @staticmethod
    def _for_each(calls: list[Call], step: Callable[[Call], None]) -> None:
        """Whatever goes wrong with one call goes to its future, so none is ever left hanging."""
        for call in calls:
            try:
                step(call)
            except AWAY:
                raise
            except UserError as error:
                call.fail(JobError(str(error)))
            except BaseException as error:
                call.fail(error)
