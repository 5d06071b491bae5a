"""Writing and reading the job store."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from giveway._model.reasons import Reason
from giveway._store import tables
from giveway._store.database import open_database
from giveway._store.records import (
    LIVE_STATES,
    DecisionRecord,
    JobRecord,
    KeyValue,
    Record,
    RunRecord,
)
from giveway._store.retention import retention_cutoff

R = TypeVar("R", bound=Record)


def _add_or_replace(table: sa.Table) -> sa.Insert:
    insert, keys = sqlite.insert(table), list(table.primary_key)
    rest = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=keys, set_=rest)


_WRITES: dict[type, sa.Insert] = {
    JobRecord: _add_or_replace(tables.jobs),
    RunRecord: _add_or_replace(tables.runs),
    DecisionRecord: tables.decisions.insert(),
    KeyValue: _add_or_replace(tables.facts),
}


class StoreError(Exception):
    """A write failed, and none of it was kept."""


class JobStore:
    def __init__(self, path: Path) -> None:
        self._database = open_database(path)

    def close(self) -> None:
        self._database.dispose()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        try:
            with self._database.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise StoreError(str(error.orig)) from None

    def write(self, records: Iterable[Record]) -> None:
        """Add or replace all of the records, or none."""
        with self._writing() as connection:
            for record in records:
                connection.execute(_WRITES[type(record)], msgspec.to_builtins(record))

    def _read(self, kind: type[R], query: sa.Select[Any]) -> list[R]:
        with self._database.connect() as connection:
            return [
                msgspec.convert(row, kind, from_attributes=True)
                for row in connection.execute(query)
            ]

    def _jobs(self, *where: sa.ColumnElement[bool]) -> list[JobRecord]:
        query = tables.jobs.select().where(*where).order_by(tables.jobs.c.serial)
        return self._read(JobRecord, query)

    def live_jobs(self) -> list[JobRecord]:
        return self._jobs(tables.jobs.c.state.in_(LIVE_STATES))

    def has_live_jobs(self) -> bool:
        live = sa.exists().where(tables.jobs.c.state.in_(LIVE_STATES))
        with self._database.connect() as connection:
            return bool(connection.scalar(sa.select(live)))

    def expired_jobs(self, days: int, ended_before: float, most: int) -> list[str]:
        """The last to be submitted is never among them, so that no id is given twice."""
        jobs = tables.jobs.c
        with self._database.connect() as connection:
            before = min(ended_before, retention_cutoff(connection, jobs.ended_at, days))
            last = sa.select(sa.func.max(jobs.serial)).scalar_subquery()
            query = sa.select(jobs.id).where(jobs.ended_at < before, jobs.serial < last)
            return list(connection.scalars(query.limit(most)))

    def forget(self, job_ids: list[str]) -> None:
        with self._writing() as connection:
            for job_id in (tables.decisions.c.job_id, tables.runs.c.job_id, tables.jobs.c.id):
                connection.execute(job_id.table.delete().where(job_id.in_(job_ids)))

    def job(self, job_id: str) -> JobRecord | None:
        return next(iter(self._jobs(tables.jobs.c.id == job_id)), None)

    def job_with_token(self, token: str) -> JobRecord | None:
        return next(iter(self._jobs(tables.jobs.c.token == token)), None)

    def ended_jobs(self, most: int | None) -> list[JobRecord]:
        """The latest to end, in the order that they did."""
        ended_at = tables.jobs.c.ended_at
        query = tables.jobs.select().where(ended_at.is_not(None)).order_by(ended_at.desc())
        return self._read(JobRecord, query.limit(most))[::-1]

    def last_serial(self) -> int:
        with self._database.connect() as connection:
            return int(connection.scalar(sa.select(sa.func.max(tables.jobs.c.serial))) or 0)

    def runs_of(self, job_id: str) -> list[RunRecord]:
        query = tables.runs.select().where(tables.runs.c.job_id == job_id)
        return self._read(RunRecord, query.order_by(tables.runs.c.attempt))

    def decisions_on(self, job_id: str, most: int) -> list[DecisionRecord]:
        """The latest, oldest first."""
        query = tables.decisions.select().where(tables.decisions.c.job_id == job_id)
        query = query.order_by(tables.decisions.c.id.desc()).limit(most)
        return self._read(DecisionRecord, query)[::-1]

    def reason_for_start(self, run: RunRecord) -> Reason | None:
        made = tables.decisions.c
        its = (made.job_id == run.job_id, made.action == "start", made.at == run.started_at)
        found = self._read(DecisionRecord, tables.decisions.select().where(*its))
        return found[0].reason if found else None

    def since(self, moment: float) -> tuple[list[RunRecord], list[DecisionRecord]]:
        """The runs that have ended, and the decisions that have been made."""
        runs = tables.runs.select().where(tables.runs.c.ended_at >= moment)
        made = tables.decisions.select().where(tables.decisions.c.at >= moment)
        return self._read(RunRecord, runs), self._read(DecisionRecord, made)

    def fact(self, name: str) -> Any:
        found = self._read(KeyValue, tables.facts.select().where(tables.facts.c.name == name))
        return found[0].value if found else None
