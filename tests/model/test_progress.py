"""Each stored form of a JobProgress keeps all of its fields, but for those named here."""

import msgspec
import pytest

from giveway._kube.stored.binding_record import BindingRecord, Signer
from giveway._kube.stored.restart_record import RestartRecord, decode_records, encode_records
from giveway._kube.translate.attributes import JobAttributes
from giveway._model.checkpoints import CheckpointStats
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.resources import Request, Task
from giveway._store.job_rows import job_from_row, job_to_row
from giveway._store.records import JobRecord

FULL = JobProgress(
    attempts=3,
    preemptions=2,
    retries=1,
    time_outs=5,
    waiting_since=9.0,
    failed_nominations=4,
    nomination_failed_at=8.0,
    time_used=60.0,
    time_run=600.0,
    time_saved=500.0,
    checkpoints=CheckpointStats(at=7.0),
)
RETRIES = ("retries",)
"""On Kubernetes it is a pod's owner that tries again, and counts that."""


def fields_that_differ(one, other):
    names = (field.name for field in msgspec.structs.fields(JobProgress))
    return {name for name in names if getattr(one, name) != getattr(other, name)}


def through_a_job_row(progress):
    job = Job(id="1", team="a", user="u", tier="t", request=Request((Task(1),)), submitted_at=5)
    record = JobRecord(id="1", serial=1, spec=job, progress=progress)
    return job_from_row(job_to_row(record)).progress


def through_a_pods_annotation(progress):
    attributes = JobAttributes(team="a", user="u", tier="t")
    record = BindingRecord(attributes=attributes, submitted_at=5, started_at=6, progress=progress)
    signer = Signer(b"key", made_at=0)
    return signer.verify("uid", signer.sign("uid", record)).progress


def through_the_state_config_map(progress):
    record = RestartRecord(owner_key="k", stopped_at=6, submitted_at=5, progress=progress)
    return decode_records(encode_records({"uid": record}).decode())["uid"].progress


def test_the_example_sets_every_field():
    assert fields_that_differ(FULL, JobProgress()) == set(JobProgress.__struct_fields__)


@pytest.mark.parametrize(
    ("store", "not_kept"),
    [
        # Both times are counted again from the runs. A restart ends a nomination's back-off.
        (
            through_a_job_row,
            {"time_used", "time_run", "failed_nominations", "nomination_failed_at"},
        ),
        # A running pod waits for nothing, and no pod is resized.
        (
            through_a_pods_annotation,
            {"time_used", "waiting_since", "nomination_failed_at", *RETRIES},
        ),
        # A replacement waits from when it is made.
        (through_the_state_config_map, {"time_used", "waiting_since", *RETRIES}),
    ],
)
def test_progress_comes_back(store, not_kept):
    assert fields_that_differ(store(FULL), FULL) == not_kept
