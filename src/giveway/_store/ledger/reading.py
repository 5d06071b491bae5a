"""This module reads totals and lists from the ledger."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from giveway._model.events import Hours
from giveway._model.resources import WHOLE
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import DecisionRow
from giveway._store.ledger.tables import USAGE_AMOUNTS, decisions, facts, runs, usage

_MAX_RECLAIMED_SECONDS = 86400
_HOUR = 3600


class Account(NamedTuple):
    """An account is the finest grouping by which usage is kept."""

    team: str
    user: str
    tier: str


@dataclass
class Totals:
    """These are the totals of one account over a period."""

    hours: dict[str, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """GPU-hours by kind, and then by model. The kinds are USAGE_AMOUNTS and "reclaimed"."""
    runs: int = 0
    waits: int = 0
    """How many of the runs have a known wait. `waited` is the sum of those waits."""
    waited: float = 0
    longest_wait: float = 0
    preemptions: int = 0
    reclaims: int = 0


def totals_by_account(
    ledger: Ledger, since: float, until: float, now: float
) -> dict[Account, Totals]:
    totals: dict[Account, Totals] = defaultdict(Totals)
    with ledger.reading() as connection:
        _add_usage(connection, totals, since, until)
        _add_starts(connection, totals, since, until)
        _add_endings(connection, totals, since, until)
        _add_reclaimed_hours(connection, totals, since, min(until, now))
    return dict(totals)


def _add_usage(
    connection: sa.Connection, totals: dict[Account, Totals], since: float, until: float
) -> None:
    keys = (usage.c.team, usage.c.user, usage.c.tier, usage.c.model)
    query = (
        sa.select(*keys, *(sa.func.sum(usage.c[name]) for name in USAGE_AMOUNTS))
        .where(usage.c.at >= since, usage.c.at < until)
        .group_by(*keys)
    )
    for team, user, tier, model, *amounts in connection.execute(query):
        hours = totals[Account(team, user, tier)].hours
        for name, seconds in zip(USAGE_AMOUNTS, amounts, strict=True):
            hours[name][model] += seconds / _HOUR


def _add_starts(
    connection: sa.Connection, totals: dict[Account, Totals], since: float, until: float
) -> None:
    keys = (runs.c.team, runs.c.user, runs.c.tier)
    wait = runs.c.waited
    query = (
        sa.select(*keys, sa.func.count(), sa.func.count(wait), sa.func.sum(wait), sa.func.max(wait))
        .where(runs.c.started_at >= since, runs.c.started_at < until)
        .group_by(*keys)
    )
    for team, user, tier, starts, waits, waited, longest_wait in connection.execute(query):
        total = totals[Account(team, user, tier)]
        total.runs = starts
        total.waits = waits
        total.waited = waited or 0
        total.longest_wait = longest_wait or 0


def _add_endings(
    connection: sa.Connection, totals: dict[Account, Totals], since: float, until: float
) -> None:
    keys = (runs.c.team, runs.c.user, runs.c.tier, runs.c.ending)
    query = (
        sa.select(*keys, sa.func.count())
        .where(runs.c.ended_at >= since, runs.c.ended_at < until)
        .group_by(*keys)
    )
    for team, user, tier, ending, count in connection.execute(query):
        if ending == "preempted":
            totals[Account(team, user, tier)].preemptions = count
        elif ending == "reclaimed":
            totals[Account(team, user, tier)].reclaims = count


def _add_reclaimed_hours(
    connection: sa.Connection, totals: dict[Account, Totals], since: float, until: float
) -> None:
    """Assume that a reclaimed run would have idled for as long again, or until it was replaced."""
    later = runs.alias()
    replaced_at = sa.select(sa.func.min(later.c.started_at)).where(
        later.c.kin == runs.c.kin,
        later.c.source == runs.c.source,
        later.c.key != runs.c.key,
        later.c.started_at >= runs.c.ended_at,
    )
    reclaimed = sa.select(runs, replaced_at.scalar_subquery().label("replaced_at")).where(
        runs.c.ending == "reclaimed",
        runs.c.ended_at >= since - _MAX_RECLAIMED_SECONDS,
        runs.c.ended_at < until,
    )
    for run in connection.execute(reclaimed):
        idle_until = run.ended_at + min(run.idle, _MAX_RECLAIMED_SECONDS)
        seconds = min(idle_until, run.replaced_at or until, until) - max(run.ended_at, since)
        if seconds > 0:
            hours = totals[Account(run.team, run.user, run.tier)].hours["reclaimed"]
            for model, gpus in run.gpus.items():
                hours[model] += seconds * gpus / WHOLE / _HOUR


def runs_since(ledger: Ledger, since: float) -> Iterator[sa.Row[Any]]:
    """Yield the runs that had not ended by `since`, in order of their start."""
    query = (
        sa.select(runs).where(runs.c.counted_until >= since).order_by(runs.c.started_at, runs.c.key)
    )
    with ledger.reading() as connection:
        yield from connection.execution_options(yield_per=10_000).execute(query)


def hours_held(ledger: Ledger, since: float) -> Hours:
    keys = (usage.c.team, usage.c.model)
    query = sa.select(*keys, sa.func.sum(usage.c.held)).where(usage.c.at >= since).group_by(*keys)
    hours = Hours()
    with ledger.reading() as connection:
        for team, model, seconds in connection.execute(query):
            hours.setdefault(team, {})[model] = seconds / _HOUR
    return hours


def seconds_by_quarter(ledger: Ledger, since: float) -> list[tuple[int, float, float, float]]:
    """Return the start of each quarter of an hour, with its GPU-seconds held, measured and used."""
    amounts = (sa.func.sum(usage.c[name]) for name in ("held", "measured", "used"))
    query = sa.select(usage.c.at, *amounts).where(usage.c.at >= since).group_by(usage.c.at)
    with ledger.reading() as connection:
        return [tuple(row) for row in connection.execute(query.order_by(usage.c.at))]


def latest_notices(ledger: Ledger, since: float, limit: int) -> list[DecisionRow]:
    """Return the decisions that gave a job notice, newest first."""
    query = (
        sa.select(*(decisions.c[name] for name in DecisionRow.__struct_fields__))
        .where(decisions.c.at >= since, decisions.c.action == "notice")
        .order_by(decisions.c.at.desc())
        .limit(limit)
    )
    with ledger.reading() as connection:
        return [DecisionRow(*row) for row in connection.execute(query)]


def get_value(ledger: Ledger, name: str) -> Any:
    """Return the value that is stored under a key, or None."""
    with ledger.reading() as connection:
        return connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))
