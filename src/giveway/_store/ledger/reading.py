"""This module reads totals and lists from the ledger."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from giveway._model.events import Hours
from giveway._model.resources import WHOLE
from giveway._model.use import Stretch
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import EXTERNAL_TIER, RESERVED, DecisionRow, Wait
from giveway._store.ledger.tables import (
    HAD_TO_WAIT,
    RESERVED_AMOUNTS,
    RUN_AMOUNTS,
    USAGE_AMOUNTS,
    deadlines,
    decisions,
    facts,
    reserved,
    runs,
    stretches,
    usage,
)

MOST_RECENT_WAITS = 5000
RECENT_WAITS_GO_BACK = 30 * 86400

_MAX_RECLAIMED_SECONDS = 86400
_HOUR = 3600


class Account(NamedTuple):
    """An account is the finest grouping of usage. Only `totals_by_job` fills in a job."""

    team: str
    user: str
    tier: str
    job: str = ""
    """The id of a job, or of a whole sweep."""
    name: str | None = None
    # Other machines, and new state folders, give out the same ids. These two tell such jobs apart.
    source: str = ""
    submitted_at: float | None = None


_Columns = Sequence[sa.ColumnElement[Any]]

# These are the columns of `runs` from which an Account is made.
_ACCOUNT: _Columns = (runs.c.team, runs.c.user, runs.c.tier)
_ACCOUNT_WITH_JOB: _Columns = (
    *_ACCOUNT,
    sa.func.coalesce(runs.c.sweep, runs.c.job).label("job_or_sweep"),
    runs.c.name,
    runs.c.source,
    # Outside use was never submitted, and is one job however often it comes and goes.
    sa.case((runs.c.tier != EXTERNAL_TIER, runs.c.submitted_at)).label("job_submitted_at"),
)
# And these are the same in `deadlines`.
_DEADLINE_ACCOUNT: _Columns = (deadlines.c.team, deadlines.c.user, deadlines.c.tier)
_DEADLINE_ACCOUNT_WITH_JOB: _Columns = (
    *_DEADLINE_ACCOUNT,
    sa.func.coalesce(deadlines.c.sweep, deadlines.c.job).label("job_or_sweep"),
    deadlines.c.name,
    deadlines.c.source,
    deadlines.c.submitted_at,
)


@dataclass
class Totals:
    """These are the totals of one account over a period."""

    hours: dict[str, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """GPU-hours by kind and model. The kinds are USAGE_AMOUNTS, RESERVED_AMOUNTS, "reclaimed"."""
    runs: int = 0
    waits: int = 0
    """How many of the runs have a known wait. `waited` is the sum of those waits."""
    waited: float = 0
    longest_wait: float = 0
    preemptions: int = 0
    reclaims: int = 0
    deadlines_met: int = 0
    deadlines_missed: int = 0
    is_borrowing_known: bool = True
    is_redone_known: bool = True


def totals_by_account(
    ledger: Ledger, since: float, until: float, now: float
) -> dict[Account, Totals]:
    totals: dict[Account, Totals] = defaultdict(Totals)
    with ledger.reading() as connection:
        _add_usage(connection, totals, since, until)
        _add_counts(connection, totals, _ACCOUNT, since, until, now)
        _add_deadlines(connection, totals, _DEADLINE_ACCOUNT, since, until)
    return dict(totals)


def totals_by_job(ledger: Ledger, since: float, until: float, now: float) -> dict[Account, Totals]:
    totals: dict[Account, Totals] = defaultdict(Totals)
    with ledger.reading() as connection:
        _add_usage_of_runs(connection, totals, since, until)
        _add_counts(connection, totals, _ACCOUNT_WITH_JOB, since, until, now)
        _add_deadlines(connection, totals, _DEADLINE_ACCOUNT_WITH_JOB, since, until)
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


def _add_usage_of_runs(
    connection: sa.Connection, totals: dict[Account, Totals], since: float, until: float
) -> None:
    """A run that lies partly in the period is taken to have borrowed and used its GPUs evenly."""
    first = sa.func.coalesce(runs.c.counted_from, runs.c.started_at)
    last = runs.c.counted_until
    changed_at = sa.case(
        (runs.c.tier_changed_at > last, last),
        (runs.c.tier_changed_at > first, runs.c.tier_changed_at),
        else_=first,
    )
    redone = sa.case((runs.c.ended_at < until, runs.c.redone), else_=0.0)
    parts = (
        (runs.c.tier, changed_at, last, redone),
        (runs.c.earlier_tier, first, changed_at, sa.literal(0.0)),
    )
    for tier, begins, ends, lost in parts:
        held = sa.case((ends > until, until), else_=ends) - sa.case(
            (begins < since, since), else_=begins
        )
        held = sa.case((held > 0, held), else_=0.0)
        fraction = sa.case((last > first, held / (last - first)), else_=0.0)
        seconds = {
            "held": held,
            **{name: runs.c[name] * fraction for name in RUN_AMOUNTS},
            "redone": lost,
        }
        account = [tier if column is runs.c.tier else column for column in _ACCOUNT_WITH_JOB]
        keys = (*account, sa.cast(runs.c.gpus, sa.Text).label("gpus_as_text"))
        is_borrowing_known = sa.func.count(runs.c.borrowed) == sa.func.count()
        query = (
            sa.select(*keys, is_borrowing_known, *map(sa.func.sum, seconds.values()))
            .where(
                runs.c.started_at < until, (runs.c.ended_at >= since) | runs.c.ended_at.is_(None)
            )
            .where(tier.is_not(None))
            .group_by(*keys)
        )
        for row in connection.execute(query):
            key, (gpus_by_model, is_known, *sums) = _split(row, account)
            for model, gpus in json.loads(gpus_by_model).items() if any(sums) else ():
                totals[key].is_borrowing_known &= bool(is_known)
                for name, amount in zip(seconds, sums, strict=True):
                    totals[key].hours[name][model] += (amount or 0) * gpus / WHOLE / _HOUR


def _add_deadlines(
    connection: sa.Connection,
    totals: dict[Account, Totals],
    keys: _Columns,
    since: float,
    until: float,
) -> None:
    query = (
        sa.select(*keys, sa.func.sum(deadlines.c.met), sa.func.sum(deadlines.c.missed))
        .where(deadlines.c.at >= since, deadlines.c.at < until)
        .where(deadlines.c.met + deadlines.c.missed > 0)
        .group_by(*keys)
    )
    for row in connection.execute(query):
        account, (met, missed) = _split(row, keys)
        totals[account].deadlines_met = met
        totals[account].deadlines_missed = missed


def totals_by_reservation(ledger: Ledger, since: float, until: float) -> dict[Account, Totals]:
    """Return an account for each reservation, as if it were a job of its team's."""
    keys = (reserved.c.reservation, reserved.c.team, reserved.c.source, reserved.c.model)
    query = (
        sa.select(*keys, *(sa.func.sum(reserved.c[name]) for name in RESERVED_AMOUNTS))
        .where(reserved.c.at >= since, reserved.c.at < until)
        .group_by(*keys)
    )
    totals: dict[Account, Totals] = defaultdict(Totals)
    with ledger.reading() as connection:
        for name, team, source, model, *amounts in connection.execute(query):
            account = Account(team, RESERVED, RESERVED, f"reserved:{name}", name, source)
            for kind, seconds in zip(RESERVED_AMOUNTS, amounts, strict=True):
                totals[account].hours[kind][model] += seconds / _HOUR
    return dict(totals)


