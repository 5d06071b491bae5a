"""This module keeps a copy of all jobs, with their places, for as long as pages ask for it.

However many pages are open, the scheduler's jobs are read once for them all, a few at a time.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

from giveway._protocol.errors import UserError
from giveway._protocol.status import StartEstimateStatus
from giveway._service.job_source import WAITING, ListedJob, Outlooks
from giveway._service.monitoring import Monitoring
from giveway._service.start_estimates import StartEstimates, estimate_starts, start_estimate_report
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.job_history import PastRun, runs_ended_since
from giveway._store.ledger.rows import EXTERNAL_TIER, Ending, Run
from giveway._web.jobs.attempts import attempts_in
from giveway._web.jobs.listing import Listing
from giveway._web.jobs.paced import Paced

T = TypeVar("T")

RECENT = 7 * 86400
MOST_ENDED = 10_000

_READ_AT_ONCE = 1000
_WAIT_FOR_A_COPY = 0.03
_WAIT_FOR_THE_REST = 0.3
_FEW_JOBS = 2000
"""With more, places and ended jobs take too long to be waited for. A later answer has them."""
_LEDGER_ANSWERS_WITHIN = 3.0
_SLOW_LEDGER_TOLD_AFTER = 15.0
_ENDING_NOTICED_WITHIN = 60.0
"""A driver that polls, as Slurm's does, learns of an ending some time after it."""
_NO_OUTLOOKS = Outlooks(0, {}, lambda job_id: {"place": None, "waiting": 0, "start_at": None})


class LedgerIsSlow(UserError):
    """The ledger has not failed, but has other work to do first."""


class _Current(NamedTuple):
    """This is the jobs that had not ended at one moment."""

    at: float
    jobs: list[ListedJob]
    just_ended: list[ListedJob]
    """The jobs that ended too recently to be surely in the last `_Ended`, the latest first."""


class _Ended(NamedTuple):
    """This is the jobs that have ended, the latest first, or why they could not be read."""

    whole_until: float
    """It may lack those that ended after this moment."""
    jobs: list[ListedJob]
    problem: str | None = None
    failing_since: float | None = None
    """When a reading first failed, if none has succeeded since."""


class Edition(NamedTuple):
    """An edition is what one request reads. Its parts may be of different moments."""

    at: float
    listing: Listing
    outlooks: Outlooks | None
    is_whole: bool
    """False while the places or the ended jobs are being read for the first time."""
    problem: str | None
    lasts: float
    """The seconds from one copy of the jobs to the next."""


