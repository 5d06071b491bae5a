"""Keeping one line of time through restarts, though the date may have been set meanwhile."""

import contextlib
import os
import time
from collections.abc import Iterator

from giveway._protocol.run_files import RunFiles, boot_id, read_json
from giveway._protocol.units import show_duration
from giveway._service.clock import Clock
from giveway._store.job_store import JobStore
from giveway._store.records import KeyValue

_CLOCK = "clock"
_WORTH_SAYING = 60.0


class Timekeeper:
    def __init__(self, store: JobStore) -> None:
        self.clock, self._boot = Clock(), boot_id()
        last = store.fact(_CLOCK) if store.has_live_jobs() else None
        self._last_seen: float = last["now"] if last else 0.0
        # Jobs have ages and time limits, which a leap would spend, or make negative.
        if last and last["boot"] == self._boot:
            self.clock.booted_at = last["booted_at"]
        else:
            self.clock.booted_at += max(0.0, self._last_seen - self.clock.now())
        self._began = self.clock.now()

    def fact(self) -> KeyValue:
        clock = self.clock
        return KeyValue(
            _CLOCK, {"boot": self._boot, "booted_at": clock.booted_at, "now": clock.now()}
        )

    def end_of(self, files: RunFiles) -> float:
        """When a run that is gone ended. Time for which the machine was off is not its own."""
        now, ended = self.clock.now(), read_json(files.ended) or {}
        if (read_json(files.started) or {}).get("boot", self._boot) == self._boot:
            since_boot = ended.get("uptime")
            at = self.clock.booted_at + since_boot if isinstance(since_boot, float) else now
            # While a server watches, a run holds its cards, and is counted, until it is heard of.
            return at if at < self._began else now
        if isinstance(dated := ended.get("at"), float):
            return min(dated, now)
        last_sign_of_life = self._last_seen
        with contextlib.suppress(OSError):
            last_sign_of_life = max(last_sign_of_life, os.path.getmtime(files.output))
        return min(last_sign_of_life, now)

    def problems(self) -> Iterator[str]:
        ahead = time.time() - self.clock.now()
        if abs(ahead) > _WORTH_SAYING:
            yield (
                f"the date was set {show_duration(abs(ahead))} {'on' if ahead > 0 else 'back'}. "
                "Giveway keeps its own time until a server starts with no job waiting or running."
            )
