"""Sums and lists from the ledger."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from giveway._model.events import Hours
from giveway._model.resources import WHOLE
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import DecisionRow
from giveway._store.ledger.tables import decisions, facts, runs, usage

LONGEST_SAVING = 86400
_HOUR = 3600

Owner = tuple[str, str, str]
"""A team, a user and a tier."""


@dataclass
class Sums:
    """`hours` are GPU-hours, by what they were and then by model."""

    hours: dict[str, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    runs: int = 0
    waits: int = 0
    waited: float = 0
    longest_wait: float = 0
    preemptions: int = 0
    reclaims: int = 0


def sums(ledger: Ledger, since: float, until: float, now: float) -> dict[Owner, Sums]:
    found: dict[Owner, Sums] = defaultdict(Sums)
    amounts = ("held", "borrowed", "measured", "used", "redone")
    keys = (usage.c.team, usage.c.user, usage.c.tier, usage.c.model)
    used = sa.select(*keys, *(sa.func.sum(usage.c[name]) for name in amounts))
    used = used.where(usage.c.at >= since, usage.c.at < until).group_by(*keys)
    owner, waited = (runs.c.team, runs.c.user, runs.c.tier), runs.c.waited
    count = sa.func.count
    started = sa.select(*owner, count(), count(waited), sa.func.sum(waited), sa.func.max(waited))
    started = started.where(runs.c.started_at >= since, runs.c.started_at < until).group_by(*owner)
    stopped = sa.select(*owner, runs.c.ending, count()).group_by(*owner, runs.c.ending)
    stopped = stopped.where(runs.c.ended_at >= since, runs.c.ended_at < until)
    with ledger.reading() as connection:
        for team, user, tier, model, *seconds in connection.execute(used):
            for name, amount in zip(amounts, seconds, strict=True):
                found[team, user, tier].hours[name][model] += amount / _HOUR
        for team, user, tier, *figures in connection.execute(started):
            own = found[team, user, tier]
            own.runs, own.waits, own.waited, own.longest_wait = (each or 0 for each in figures)
        for team, user, tier, ending, times in connection.execute(stopped):
            if ending == "preempted":
                found[team, user, tier].preemptions = times
            elif ending == "reclaimed":
                found[team, user, tier].reclaims = times
        _add_savings(connection, found, since, min(until, now))
    return dict(found)


def _add_savings(
    connection: sa.Connection, found: dict[Owner, Sums], since: float, until: float
) -> None:
    """A reclaimed run is taken to have stayed idle for as long again, or until its kin returned."""
    later = runs.alias()
    came_back = sa.select(sa.func.min(later.c.started_at)).where(
        later.c.kin == runs.c.kin,
        later.c.source == runs.c.source,
        later.c.key != runs.c.key,
        later.c.started_at >= runs.c.ended_at,
    )
    reclaimed = sa.select(runs, came_back.scalar_subquery().label("came_back")).where(
        runs.c.ending == "reclaimed",
        runs.c.ended_at >= since - LONGEST_SAVING,
        runs.c.ended_at < until,
    )
    for run in connection.execute(reclaimed):
        end = min(run.ended_at + min(run.idle, LONGEST_SAVING), run.came_back or until, until)
        if (seconds := end - max(run.ended_at, since)) > 0:
            hours = found[run.team, run.user, run.tier].hours["reclaimed"]
            for model, gpus in run.gpus.items():
                hours[model] += seconds * gpus / WHOLE / _HOUR


def runs_since(ledger: Ledger, since: float) -> Iterator[sa.Row[Any]]:
    """Those that were still going then, in order of their start."""
    query = sa.select(runs).where(runs.c.counted_until >= since)
    with ledger.reading() as connection:
        in_order = query.order_by(runs.c.started_at, runs.c.key)
        yield from connection.execution_options(yield_per=10_000).execute(in_order)


def hours_held(ledger: Ledger, since: float) -> Hours:
    keys, hours = (usage.c.team, usage.c.model), Hours()
    query = sa.select(*keys, sa.func.sum(usage.c.held)).where(usage.c.at >= since).group_by(*keys)
    with ledger.reading() as connection:
        for team, model, seconds in connection.execute(query):
            hours.setdefault(team, {})[model] = seconds / _HOUR
    return hours


def seconds_by_quarter(ledger: Ledger, since: float) -> list[tuple[int, float, float, float]]:
    """GPU-seconds held, measured and used."""
    amounts = (sa.func.sum(usage.c[name]) for name in ("held", "measured", "used"))
    query = sa.select(usage.c.at, *amounts).where(usage.c.at >= since).group_by(usage.c.at)
    with ledger.reading() as connection:
        return [tuple(row) for row in connection.execute(query.order_by(usage.c.at))]


def latest_notices(ledger: Ledger, since: float, most: int) -> list[DecisionRow]:
    query = sa.select(*(decisions.c[name] for name in DecisionRow.__struct_fields__))
    query = query.where(decisions.c.at >= since, decisions.c.action == "notice")
    with ledger.reading() as connection:
        rows = connection.execute(query.order_by(decisions.c.at.desc()).limit(most))
        return [DecisionRow(*row) for row in rows]


def fact(ledger: Ledger, name: str) -> Any:
    with ledger.reading() as connection:
        return connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))
