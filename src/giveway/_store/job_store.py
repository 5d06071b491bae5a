"""This module reads and writes the job store, which is one machine's SQLite database of jobs."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from giveway._model.reasons import DependencyFailed, Reason
from giveway._protocol.status import JobFilter
from giveway._protocol.task_numbers import TaskNumbers
from giveway._store import tables
from giveway._store.database import FileState, open_database, put_back, unreadable
from giveway._store.job_rows import job_from_row, job_to_row, with_time_used
from giveway._store.records import (
    LIVE_STATES,
    DecisionRecord,
    EndedJob,
    JobRecord,
    JobState,
    KeyValue,
    Record,
    RunRecord,
    RunTotals,
)
from giveway._store.retention import retention_cutoff

R = TypeVar("R", RunRecord, DecisionRecord, KeyValue, EndedJob)


def _upsert(table: sa.Table) -> sa.Insert:
    insert = sqlite.insert(table)
    updates = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=updates)


_WRITE_STATEMENTS: dict[type, sa.Insert] = {
    JobRecord: _upsert(tables.jobs),
    RunRecord: _upsert(tables.runs),
    DecisionRecord: tables.decisions.insert(),
    KeyValue: _upsert(tables.facts),
}


class StoreError(Exception):
    """A write failed, and none of it was kept."""


class JobStore:
    """The job store holds jobs, their runs, the decisions about them, and the server's state."""

    def __init__(self, path: Path, *, as_copy: bool = False) -> None:
        """With `as_copy`, the file is read into memory, and is left as it is."""
        self._path = path
        self._database = open_database(path, as_copy=as_copy)

    def close(self) -> None:
        self._database.dispose()

    def put_back(self) -> FileState:
        """Write the store's file again if it has been removed, and say how it was found."""
        return put_back(self._database, self._path)

    def write(self, records: Iterable[Record]) -> None:
        """Add or replace all of the records, or none."""
        rows: dict[type, list[dict[str, Any]]] = {kind: [] for kind in _WRITE_STATEMENTS}
        for record in records:
            rows[type(record)].append(_to_row(record))
        with self._transaction() as connection:
            for kind, statement in _WRITE_STATEMENTS.items():
                if rows[kind]:
                    connection.execute(statement, rows[kind])

    def delete_jobs(self, job_ids: list[str]) -> None:
        """Delete jobs, with their tasks, runs and decisions."""
        with_tasks = _with_tasks(job_ids)
        with self._transaction() as connection:
            for column in (tables.decisions.c.job_id, tables.runs.c.job_id, tables.jobs.c.id):
                connection.execute(column.table.delete().where(column.in_(with_tasks)))

    def with_tasks(self, job_ids: list[str]) -> list[str]:
        """Return these ids, and those of their tasks that have records."""
        with self._reading() as connection:
            return list(connection.scalars(_with_tasks(job_ids)))

    def job(self, job_id: str) -> JobRecord | None:
        return self._read_one_job(tables.jobs.c.id == job_id)

    def job_with_token(self, token: str) -> JobRecord | None:
        return self._read_one_job(tables.jobs.c.token == token)

    def live_jobs(self) -> list[JobRecord]:
        """Return the jobs that have not ended, as they were submitted: a sweep before its tasks."""
        query = tables.jobs.select().where(tables.jobs.c.state.in_(LIVE_STATES))
        return self._read_jobs(query.order_by(tables.jobs.c.serial, tables.jobs.c.task))

    def live_tokens(self) -> dict[str, str | None]:
        """Return the token of each job that has not ended, by the job's id."""
        jobs = tables.jobs.c
        query = sa.select(jobs.id, jobs.token).where(jobs.state.in_(LIVE_STATES))
        return {row["id"]: row["token"] for row in self._read_rows(query)}

    def has_live_jobs(self) -> bool:
        live = sa.exists().where(tables.jobs.c.state.in_(LIVE_STATES))
        with self._reading() as connection:
            return bool(connection.scalar(sa.select(live)))

    def ended_jobs(self, limit: int | None, wanted: JobFilter | None = None) -> list[JobRecord]:
        """Return the latest jobs and sweeps to end, in the order in which they did."""
        ended_at = tables.jobs.c.ended_at
        query = tables.jobs.select().where(ended_at.is_not(None), *_conditions(wanted or {}))
        return self._read_jobs(query.order_by(ended_at.desc()).limit(limit))[::-1]

    def latest_to_end(self, since: float, skipped: int, limit: int) -> list[EndedJob]:
        """Return jobs, sweeps and tasks that have ended, the latest first."""
        jobs = tables.jobs.c
        query = sa.select(*(jobs[name] for name in EndedJob.__struct_fields__))
        query = query.where(jobs.ended_at >= since).order_by(jobs.ended_at.desc())
        return self._read(EndedJob, query.offset(skipped).limit(limit))

    def live_ids(self, wanted: JobFilter) -> list[str]:
        """Return the ids of the jobs and sweeps that have not ended."""
        jobs = tables.jobs.c
        query = sa.select(jobs.id).where(jobs.state.in_(LIVE_STATES), *_conditions(wanted))
        with self._reading() as connection:
            return list(connection.scalars(query.order_by(jobs.serial)))

    def task_states(self, sweep: JobRecord) -> dict[JobState, TaskNumbers]:
        """Return those of a sweep's tasks that have records, by their state."""
        jobs = tables.jobs.c
        query = sa.select(jobs.state, sa.func.json_group_array(jobs.task, type_=sa.JSON))
        query = query.where(jobs.serial == sweep.serial, jobs.task.is_not(None))
        with self._reading() as connection:
            rows = connection.execute(query.group_by(jobs.state))
            return {JobState(state): TaskNumbers.of(numbers) for state, numbers in rows}

    def jobs_with_ids(self, job_ids: list[str]) -> list[JobRecord]:
        return self._read_jobs(tables.jobs.select().where(tables.jobs.c.id.in_(_listed(job_ids))))

    def jobs_whose_dependency_failed(self, uid: int | None) -> list[JobRecord]:
        """Return a user's jobs that ended for that reason, in the order of submission."""
        jobs = tables.jobs.c
        query = tables.jobs.select().where(
            jobs.state == JobState.CANCELLED,
            jobs.uid == uid,
            jobs.task.is_(None),
            jobs.reason["kind"].as_string() == DependencyFailed("").kind,
        )
        return self._read_jobs(query.order_by(jobs.serial))

    def run_totals(self, job_ids: list[str]) -> dict[str, RunTotals]:
        """Sum up the runs that have ended, for each of these jobs that has any."""
        runs = tables.runs.c
        query = sa.select(
            runs.job_id,
            sa.func.sum(runs.ended_at - runs.started_at),
            sa.func.sum(runs.lost),
            sa.func.max(runs.peak_memory),
        ).where(runs.job_id.in_(_listed(job_ids)), runs.ended_at.is_not(None))
        with self._reading() as connection:
            rows = connection.execute(query.group_by(runs.job_id))
            return {job_id: RunTotals(*totals) for job_id, *totals in rows}

    def expired_jobs(self, days: int, ended_before: float, limit: int) -> list[str]:
        """Return the ids of jobs and sweeps that are past retention.

        The last job to be submitted is never among them, so that no id is given out twice.
        """
        jobs = tables.jobs.c
        with self._reading() as connection:
            cutoff = min(ended_before, retention_cutoff(connection, jobs.ended_at, days))
            last = sa.select(sa.func.max(jobs.serial)).scalar_subquery()
            query = sa.select(jobs.id).where(
                jobs.ended_at < cutoff, jobs.serial < last, jobs.task.is_(None)
            )
            return list(connection.scalars(query.limit(limit)))

    def last_serial(self) -> int:
        with self._reading() as connection:
            return int(connection.scalar(sa.select(sa.func.max(tables.jobs.c.serial))) or 0)

    def runs_of(self, job_id: str) -> list[RunRecord]:
        query = tables.runs.select().where(tables.runs.c.job_id == job_id)
        return self._read(RunRecord, query.order_by(tables.runs.c.attempt))

    def runs_ended_since(self, moment: float) -> list[RunRecord]:
        return self._read(RunRecord, tables.runs.select().where(tables.runs.c.ended_at >= moment))

    def decisions_on(self, job_id: str, limit: int) -> list[DecisionRecord]:
        """Return the latest decisions about a job, oldest first."""
        query = tables.decisions.select().where(tables.decisions.c.job_id == job_id)
        query = query.order_by(tables.decisions.c.id.desc()).limit(limit)
        return self._read(DecisionRecord, query)[::-1]

    def decisions_since(self, moment: float) -> list[DecisionRecord]:
        query = tables.decisions.select().where(tables.decisions.c.at >= moment)
        return self._read(DecisionRecord, query)

    def reason_for_start(self, run: RunRecord) -> Reason | None:
        decisions = tables.decisions.c
        query = tables.decisions.select().where(
            decisions.job_id == run.job_id,
            decisions.action == "start",
            decisions.at == run.started_at,
        )
        found = self._read(DecisionRecord, query)
        return found[0].reason if found else None

    def value_of(self, name: str) -> Any:
        """Return the value of a KeyValue, or None if there is none of that name."""
        found = self._read(KeyValue, tables.facts.select().where(tables.facts.c.name == name))
        return found[0].value if found else None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._database.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise StoreError(str(error.orig)) from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sa.Connection]:
        try:
            with self._database.connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise unreadable(self._path, error) from None

    def _read_rows(self, query: sa.Select[Any]) -> list[dict[str, Any]]:
        with self._reading() as connection:
            result = connection.execute(query)
            # SQLAlchemy's names are of a subclass of str, which msgspec does not take as keys.
            names = list(map(str, result.keys()))
            return [dict(zip(names, row, strict=True)) for row in result]

    def _read(self, kind: type[R], query: sa.Select[Any]) -> list[R]:
        return [msgspec.convert(row, kind) for row in self._read_rows(query)]

    def _read_jobs(self, query: sa.Select[Any]) -> list[JobRecord]:
        jobs = [job_from_row(row) for row in self._read_rows(query)]
        for job in jobs:
            # No column holds how long its earlier runs lasted.
            before_reopening = job.launch.get("attempts_when_reopened", 0)
            ended_runs = job.progress.attempts - (job.state is not JobState.WAITING)
            if job.state in LIVE_STATES and ended_runs > before_reopening:
                runs = self.runs_of(job.id)[before_reopening:]
                job.progress = with_time_used(job.progress, runs)
        return jobs

    def _read_one_job(self, condition: sa.ColumnElement[bool]) -> JobRecord | None:
        found = self._read_jobs(tables.jobs.select().where(condition))
        return found[0] if found else None


