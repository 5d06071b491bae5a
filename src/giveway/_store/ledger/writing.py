"""This module writes to the ledger. A batch that repeats or overlaps another is counted once."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict, replace
from sqlalchemy.dialects import postgresql, sqlite

from giveway._model.resources import WHOLE
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import (
    UNSEEN,
    Batch,
    DeadlineRow,
    DecisionRow,
    FleetSpan,
    Guarantees,
    PeriodRow,
    ReservedSpan,
    Run,
    UsageInterval,
    VerdictSpan,
    Watch,
    source_of_guarantees,
)
from giveway._store.ledger.tables import (
    DAY,
    QUARTER,
    RESERVED_AMOUNTS,
    RUN_AMOUNTS,
    TOTAL_AMOUNTS,
    USAGE_AMOUNTS,
    daily_totals,
    deadlines,
    decisions,
    facts,
    fleet,
    guarantees,
    periods,
    recent_totals,
    reserved,
    runs,
    shadow_verdicts,
    shadow_watches,
    stretches,
    usage,
)

_MUTABLE_RUN_COLUMNS = (
    "source",
    "tier",
    "counted_until",
    "ended_at",
    "ending",
    "reason",
    "redone",
    "idle",
    "time_limit",
    "deadline",
)
_RUN_COLUMNS_SET_ONCE = ("escalate_to", "earlier_tier", "tier_changed_at", "shadow_tier")
_MAX_KEYS_PER_QUERY = 500

_Row = TypeVar("_Row", bound=msgspec.Struct)

_UsageRows = dict[tuple[int, str, str, str, str], list[float]]
"""The USAGE_AMOUNTS to add, by the primary key of `usage`: quarter, team, user, tier and model."""

_Pieces = list[tuple[int, str, tuple[float, ...]]]
"""Each piece of a run is a quarter, a tier, and its seconds in the order of USAGE_AMOUNTS."""


class _StoredRun(NamedTuple):
    """This is how far the ledger has counted a run, and the kind of its ending if it has one."""

    counted_until: float
    ending: str | None


def write(ledger: Ledger, batch: Batch) -> None:
    """Write a whole batch, or none of it."""
    intervals = [_printable_interval(interval) for interval in batch.intervals]
    decision_rows = [_decision_row(_printable(row), batch.source) for row in batch.decisions]
    with ledger.writing() as connection:
        _write_runs(connection, replace(batch, intervals=intervals))
        _write_stretches(connection, intervals)
        if decision_rows:
            insert, rows = _bulk_insert(connection, decisions, decision_rows)
            connection.execute(insert.on_conflict_do_nothing(), rows)
        if batch.deadlines:
            _write_deadlines(connection, list(map(_printable, batch.deadlines)), batch.source)
        if batch.reserved:
            _write_reserved(connection, list(map(_printable, batch.reserved)), batch.source)
        if batch.periods:
            _write_periods(connection, list(map(_printable, batch.periods)), batch.source)
        if batch.fleet:
            _write_fleet(connection, batch.fleet, batch.source)
        if batch.guarantees:
            source = source_of_guarantees(batch.source, is_shadow=batch.is_shadow)
            _write_guarantees(connection, batch.guarantees, source)
        for name, value in batch.key_values.items():
            _set_value(connection, name, value)


def write_shadow(ledger: Ledger, watches: list[Watch], spans: list[VerdictSpan]) -> None:
    """Write shadow mode's watches and verdicts, or extend those that are there already."""
    rows_by_table = {
        shadow_watches: [asdict(_printable(watch)) for watch in watches],
        shadow_verdicts: [asdict(_printable(span)) for span in spans],
    }
    with ledger.writing() as connection:
        for table, rows in rows_by_table.items():
            if rows:
                insert, parameters = _bulk_insert(connection, table, rows)
                longer = {"until": insert.excluded.until}
                upsert = insert.on_conflict_do_update(index_elements=["key"], set_=longer)
                connection.execute(upsert, parameters)


def mark_once(ledger: Ledger, name: str) -> bool:
    """Set a mark, and return True only to the first caller that does, on whichever scheduler."""
    with ledger.writing() as connection:
        nonce = os.urandom(8).hex()
        return bool(_set_default(connection, name, nonce) == nonce)


def _insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    if connection.dialect.name == "postgresql":
        return postgresql.insert(table)
    return sqlite.insert(table)