class Catalogue:
    """The catalogue joins the current jobs, the ended ones and the places, each at its own pace."""

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring
        self._source = monitoring.job_source
        # A copy costs more than its making, since every open page's search is then done again.
        self._current = Paced(self._read_current, times=100, longest_pause=30, on_drop=self._forget)
        self._ended = Paced(self._read_ended, times=200, longest_pause=120)
        self._outlooks = Paced(self._estimate, times=40, longest_pause=90)
        self._joined: tuple[object, object, asyncio.Future[Listing]] | None = None
        """The latest listing's key, its parts (so that their ids stay unique), and the listing."""

    def close(self) -> None:
        for paced in (self._current, self._ended, self._outlooks):
            paced.close()

    async def edition(self) -> Edition:
        is_first = self._current.last is None
        current = await self._current.get_surely(_WAIT_FOR_A_COPY)
        are_few = len(current.jobs) < _FEW_JOBS
        if is_first and not are_few:
            # To begin reading these now would slow the first view. The next request does that.
            ended, outlooks = self._ended.last, self._outlooks.last
        else:
            within = _WAIT_FOR_THE_REST if are_few else 0
            reading = self._ended.get(within), self._outlooks.get(within)
            ended, outlooks = await asyncio.gather(*reading)
        parts = (current, ended, outlooks)
        # A long listing is costly, so it is made again only for the first reading of ended jobs.
        has_ended_jobs = bool(ended and ended.jobs)
        identities = id(current), id(outlooks), id(ended) if are_few else has_ended_jobs
        if self._joined is None or self._joined[0] != identities:
            listing = asyncio.ensure_future(asyncio.to_thread(self._join, *parts))
            self._joined = identities, parts, listing
        return Edition(
            current.at,
            await asyncio.shield(self._joined[2]),
            outlooks,
            is_whole=ended is not None and outlooks is not None,
            problem=ended.problem if ended else None,
            lasts=self._current.pause,
        )

    async def outlooks(self) -> Outlooks | None:
        return await self._outlooks.get(_WAIT_FOR_THE_REST)

    def _forget(self) -> None:
        self._joined = None

    def _join(self, current: _Current, ended: _Ended | None, outlooks: Outlooks | None) -> Listing:
        # A job may have ended several times, and may run again. The latest word on it counts.
        past = [*current.just_ended, *(ended.jobs if ended else ())]
        latest: dict[object, ListedJob] = {}
        for job in past:
            latest.setdefault(self._identity(job), job)
        past_ids = {job.id for job in past}
        for job in current.jobs:
            if job.id in past_ids:
                latest.pop(self._identity(job), None)
        jobs = [*current.jobs, *islice(latest.values(), MOST_ENDED)]
        return Listing(jobs, (outlooks or _NO_OUTLOOKS).places, self._monitoring.engine.policy)

    def _identity(self, job: ListedJob) -> object:
        return (job.id, job.submitted_at) if self._source.reuses_ids else job.id

    async def _read_current(self) -> _Current:
        """The ended jobs are read last, so that one which ends meanwhile is not missed."""
        now = self._monitoring.clock.now()
        ended = self._ended.last
        since = ended.whole_until if ended else self._recorded_until()
        jobs = await _read(self._source.current())
        if stored := self._source.ended(since):
            return _Current(now, jobs, await _read(islice(stored, MOST_ENDED)))
        # The ledger is a second behind or more, and may be out of reach.
        endings = list(self._monitoring.ledger_writer.meter.latest_endings.values())
        return _Current(now, jobs, await asyncio.to_thread(_ended_since, since, endings))

    async def _read_ended(self) -> _Ended:
        since = self._monitoring.clock.now() - RECENT
        whole_until = self._recorded_until()
        try:
            if stored := self._source.ended(since):
                jobs = await _read(islice(stored, MOST_ENDED))
            else:
                jobs = await ask_ledger(self._monitoring, partial(self._in_ledger, since))
        except UserError as error:
            return self._ended_despite(error, since)
        return _Ended(whole_until, jobs)

    def _ended_despite(self, error: UserError, since: float) -> _Ended:
        """Keep the jobs that were last read. A ledger that is slow for a moment is no problem."""
        now = self._monitoring.clock.now()
        problem = f"Jobs that ended a while ago may not be listed: {error}"
        last = self._ended.last
        if last is None:
            return _Ended(since, [], problem, now)
        failing_since = last.failing_since or now
        is_passing = now - failing_since < _SLOW_LEDGER_TOLD_AFTER
        if isinstance(error, LedgerIsSlow) and is_passing:
            return last._replace(failing_since=failing_since)
        return last._replace(problem=problem, failing_since=failing_since)

    def _recorded_until(self) -> float:
        """Return the time up to which the record is sure to have every job that has ended."""
        written_at = self._monitoring.ledger_writer.written_at or self._monitoring.clock.now()
        return written_at - _ENDING_NOTICED_WITHIN

    def _in_ledger(self, since: float, ledger: Ledger) -> list[ListedJob]:
        return _listed(runs_ended_since(ledger, self._monitoring.source, since, MOST_ENDED))

    async def _estimate(self) -> Outlooks:
        if read_outlooks := self._source.other_outlooks():
            return await asyncio.to_thread(read_outlooks)
        monitoring = self._monitoring
        current = await self._current.get_surely(_WAIT_FOR_A_COPY)
        waiting = [job.id for job in current.jobs if job.state == WAITING and job.count == 1]
        now = monitoring.clock.now()
        if not waiting:
            return _NO_OUTLOOKS._replace(at=now)
        past_waits = monitoring.ledger_writer.recent_waits
        made = await estimate_starts(monitoring.engine, now, waiting, (), past_waits)
        return Outlooks(now, made.places, partial(_report, made))


def _listed(runs: Iterable[PastRun]) -> list[ListedJob]:
    jobs = [attempt.as_listed() for attempt in attempts_in(runs)]
    return sorted(jobs, key=attrgetter("since"), reverse=True)


def _ended_since(since: float, endings: list[tuple[Run, float, Ending]]) -> list[ListedJob]:
    """A gang's state is that of all its pods, some of which may have ended earlier."""
    job_ids = {run.job for run, at, _ in endings if at >= since and run.tier != EXTERNAL_TIER}
    return _listed(PastRun.of(*each) for each in endings if each[0].job in job_ids)


def _report(made: StartEstimates, job_id: str) -> StartEstimateStatus:
    if job_id not in made.estimates:
        made = made._replace(estimates={job_id: made.estimate_another(job_id)})
    return start_estimate_report(made, job_id)


async def _read(unread: Iterator[ListedJob]) -> list[ListedJob]:
    jobs: list[ListedJob] = []
    while some := list(islice(unread, _READ_AT_ONCE)):
        jobs += some
        await asyncio.sleep(0)
    return jobs


async def ask_ledger(monitoring: Monitoring, query: Callable[[Ledger], T]) -> T:
    """Raises UserError soon if the ledger is out of reach, so that a page can do without it."""
    writer = monitoring.ledger_writer
    writer.require_open()
    try:
        return await asyncio.wait_for(writer.ask(query), _LEDGER_ANSWERS_WITHIN)
    except TimeoutError:
        raise LedgerIsSlow("the ledger is slow to answer.") from None
