import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from giveway._model.checkpoints import CheckpointStats
from giveway._model.events import Stopping
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Preempted, PreemptionReason, Resized
from giveway._model.resources import Binding, Request, Task
from giveway._store.job_store import JobStore
from giveway._store.records import JobRecord, RunRecord
from tests.support import ROOT

PREEMPTED = Preempted("2", PreemptionReason.TIER)
RESIZED = Resized()


def elastic_job(progress):
    request = Request((Task(1),))
    job = Job(id="1", team="a", user="u", tier="t", request=request, submitted_at=5, max_devices=2)
    return JobRecord(id="1", serial=1, spec=job, progress=progress)


def run_of_ten_seconds(attempt, stop_reason):
    started_at = 100 * attempt
    return RunRecord(
        job_id="1",
        attempt=attempt,
        placement=(Binding("local", (0,), Task(1)),),
        devices=["virtual-0"],
        protected=False,
        starving=False,
        started_at=started_at,
        stopping=Stopping(stop_reason, started_at + 10),
        ended_at=started_at + 10,
    )


def rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        jobs = database.execute("SELECT * FROM jobs ORDER BY serial").fetchall()
        runs = database.execute("SELECT * FROM runs ORDER BY job_id, attempt").fetchall()
    return [dict(row) for row in jobs + runs]


def test_progress_is_spread_over_its_columns_and_comes_back_whole(tmp_path):
    checkpoints = CheckpointStats(at=7.0)
    job = elastic_job(
        JobProgress(attempts=3, preemptions=2, waiting_since=9, checkpoints=checkpoints)
    )

    with closing(JobStore(tmp_path / "db")) as store:
        store.write([job])
        assert store.job("1") == job

    (row,) = rows_in(tmp_path / "db")
    assert (row["attempts"], row["preemptions"], row["waiting_since"]) == (3, 2, 9)
    assert json.loads(row["saving"]) == {"at": 7.0}


@pytest.mark.parametrize(
    ("stop_reasons", "time_used"),
    [([RESIZED, RESIZED], 20), ([RESIZED, PREEMPTED], 0), ([RESIZED, PREEMPTED, RESIZED], 10)],
)
def test_time_used_is_recounted_from_the_runs(tmp_path, stop_reasons, time_used):
    runs = [run_of_ten_seconds(n, reason) for n, reason in enumerate(stop_reasons, start=1)]

    with closing(JobStore(tmp_path / "db")) as store:
        store.write([elastic_job(JobProgress(attempts=len(runs))), *runs])
        (job,) = store.live_jobs()

    assert job.progress.time_used == time_used


def test_rows_of_the_first_release_are_written_back_unchanged(tmp_path):
    path = tmp_path / "db"
    shutil.copyfile(ROOT / "tests/released/0.1.0/state/giveway.db", path)
    before = rows_in(path)

    with closing(JobStore(path)) as store:
        jobs = [*store.ended_jobs(None), *store.live_jobs()]
        store.write([*jobs, *(run for job in jobs for run in store.runs_of(job.id))])

    assert len(jobs) == 6
    after = rows_in(path)
    assert [
        {key: new[key] for key in old} for old, new in zip(before, after, strict=True)
    ] == before
