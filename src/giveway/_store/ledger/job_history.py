"""This module reads the runs and the decisions of single jobs, and of those that ended lately."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import EXTERNAL_TIER, DecisionRow, Ending, Run
from giveway._store.ledger.tables import decisions, runs


class PastRun(NamedTuple):
    """This is a row of `runs`. Its `sweep` is also that which a pod's label names."""

    key: str
    job: str
    kin: str
    name: str | None
    user: str
    team: str
    tier: str
    gpus: dict[str, int]
    node: str
    attempt: int
    checkpoint: str
    submitted_at: float
    waited: float | None
    started_at: float
    ended_at: float | None
    ending: str | None
    reason: str | None
    redone: float
    measured: float | None
    used: float | None
    time_limit: float | None
    sweep: str | None

    @classmethod
    def of(cls, run: Run, ended_at: float, ending: Ending) -> "PastRun":
        """Return the row that a run gets once its ending is written, but without its use."""
        return cls(
            key=run.key,
            job=run.job,
            kin=run.kin,
            name=run.name,
            user=run.user,
            team=run.team,
            tier=run.tier,
            gpus=run.gpus,
            node=run.node,
            attempt=run.attempt,
            checkpoint=run.checkpoint,
            submitted_at=run.submitted_at,
            waited=run.waited,
            started_at=run.started_at,
            ended_at=ended_at,
            ending=ending.kind,
            reason=ending.reason,
            redone=ending.redone,
            measured=None,
            used=None,
            time_limit=run.time_limit,
            sweep=run.sweep or run.sweep_label,
        )


_COLUMNS = (
    *(runs.c[name] for name in PastRun._fields[:-1]),
    sa.func.coalesce(runs.c.sweep, runs.c.sweep_label),
)


def _latest_runs(
    ledger: Ledger,
    source: str,
    order: sa.Column[float],
    limit: int,
    *conditions: sa.ColumnElement[bool],
) -> list[PastRun]:
    query = sa.select(*_COLUMNS).where(runs.c.source == source, *conditions)
    with ledger.reading() as connection:
        return list(
            map(PastRun._make, connection.execute(query.order_by(order.desc()).limit(limit)))
        )


def runs_ended_since(
    ledger: Ledger, source: str, since: float, limit: int, endings: Collection[str] = ()
) -> list[PastRun]:
    """Return the runs that ended last, and in one of these ways if any are given."""
    conditions = [runs.c.ended_at >= since, runs.c.tier != EXTERNAL_TIER]
    if endings:
        conditions.append(runs.c.ending.in_(endings))
    return _latest_runs(ledger, source, runs.c.ended_at, limit, *conditions)


def runs_of_jobs(
    ledger: Ledger, source: str, job_ids: Collection[str], limit: int
) -> list[PastRun]:
    return _latest_runs(ledger, source, runs.c.started_at, limit, runs.c.job.in_(job_ids))


def runs_of_kin(
    ledger: Ledger, source: str, kin: str, submitted_at: float, limit: int
) -> list[PastRun]:
    conditions = (runs.c.kin == kin, runs.c.submitted_at == submitted_at)
    return _latest_runs(ledger, source, runs.c.started_at, limit, *conditions)


def decisions_on(
    ledger: Ledger, source: str, job_ids: Collection[str], since: float, until: float, limit: int
) -> list[DecisionRow]:
    """Return the latest decisions about these jobs, oldest first."""
    query = (
        sa.select(*(decisions.c[name] for name in DecisionRow.__struct_fields__))
        .where(decisions.c.job.in_(job_ids), decisions.c.at.between(since, until))
        .where(decisions.c.source == source)
        .order_by(decisions.c.at.desc())
        .limit(limit)
    )
    with ledger.reading() as connection:
        return [DecisionRow(*row) for row in connection.execute(query)][::-1]