def _bulk_insert(
    connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]
) -> tuple[postgresql.Insert | sqlite.Insert, list[dict[str, Any]] | None]:
    """Return a statement that inserts the rows, and the parameters to execute it with.

    PostgreSQL gets them as one JSON text. Its driver would take many times as long to send each.
    """
    insert = _insert(connection, table)
    if connection.dialect.name != "postgresql":
        return insert, rows
    text = sa.literal(msgspec.json.encode(rows).decode(), sa.Text)
    columns = [sa.column(column.name, column.type) for column in table.columns]
    records = sa.func.json_to_recordset(sa.cast(text, sa.JSON)).table_valued(*columns)
    selected = sa.select(records.render_derived(with_types=True))
    return insert.from_select(table.columns.keys(), selected), None


def _set_value(connection: sa.Connection, name: str, value: object) -> None:
    insert = _insert(connection, facts).values(name=name, value=value)
    connection.execute(
        insert.on_conflict_do_update(index_elements=["name"], set_={"value": insert.excluded.value})
    )


def _set_default(connection: sa.Connection, name: str, value: object) -> Any:
    """Store a value unless its key has one, and return whichever is stored."""
    insert = _insert(connection, facts).values(name=name, value=value)
    connection.execute(insert.on_conflict_do_nothing())
    return connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))


def _printable(row: _Row) -> _Row:
    """Replace unprintable characters. Text that a database refuses would block all later rows."""
    changes = {
        name: "".join(char if char.isprintable() else "?" for char in value)
        for name, value in asdict(row).items()
        if isinstance(value, str) and not value.isprintable()
    }
    return replace(row, **changes) if changes else row


def _printable_interval(interval: UsageInterval) -> UsageInterval:
    ending = _printable(interval.ending) if interval.ending else None
    return replace(interval, run=_printable(interval.run), ending=ending)


def _decision_row(decision: DecisionRow, source: str) -> dict[str, Any]:
    identity = f"{decision.job} {decision.at!r} {decision.action} {decision.kind}"
    key = hashlib.sha256(identity.encode()).hexdigest()[:24]
    return asdict(decision) | {"key": key, "source": source}


def _write_stretches(connection: sa.Connection, intervals: list[UsageInterval]) -> None:
    rows = {
        (interval.run.key, stretch.since): {"run": interval.run.key, **stretch._asdict()}
        for interval in intervals
        for stretch in interval.stretches
    }
    if rows:
        insert, parameters = _bulk_insert(connection, stretches, list(rows.values()))
        changes = {name: insert.excluded[name] for name in ("until", "peak")}
        has_grown = insert.excluded.until > stretches.c.until
        upsert = insert.on_conflict_do_update(
            index_elements=["run", "since"], set_=changes, where=has_grown
        )
        connection.execute(upsert, parameters)


def _write_deadlines(connection: sa.Connection, rows: list[DeadlineRow], source: str) -> None:
    with_source = [asdict(row) | {"source": source} for row in rows]
    insert, parameters = _bulk_insert(connection, deadlines, with_source)
    changes = {column.name: insert.excluded[column.name] for column in deadlines.columns}
    replaces = (deadlines.c.missed == 0) & (insert.excluded.at >= deadlines.c.at)
    upsert = insert.on_conflict_do_update(index_elements=["key"], set_=changes, where=replaces)
    connection.execute(upsert, parameters)


def _write_reserved(connection: sa.Connection, spans: list[ReservedSpan], source: str) -> None:
    """Add the part of each span that comes after all that its quarter has counted."""
    first = _quarter_start(min(span.since for span in spans))
    last = max(span.until for span in spans)
    stored = sa.select(reserved).where(
        reserved.c.source == source, reserved.c.at.between(first, int(last))
    )
    key_columns = [column.name for column in reserved.primary_key]
    rows = {
        tuple(row[name] for name in key_columns): dict(row)
        for row in connection.execute(stored).mappings()
    }
    for span in spans:
        for quarter, since, until in _quarters(span.since, span.until):
            for model in span.reserved:
                key = quarter, source, span.reservation, span.team, model
                empty = dict.fromkeys(("counted_until", *RESERVED_AMOUNTS), 0.0)
                row = rows.setdefault(key, dict(zip(key_columns, key, strict=True)) | empty)
                seconds = max(0.0, until - max(since, row["counted_until"]))
                row["counted_until"] = max(until, row["counted_until"])
                for name in RESERVED_AMOUNTS:
                    row[name] += seconds * getattr(span, name).get(model, 0) / WHOLE
    if rows:
        insert = _insert(connection, reserved)
        changes = {name: insert.excluded[name] for name in ("counted_until", *RESERVED_AMOUNTS)}
        upsert = insert.on_conflict_do_update(index_elements=key_columns, set_=changes)
        connection.execute(upsert, list(rows.values()))


