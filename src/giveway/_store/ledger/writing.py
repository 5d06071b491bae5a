"""Writing to the ledger. To write a batch again, or one that overlaps it, changes nothing."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace
from sqlalchemy.dialects import postgresql, sqlite

from giveway._model.resources import WHOLE
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import UNSEEN, Batch, UsageInterval
from giveway._store.ledger.tables import QUARTER, decisions, facts, runs, usage

_AMOUNTS = ("held", "borrowed", "measured", "used", "redone")
_CHANGING = ("source", "tier", "counted_until", "ended_at", "ending", "reason", "redone", "idle")
_KEYS_IN_A_QUERY = 500

_Row = TypeVar("_Row", bound=msgspec.Struct)
_Sums = dict[tuple[int, str, str, str, str], list[float]]


def _insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return (
        postgresql.insert(table)
        if connection.dialect.name == "postgresql"
        else sqlite.insert(table)
    )


def _storable(row: _Row) -> _Row:
    """Text that a database refuses would fail its batch at every try, and so all that follows."""
    odd = {
        name: "".join(c if c.isprintable() else "?" for c in value)
        for name, value in msgspec.structs.asdict(row).items()
        if isinstance(value, str) and not value.isprintable()
    }
    return replace(row, **odd) if odd else row


def write(ledger: Ledger, batch: Batch) -> None:
    stretches = [
        replace(each, run=_storable(each.run), ending=each.ending and _storable(each.ending))
        for each in batch.intervals
    ]
    batch = replace(batch, intervals=stretches, decisions=[*map(_storable, batch.decisions)])
    with ledger.writing() as connection:
        _write_runs(connection, batch)
        if batch.decisions:
            rows = [msgspec.structs.asdict(each) for each in batch.decisions]
            for row in rows:
                named = f"{row['job']} {row['at']!r} {row['action']} {row['kind']}"
                row |= {
                    "key": hashlib.sha256(named.encode()).hexdigest()[:24],
                    "source": batch.source,
                }
            connection.execute(_insert(connection, decisions).on_conflict_do_nothing(), rows)
        for name, value in batch.facts.items():
            insert = _insert(connection, facts).values(name=name, value=value)
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=["name"], set_={"value": insert.excluded.value}
                )
            )


def is_first_to_say(ledger: Ledger, name: str) -> bool:
    """True once for each name, whichever scheduler asks."""
    with ledger.writing() as connection:
        mark = os.urandom(8).hex()
        return bool(_first_value(connection, name, mark) == mark)


def _first_value(connection: sa.Connection, name: str, value: object) -> Any:
    insert = _insert(connection, facts).values(name=name, value=value)
    connection.execute(insert.on_conflict_do_nothing())
    return connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))


def _write_runs(connection: sa.Connection, batch: Batch) -> None:
    # The first is later only if the date was wrong then.
    began = min(_first_value(connection, f"began {batch.source}", batch.began), batch.began)
    # Keys leave the source out, so a machine that is renamed does not count its last runs again.
    stretches = {stretch.run.key: stretch for stretch in batch.intervals}
    keys, known = list(stretches), dict[str, Any]()
    for first in range(0, len(keys), _KEYS_IN_A_QUERY):
        query = sa.select(runs.c.key, runs.c.counted_until, runs.c.ending)
        query = query.where(runs.c.key.in_(keys[first : first + _KEYS_IN_A_QUERY]))
        known |= {row[0]: row[1:] for row in connection.execute(query)}
    rows, sums = [], defaultdict[Any, list[float]](lambda: [0.0] * len(_AMOUNTS))
    for key, stretch in stretches.items():
        counted, ended = known.get(key) or (max(stretch.run.started_at, began), None)
        if ended in (None, UNSEEN):
            _add(sums, stretch, counted)
            rows.append(_row_of(stretch, counted) | {"key": key, "source": batch.source})
    if rows:
        insert = _insert(connection, runs)
        changes = {name: insert.excluded[name] for name in _CHANGING}
        connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_=changes), rows)
    if sums:
        insert, names = _insert(connection, usage), [column.name for column in usage.primary_key]
        more = {name: usage.c[name] + insert.excluded[name] for name in _AMOUNTS}
        connection.execute(
            insert.on_conflict_do_update(index_elements=names, set_=more),
            [dict(zip((*names, *_AMOUNTS), (*k, *v), strict=True)) for k, v in sums.items()],
        )
    if batch.is_complete:
        is_open = (runs.c.source == batch.source) & runs.c.ended_at.is_(None)
        gone = set(connection.scalars(sa.select(runs.c.key).where(is_open))) - stretches.keys()
        closing = {"ended_at": runs.c.counted_until, "ending": UNSEEN}
        for key in gone:
            connection.execute(runs.update().where(runs.c.key == key).values(closing))


def _row_of(stretch: UsageInterval, counted: float) -> dict[str, Any]:
    ending = stretch.ending
    return msgspec.structs.asdict(stretch.run) | {
        "counted_until": max(counted, stretch.until),
        "ended_at": ending and stretch.until,
        "ending": ending and ending.kind,
        "reason": ending and ending.reason,
        "redone": ending.redone if ending else 0,
        "idle": ending.idle if ending else 0,
    }


def _add(sums: _Sums, stretch: UsageInterval, counted: float) -> None:
    """Time that no scheduler watched was held all the same, but is not measured."""
    run, watched = stretch.run, stretch.until - stretch.since
    borrowed, measured, used = (
        seconds / watched if watched > 0 else 0.0
        for seconds in (stretch.borrowed, stretch.measured, stretch.used)
    )
    measured, used = (part / max(measured, 1) for part in (measured, used))
    pieces = [
        (at, (held, held * borrowed, seen * measured, seen * used, 0.0))
        for at, held, seen in _quarters(counted, stretch.since, stretch.until)
    ]
    if stretch.ending and stretch.ending.redone:
        pieces.append((_quarter_of(stretch.until), (0, 0, 0, 0, stretch.ending.redone)))
    for model, gpus in run.gpus.items():
        for at, seconds in pieces if gpus else ():
            total = sums[at, run.team, run.user, run.tier, model]
            for number, amount in enumerate(seconds):
                total[number] += amount * gpus / WHOLE


def _quarter_of(moment: float) -> int:
    return int(moment // QUARTER) * QUARTER


def _quarters(since: float, seen_from: float, until: float) -> Iterator[tuple[int, float, float]]:
    """Each with its seconds between the two, and those of them that were seen."""
    while since < until:
        at = _quarter_of(since)
        end = min(at + QUARTER, until)
        yield at, end - since, max(0.0, end - max(since, seen_from))
        since = end