def _split(row: Sequence[Any], keys: _Columns) -> tuple[Account, Sequence[Any]]:
    """Return the account with which a row begins, and the rest of the row."""
    return Account(*row[: len(keys)]), row[len(keys) :]


def _add_counts(
    connection: sa.Connection,
    totals: dict[Account, Totals],
    keys: _Columns,
    since: float,
    until: float,
    now: float,
) -> None:
    """Add what follows from runs' starts and endings."""
    _add_starts(connection, totals, keys, since, until)
    _add_endings(connection, totals, keys, since, until)
    _add_reclaimed_hours(connection, totals, keys, since, min(until, now))


def _add_starts(
    connection: sa.Connection,
    totals: dict[Account, Totals],
    keys: _Columns,
    since: float,
    until: float,
) -> None:
    wait = runs.c.waited
    query = (
        sa.select(*keys, sa.func.count(), sa.func.count(wait), sa.func.sum(wait), sa.func.max(wait))
        .where(runs.c.started_at >= since, runs.c.started_at < until)
        .group_by(*keys)
    )
    for row in connection.execute(query):
        account, (starts, waits, waited, longest_wait) = _split(row, keys)
        total = totals[account]
        total.runs = starts
        total.waits = waits
        total.waited = waited or 0
        total.longest_wait = longest_wait or 0


