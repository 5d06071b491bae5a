"""This module keeps the server's time steady across restarts, even if the date is set meanwhile.

Jobs have ages and time limits. A jump in the date would use them up, or make them negative.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from giveway._protocol.run_files import RunFiles, boot_id, read_json
from giveway._protocol.units import show_duration
from giveway._service.clock import Clock
from giveway._store.job_store import JobStore
from giveway._store.records import KeyValue

_CLOCK_KEY = "clock"
_WARN_OF_DRIFT_OVER = 60.0


class PersistentClock(Clock):
    """This clock carries on from the last server's, if that left any job waiting or running."""

    def __init__(self, store: JobStore) -> None:
        super().__init__()
        self._boot_id = boot_id()
        saved = store.value_of(_CLOCK_KEY) if store.has_live_jobs() else None
        self._last_saved_at: float = saved["now"] if saved else 0.0
        """The last moment at which the previous server is known to have run."""
        if saved and saved["boot"] == self._boot_id:
            self.booted_at = saved["booted_at"]
        else:
            # After a reboot there is only the date to go by, but time must not run backwards.
            self.booted_at += max(0.0, self._last_saved_at - self.now())
        self._server_started_at = self.now()

    def to_record(self) -> KeyValue:
        state = {"boot": self._boot_id, "booted_at": self.booted_at, "now": self.now()}
        return KeyValue(_CLOCK_KEY, state)

    def end_of_run(self, files: RunFiles) -> float:
        """Return when a run that has gone ended. Time while the machine was off does not count."""
        now = self.now()
        started = read_json(files.started) or {}
        ended = read_json(files.ended) or {}
        if started.get("boot", self._boot_id) == self._boot_id:
            uptime = ended.get("uptime")
            ended_at = self.booted_at + uptime if isinstance(uptime, float) else now
            # While a server is up, a run holds its GPUs until that server hears of its end.
            return ended_at if ended_at < self._server_started_at else now

        date = ended.get("at")
        if isinstance(date, float):
            return min(date, now)
        last_sign_of_life = self._last_saved_at
        with contextlib.suppress(OSError):
            last_sign_of_life = max(last_sign_of_life, os.path.getmtime(files.output))
        return min(last_sign_of_life, now)

    def problems(self) -> Iterator[str]:
        drift = time.time() - self.now()
        if abs(drift) > _WARN_OF_DRIFT_OVER:
            direction = "forward" if drift > 0 else "back"
            yield (
                f"the date was set {show_duration(abs(drift))} {direction}. Deadlines, "
                "reservations and drains follow the new date. Time limits, graces and the ledger "
                "keep to the old one, until the server is restarted with no job waiting or running."
            )
