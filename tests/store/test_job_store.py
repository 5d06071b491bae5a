import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from giveway._model.calendar import Period
from giveway._model.events import Stopping
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Cleared, Preempted, PreemptionReason
from giveway._model.resources import Request, Task
from giveway._protocol.errors import UserError
from giveway._store import tables
from giveway._store.database import open_database
from giveway._store.job_store import JobStore, StoreError
from giveway._store.records import DecisionRecord, JobRecord, RunRecord

REASON = Preempted("2", PreemptionReason.FAIR_SHARE)


def record(serial):
    request = Request((Task(2, cpu=1500),))
    job = Job(id=str(serial), team="a", user="u", tier="standard", request=request, submitted_at=5)
    progress = JobProgress(waiting_since=5)
    return JobRecord(id=job.id, serial=serial, spec=job, progress=progress, reason=REASON)


def test_migrations_build_exactly_the_declared_tables(tmp_path):
    database = open_database(tmp_path / "db")

    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    database.dispose()


def test_records_come_back_as_they_were_written(tmp_path):
    decision = DecisionRecord(at=9, job_id="1", action="notice", reason=REASON)
    with closing(JobStore(tmp_path / "db")) as store:
        store.write([record(1), decision])

    with closing(JobStore(tmp_path / "db")) as store:
        assert store.live_jobs() == [record(1)]
        assert store.decisions_on("1", 10) == [decision]


def test_time_run_is_counted_again_after_any_stop_but_not_from_before_a_rerun(tmp_path):
    job = record(1)
    job.progress = JobProgress(attempts=2, waiting_since=5, time_saved=15)
    job.launch = {"attempts_when_reopened": 1}
    cleared = Stopping(Cleared(Period("drain 1", 0, None)), 0)
    alike = {"placement": (), "devices": [], "protected": False, "starving": False}
    runs = [
        RunRecord(job_id="1", attempt=n, started_at=0, ended_at=end, stopping=cleared, **alike)
        for n, end in ((1, 100), (2, 20))
    ]
    with closing(JobStore(tmp_path / "db")) as store:
        store.write([job, *runs])

        progress = store.job("1").progress
    assert (progress.time_run, progress.time_saved, progress.preemptions) == (20, 15, 0)


def test_failed_write_keeps_none_of_its_records(tmp_path):
    of_no_job = DecisionRecord(at=9, job_id="7", action="notice", reason=REASON)
    with closing(JobStore(tmp_path / "db")) as store:
        with pytest.raises(StoreError):
            store.write([record(1), of_no_job])

        assert store.live_jobs() == []


def test_database_of_a_newer_version_is_refused(tmp_path):
    JobStore(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'from-the-future'")

    with pytest.raises(UserError, match="written by a newer Giveway"):
        JobStore(tmp_path / "db")
