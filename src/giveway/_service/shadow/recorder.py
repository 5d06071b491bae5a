"""This module turns the verdicts that hold at each moment into spans of time in the ledger.

Time is counted only between two looks that both found a verdict. So a job is credited only while it
has its GPUs in the engine, which gives no GPU to two jobs, and nothing is counted while the server
is down, asleep or cut off from the cluster.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import asdict, replace

from giveway._protocol.errors import UserError
from giveway._service.monitoring import Monitoring
from giveway._store.ledger import writing
from giveway._store.ledger.rows import Verdict, VerdictKind, VerdictSpan, Watch

log = logging.getLogger(__name__)

SHORTEST_DIFFERENCE = 5.0
"""A start or a stop that differs from the real one by fewer seconds is only a race between two."""

_LOOK_EVERY = 1.0
_PAUSE_PER_SECOND_OF_WORK = 10
_WRITE_EVERY = 3.0
_LONGEST_HITCH = 30.0
_LAST_WRITE_TIMEOUT = 4.0
_MAX_BUFFERED = 200_000
_RACES = (VerdictKind.SOONER, VerdictKind.GAVE_WAY)

_Identity = tuple[str, str, str, frozenset[tuple[str, int]]]


class ShadowRecorder:
    """This keeps the spans of one server, until the ledger has them."""

    def __init__(
        self,
        monitoring: Monitoring,
        source: str,
        title: str,
        verdicts: Callable[[float], Iterable[Verdict] | None],
        *,
        judges_order: bool,
    ) -> None:
        """`verdicts` takes the time, and returns None while the cluster cannot be seen."""
        self._monitoring = monitoring
        self._verdicts = verdicts
        self._source = source
        self._title = title
        self._judges_order = judges_order
        self._server = os.urandom(8).hex()
        self._serial = 0
        self._pause = _LOOK_EVERY
        self._watch: Watch | None = None
        self._open: dict[_Identity, VerdictSpan] = {}
        self._unwritten_watches: dict[str, Watch] = {}
        self._unwritten_spans: dict[str, VerdictSpan] = {}
        self.problem: str | None = None

    async def run(self) -> None:
        await asyncio.gather(self._look_forever(), self._write_forever())

    async def _look_forever(self) -> None:
        while True:
            began = time.monotonic()
            self.look(self._monitoring.clock.now())
            self._pause = max(_LOOK_EVERY, (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK)
            await asyncio.sleep(self._pause)

    async def _write_forever(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_EVERY)
            await self.write()

    def look(self, now: float) -> None:
        """Extend the watch to now, and with it each verdict that still holds."""
        # With no room to keep verdicts, it is more honest not to have watched.
        has_room = len(self._unwritten_spans) < _MAX_BUFFERED
        verdicts = self._verdicts(now) if has_room else None
        watch = self._watch
        if verdicts is None or not watch or now - watch.until > self._pause + _LONGEST_HITCH:
            self._watch = None
            self._open = {}
        if verdicts is not None:
            self._extend_watch(now)
            self._extend_spans(verdicts, now)
        gpus = Counter[str]()
        for span in self._open.values():
            gpus[span.kind] += sum(span.gpus.values())
        self._monitoring.gpus_under_verdict = gpus

    def _extend_watch(self, now: float) -> None:
        measures_use = self._monitoring.is_measuring
        watch = self._watch
        if watch is None or watch.measures_use != measures_use:
            watch = Watch(
                key=self._new_key(),
                source=self._source,
                server=self._server,
                title=self._title,
                judges_order=self._judges_order,
                measures_use=measures_use,
                since=watch.until if watch else now,
                until=now,
            )
        self._watch = self._unwritten_watches[watch.key] = replace(watch, until=now)

    def _extend_spans(self, verdicts: Iterable[Verdict], now: float) -> None:
        was_open, self._open = self._open, {}
        for verdict in verdicts:
            identity = verdict.kind, verdict.subject, verdict.cause, frozenset(verdict.gpus.items())
            if span := was_open.get(identity):
                span = replace(span, until=now)
            else:
                span = VerdictSpan(
                    **asdict(verdict),
                    key=self._new_key(),
                    source=self._source,
                    server=self._server,
                    since=now,
                    until=now,
                )
            self._open[identity] = span
            if span.kind not in _RACES or now - span.since >= SHORTEST_DIFFERENCE:
                self._unwritten_spans[span.key] = span

    def _new_key(self) -> str:
        self._serial += 1
        return f"{self._server} {self._serial}"

    async def write(self) -> None:
        """Write what has changed. If that fails, it is kept, and `problem` says why."""
        watches, spans = dict(self._unwritten_watches), dict(self._unwritten_spans)
        if not watches:
            return
        write = partial(writing.write_shadow, watches=[*watches.values()], spans=[*spans.values()])
        try:
            await self._monitoring.ledger_writer.ask(write)
        except UserError as error:
            if not self.problem:
                log.warning("%s", error)
            self.problem = f"{str(error).rstrip('.')}. The verdicts are kept in memory meanwhile."
            return
        self.problem = None
        # Some have grown meanwhile.
        self._unwritten_watches = {
            key: each for key, each in self._unwritten_watches.items() if each != watches.get(key)
        }
        self._unwritten_spans = {
            key: each for key, each in self._unwritten_spans.items() if each != spans.get(key)
        }

    async def write_the_last(self) -> None:
        """Take a last look and write it, unless that takes too long."""
        self.look(self._monitoring.clock.now())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.write(), _LAST_WRITE_TIMEOUT)