def _write_periods(connection: sa.Connection, rows: list[PeriodRow], source: str) -> None:
    """A period that is stored already keeps its start, and only grows."""
    insert = _insert(connection, periods)
    changes = {
        name: insert.excluded[name] for name in ("team", "reason", "gpus", "devices", "until")
    }
    upsert = insert.on_conflict_do_update(
        index_elements=periods.primary_key.columns.keys(),
        set_=changes,
        where=insert.excluded.until > periods.c.until,
    )
    connection.execute(upsert, [asdict(row) | {"source": source} for row in rows])


def _write_fleet(connection: sa.Connection, span: FleetSpan, source: str) -> None:
    """Only the ratio of the two sums is read, so a span that is counted twice does no harm."""
    amounts = {
        (quarter, source): (until - since, (until - since) * span.gpus / WHOLE)
        for quarter, since, until in _quarters(span.since, span.until)
    }
    if amounts:
        _increase(connection, fleet, amounts)


def _write_guarantees(connection: sa.Connection, new: Guarantees, source: str) -> None:
    stored = sa.select(guarantees.c.teams).where(guarantees.c.source == source)
    if connection.scalar(stored.order_by(guarantees.c.at.desc()).limit(1)) != new.teams:
        insert = _insert(connection, guarantees).values(source=source, **new._asdict())
        connection.execute(insert.on_conflict_do_nothing())


def _write_runs(connection: sa.Connection, batch: Batch) -> None:
    """Bring the batch's runs up to date, and add to `usage` the time that is not counted yet."""
    # The stored time is the later one only if the date was wrong then.
    first_began = _set_default(connection, f"began {batch.source}", batch.began)
    began = min(first_began, batch.began)
    # Keys leave the source out, so a machine that is renamed does not count its last runs again.
    intervals = {interval.run.key: interval for interval in batch.intervals}
    stored_runs = _read_stored_runs(connection, list(intervals))

    run_rows = []
    usage_rows: _UsageRows = defaultdict(lambda: [0.0] * len(USAGE_AMOUNTS))
    for key, interval in intervals.items():
        stored = stored_runs.get(key) or _StoredRun(max(interval.run.started_at, began), None)
        # A server in shadow mode may have been first to see the end, without knowing its cause.
        is_reclaim = interval.ending is not None and interval.ending.kind == "reclaimed"
        if stored.ending in (None, UNSEEN) or (is_reclaim and stored.ending != "reclaimed"):
            pieces = _uncounted_pieces(interval, stored.counted_until)
            _count_usage(usage_rows, interval.run, pieces)
            run_rows.append(_run_row(interval, stored.counted_until, pieces, batch.source))

    if run_rows:
        _upsert_runs(connection, run_rows)
    if usage_rows:
        _increase(connection, usage, usage_rows)
        _increase(connection, recent_totals, _totals(usage_rows, QUARTER, batch.source))
        _increase(connection, daily_totals, _totals(usage_rows, DAY, batch.source))
    if batch.is_complete:
        _end_unseen_runs(connection, batch.source, intervals.keys())


def _read_stored_runs(connection: sa.Connection, keys: list[str]) -> dict[str, _StoredRun]:
    query = sa.select(runs.c.key, runs.c.counted_until, runs.c.ending)
    stored = {}
    for first in range(0, len(keys), _MAX_KEYS_PER_QUERY):
        in_chunk = runs.c.key.in_(keys[first : first + _MAX_KEYS_PER_QUERY])
        for key, counted_until, ending in connection.execute(query.where(in_chunk)):
            stored[key] = _StoredRun(counted_until, ending)
    return stored


