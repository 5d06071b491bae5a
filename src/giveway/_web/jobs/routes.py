"""This module answers requests for a page of the list of jobs, and for one job's story."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.status import StartEstimateStatus
from giveway._service.job_source import LIVE, WAITING, ListedJob
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report
from giveway._web.jobs.catalogue import MOST_ENDED, Catalogue, Edition
from giveway._web.jobs.listing import SORTS, STATES, Fold, Found, Search
from giveway._web.jobs.preemptions import introduction
from giveway._web.jobs.story import story_of

_ROWS_ON_A_PAGE = 50
_MOST_CHOICES = 2000
_MOST_WORDS = 12
_MOST_DIGITS = 12


class BadQuery(UserError):
    """An address asks for something that no list has."""


class _Page(NamedTuple):
    """This is one page of what a search has found."""

    found: Found
    number: int
    pages: int
    entries: list[ListedJob | Fold]
    outlooks: dict[str, StartEstimateStatus]
    choices: dict[str, list[str]]


class JobRoutes:
    """A request costs the scheduler's loop only the jobs that are on its page."""

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring
        self._source = monitoring.job_source
        self._catalogue = Catalogue(monitoring)

    def close(self) -> None:
        self._catalogue.close()

    async def one(self, query: Mapping[str, str]) -> Report:
        job_id = query.get("id", "")
        if not job_id.isprintable():
            raise BadQuery(f"{quoted(job_id)} is not a job's id.")
        submitted = _number(query, "submitted") if self._source.reuses_ids else None
        return await story_of(self._monitoring, self._catalogue, job_id, submitted)

    async def page(self, query: Mapping[str, str]) -> Report:
        search = self._search_in(query)
        unfolded = [search.sweep, *query.get("open", "").split(",")]
        number = _number(query, "page") or 1
        edition = await self._catalogue.edition()
        page = await asyncio.to_thread(_page_of, edition, search, unfolded, number)
        now = self._monitoring.clock.now()
        return {
            "now": now,
            "date": now + self._monitoring.clock.date_ahead(),
            "listed_at": edition.at,
            "estimated_at": edition.outlooks.at if edition.outlooks else None,
            "is_whole": edition.is_whole,
            "lasts": edition.lasts,
            "problem": edition.problem,
            "most_ended": MOST_ENDED,
            "counts": page.found.counts,
            "page": page.number,
            "pages": page.pages,
            "choices": page.choices,
            "rows": [self._row(entry, page.outlooks, unfolded) for entry in page.entries],
        }

    def _search_in(self, query: Mapping[str, str]) -> Search:
        words = query.get("q", "").casefold().split()
        if len(words) > _MOST_WORDS:
            raise BadQuery(f"A search has {_MOST_WORDS} words at most.")
        sort = query.get("sort") or "place"
        return Search(
            words=tuple(map(self._source.own_spelling, words)),
            user=query.get("user", ""),
            team=query.get("team", ""),
            tier=query.get("tier", ""),
            state=_one_of("state", query.get("state", ""), STATES),
            sweep=query.get("sweep", ""),
            sort=_one_of("sort", sort.removeprefix("-"), SORTS),
            descending=sort.startswith("-"),
        )

    def _row(
        self, entry: ListedJob | Fold, outlooks: dict[str, StartEstimateStatus], unfolded: list[str]
    ) -> Report:
        job = (entry.next_to_start or entry.representative) if isinstance(entry, Fold) else entry
        reason = job.reason
        if reason is None and job.state in LIVE and (details := self._source.find(job.id)):
            job, reason = details.job, details.idle or details.reason
        row = introduction(job, self._source.reuses_ids) | {
            "state": job.state,
            "since": job.since,
            "reason": reason,
            "sweep": job.sweep,
            "count": job.count,
            "outlook": outlooks.get(job.id) if job.state == WAITING else None,
        }
        if isinstance(entry, Fold):
            row |= {
                "id": entry.id,
                "submitted": None,
                "state": entry.representative.state,
                "since": entry.since,
                "tasks": entry.counts,
                "is_open": entry.id in unfolded,
            }
        return row


def _page_of(edition: Edition, search: Search, unfolded: list[str], number: int) -> _Page:
    """This runs in a thread. A page past the last gives the last, as the list may have shrunk."""
    found = edition.listing.find(search)
    entries = found.unfolded(unfolded)
    pages = max(1, -(-len(entries) // _ROWS_ON_A_PAGE))
    number = min(number, pages)
    entries = entries[(number - 1) * _ROWS_ON_A_PAGE : number * _ROWS_ON_A_PAGE]
    outlooks = {}
    for entry in entries:
        job = entry.next_to_start if isinstance(entry, Fold) else entry
        if job and edition.outlooks and job.id in edition.outlooks.places:
            outlooks[job.id] = edition.outlooks.report(job.id)
    choices = {key: names[:_MOST_CHOICES] for key, names in edition.listing.choices.items()}
    return _Page(found, number, pages, entries, outlooks, choices)


def _one_of(name: str, value: str, allowed: tuple[str, ...]) -> str:
    if value and value not in allowed:
        raise BadQuery(f"The {name} cannot be {quoted(value)}. It is one of: {', '.join(allowed)}.")
    return value


def _number(query: Mapping[str, str], name: str) -> int | None:
    text = query.get(name, "")
    if text and not (text.isascii() and text.isdecimal() and len(text) <= _MOST_DIGITS):
        raise BadQuery(f"'{name}' must be a whole number, and not {quoted(text)}.")
    return int(text) if text else None
