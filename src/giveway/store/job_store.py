"""Writing and reading the job store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from giveway.model.reasons import Reason
from giveway.store import tables
from giveway.store.database import open_database
from giveway.store.records import LIVE_STATES, DecisionRecord, Fact, JobRecord, Record, RunRecord

R = TypeVar("R", bound=Record)

_TABLES: dict[type, sa.Table] = {
    JobRecord: tables.jobs,
    RunRecord: tables.runs,
    DecisionRecord: tables.decisions,
    Fact: tables.facts,
}


class StoreError(Exception):
    """A write failed, and none of it was kept."""


class JobStore:
    def __init__(self, path: Path) -> None:
        self._database = open_database(path)

    def close(self) -> None:
        self._database.dispose()

    def write(self, records: Iterable[Record]) -> None:
        """Add or replace all of the records, or none."""
        try:
            with self._database.begin() as connection:
                for record in records:
                    table, row = _TABLES[type(record)], msgspec.to_builtins(record)
                    if not isinstance(record, DecisionRecord):
                        same = (column == row[column.name] for column in table.primary_key)
                        if connection.execute(table.update().where(*same), row).rowcount:
                            continue
                    connection.execute(table.insert(), row)
        except sa.exc.DBAPIError as error:
            raise StoreError(str(error.orig)) from None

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
        found = self._read(Fact, tables.facts.select().where(tables.facts.c.name == name))
        return found[0].value if found else None