def _conditions(wanted: JobFilter) -> Iterator[sa.ColumnElement[bool]]:
    """Yield a filter's conditions. No task meets them, and a sweep of any state may."""
    jobs = tables.jobs.c
    yield jobs.task.is_(None)
    if team := wanted.get("team"):
        yield jobs.spec["team"].as_string().in_([team, *wanted.get("teams_below", ())])
    for key in ("user", "tier"):
        if value := wanted.get(key):
            yield jobs.spec[key].as_string() == value
    if name := wanted.get("name"):
        yield (jobs.name == name) | jobs.name.bool_op("GLOB")(name)
    if states := wanted.get("states"):
        yield jobs.state.in_(states) | jobs.sweep.is_not(None)


def _listed(job_ids: list[str]) -> sa.Select[Any]:
    """SQLite takes only so many parameters, so the ids go as one."""
    return sa.select(sa.func.json_each(json.dumps(job_ids)).table_valued("value"))


def _with_tasks(job_ids: list[str]) -> sa.Select[Any]:
    jobs = tables.jobs.alias().c
    return sa.select(jobs.id).where(jobs.serial.in_(list(map(int, job_ids))))


def _to_row(record: Record) -> dict[str, Any]:
    if isinstance(record, JobRecord):
        return job_to_row(record)
    row: dict[str, Any] = msgspec.to_builtins(record)
    return row