def _add_endings(
    connection: sa.Connection,
    totals: dict[Account, Totals],
    keys: _Columns,
    since: float,
    until: float,
) -> None:
    query = (
        sa.select(*keys, runs.c.ending, sa.func.count())
        .where(runs.c.ended_at >= since, runs.c.ended_at < until)
        .where(runs.c.ending.in_(["preempted", "reclaimed"]))
        .group_by(*keys, runs.c.ending)
    )
    for row in connection.execute(query):
        account, (ending, count) = _split(row, keys)
        if ending == "preempted":
            totals[account].preemptions = count
        else:
            totals[account].reclaims = count


def _add_reclaimed_hours(
    connection: sa.Connection,
    totals: dict[Account, Totals],
    keys: _Columns,
    since: float,
    until: float,
) -> None:
    """Assume that a reclaimed run would have idled for as long again, or until it was replaced."""
    later = runs.alias()
    replaced_at = sa.select(sa.func.min(later.c.started_at)).where(
        later.c.kin == runs.c.kin,
        later.c.source == runs.c.source,
        later.c.key != runs.c.key,
        later.c.started_at >= runs.c.ended_at,
    )
    columns = (
        runs.c.gpus,
        runs.c.ended_at,
        runs.c.idle,
        replaced_at.scalar_subquery().label("replaced_at"),
    )
    reclaimed = sa.select(*keys, *columns).where(
        runs.c.ending == "reclaimed",
        runs.c.ended_at >= since - _MAX_RECLAIMED_SECONDS,
        runs.c.ended_at < until,
    )
    for run in connection.execute(reclaimed):
        idle_until = run.ended_at + min(run.idle, _MAX_RECLAIMED_SECONDS)
        seconds = min(idle_until, run.replaced_at or until, until) - max(run.ended_at, since)
        if seconds > 0:
            account, _ = _split(run, keys)
            hours = totals[account].hours["reclaimed"]
            for model, gpus in run.gpus.items():
                hours[model] += seconds * gpus / WHOLE / _HOUR


def runs_since(ledger: Ledger, since: float) -> Iterator[sa.Row[Any]]:
    """Yield the runs that had not ended by `since`, in order of their start."""
    query = (
        sa.select(runs).where(runs.c.counted_until >= since).order_by(runs.c.started_at, runs.c.key)
    )
    with ledger.reading() as connection:
        yield from connection.execution_options(yield_per=10_000).execute(query)


def stretches_since(ledger: Ledger, since: float) -> dict[str, list[Stretch]]:
    """Return the measured use of the runs that had not ended by `since`, by each run's key."""
    of_runs = sa.select(stretches).join(runs, runs.c.key == stretches.c.run)
    query = of_runs.where(runs.c.counted_until >= since)
    by_run: dict[str, list[Stretch]] = {}
    with ledger.reading() as connection:
        for key, *stretch in connection.execution_options(yield_per=10_000).execute(query):
            by_run.setdefault(key, []).append(Stretch(*stretch))
    return by_run


def recent_waits(ledger: Ledger, source: str, now: float) -> list[Wait]:
    """Return the latest waits of a machine's or a cluster's jobs. A gang's pods make up one."""
    with ledger.reading() as connection:
        latest = connection.execute(recent_waits_query(source, now)).all()
    waits: dict[tuple[str, float], Wait] = {}
    for job, started_at, team, tier, gpus_by_model, waited in latest:
        gpus = sum(gpus_by_model.values())
        others = waits.get((job, started_at)) or Wait(team, tier, 0, waited)
        # A gang waits for GPUs only from when its last pod came.
        waits[job, started_at] = Wait(team, tier, others.gpus + gpus, min(others.seconds, waited))
    return list(waits.values())


def recent_waits_query(source: str, now: float) -> sa.Select[*tuple[Any, ...]]:
    tier = sa.func.coalesce(runs.c.earlier_tier, runs.c.tier)
    return (
        sa.select(runs.c.job, runs.c.started_at, runs.c.team, tier, runs.c.gpus, runs.c.waited)
        .where(HAD_TO_WAIT, runs.c.source == source, runs.c.tier != EXTERNAL_TIER)
        .where(runs.c.started_at.between(now - RECENT_WAITS_GO_BACK, now))
        .order_by(runs.c.started_at.desc())
        .limit(MOST_RECENT_WAITS)
    )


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


def beginnings(ledger: Ledger) -> dict[str, float]:
    """Return when the first server of each source began. Nothing before that is counted."""
    query = sa.select(facts.c.name, facts.c.value).where(facts.c.name.startswith("began "))
    with ledger.reading() as connection:
        return {name.removeprefix("began "): float(at) for name, at in connection.execute(query)}