def _upsert_runs(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    insert, parameters = _bulk_insert(connection, runs, rows)
    changes: dict[str, Any] = {name: insert.excluded[name] for name in _MUTABLE_RUN_COLUMNS}
    for name in _RUN_COLUMNS_SET_ONCE:
        changes[name] = sa.func.coalesce(runs.c[name], insert.excluded[name])
    sums = {name: runs.c[name] + insert.excluded[name] for name in RUN_AMOUNTS}
    upsert = insert.on_conflict_do_update(index_elements=["key"], set_=changes | sums)
    connection.execute(upsert, parameters)


def _increase(
    connection: sa.Connection, table: sa.Table, amounts: Mapping[Any, Sequence[float]]
) -> None:
    """Add amounts to the rows with these primary keys. The table has no other columns."""
    key_columns = table.primary_key.columns.keys()
    columns = table.columns.keys()
    rows = [dict(zip(columns, (*key, *added), strict=True)) for key, added in amounts.items()]
    insert = _insert(connection, table)
    sums = {name: table.c[name] + insert.excluded[name] for name in columns[len(key_columns) :]}
    connection.execute(insert.on_conflict_do_update(index_elements=key_columns, set_=sums), rows)


def _totals(
    usage_rows: _UsageRows, step: int, source: str
) -> dict[tuple[int, str, str, str], list[float]]:
    """Sum rows of `usage` over their users and models, and over each step of time."""
    totals: dict[tuple[int, str, str, str], list[float]] = {}
    for (quarter, team, _, tier, _), amounts in usage_rows.items():
        key = quarter - quarter % step, source, team, tier
        sums = totals.setdefault(key, [0.0] * len(TOTAL_AMOUNTS))
        for index in range(len(sums)):
            sums[index] += amounts[index]
    return totals


def _end_unseen_runs(connection: sa.Connection, source: str, seen_keys: Collection[str]) -> None:
    open_runs = sa.select(runs.c.key).where(runs.c.source == source, runs.c.ended_at.is_(None))
    changes = {"ended_at": runs.c.counted_until, "ending": UNSEEN}
    for key in set(connection.scalars(open_runs)).difference(seen_keys):
        connection.execute(runs.update().where(runs.c.key == key).values(changes))


def _run_row(
    interval: UsageInterval, counted_until: float, pieces: _Pieces, source: str
) -> dict[str, Any]:
    """Return a new run's row. If the run is stored already, its RUN_AMOUNTS are added to those."""
    ending = interval.ending
    seconds = {
        name: sum(amounts[USAGE_AMOUNTS.index(name)] for *_, amounts in pieces)
        for name in RUN_AMOUNTS
    }
    return {
        **asdict(interval.run),
        **seconds,
        "source": source,
        "counted_from": counted_until,
        "counted_until": max(counted_until, interval.until),
        "ended_at": interval.until if ending else None,
        "ending": ending.kind if ending else None,
        "reason": ending.reason if ending else None,
        "redone": ending.redone if ending else 0,
        "idle": ending.idle if ending else 0,
    }


def _uncounted_pieces(interval: UsageInterval, counted_until: float) -> _Pieces:
    """Return a run's seconds from `counted_until` to the interval's end, quarter by quarter.

    Time that no scheduler watched counts as held, but not as measured.
    """
    # Each of these three is a fraction of the interval.
    borrowed = 0.0
    measured = 0.0
    used = 0.0
    length = interval.until - interval.since
    if length > 0:
        borrowed = interval.borrowed / length
        # Late measurements can cover more time than the interval does.
        excess = max(interval.measured / length, 1)
        measured = interval.measured / length / excess
        used = interval.used / length / excess

    run = interval.run
    changed_at = min(max(run.tier_changed_at or 0, counted_until), interval.until)
    by_tier = (
        (run.earlier_tier or run.tier, counted_until, changed_at),
        (run.tier, changed_at, interval.until),
    )
    pieces: _Pieces = []
    for tier, begins, ends in by_tier:
        for quarter, since, until in _quarters(begins, ends):
            held = until - since
            watched = max(0.0, until - max(since, interval.since))
            amounts = (held, held * borrowed, watched * measured, watched * used, 0.0)
            pieces.append((quarter, tier, amounts))
    if interval.ending and interval.ending.redone:
        lost = (0, 0, 0, 0, interval.ending.redone)
        pieces.append((_quarter_start(interval.until), run.tier, lost))
    return pieces


def _count_usage(usage_rows: _UsageRows, run: Run, pieces: _Pieces) -> None:
    for model, gpus in run.gpus.items():
        if not gpus:
            continue
        for quarter, tier, amounts in pieces:
            totals = usage_rows[quarter, run.team, run.user, tier, model]
            for index, seconds in enumerate(amounts):
                totals[index] += seconds * gpus / WHOLE


def _quarter_start(moment: float) -> int:
    return int(moment // QUARTER) * QUARTER


def _quarters(since: float, until: float) -> Iterator[tuple[int, float, float]]:
    """Yield each quarter's start, and where the part of the span that is in it begins and ends."""
    while since < until:
        quarter = _quarter_start(since)
        end = min(quarter + QUARTER, until)
        yield quarter, since, end
        since = end
