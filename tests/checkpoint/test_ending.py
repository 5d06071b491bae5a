"""A pod that finds a finished training tells its own job's from another's."""

from pathlib import Path

import pytest

from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._trainers import ending


def test_a_pod_that_retries_its_job_is_no_new_job(give_notice, monkeypatch, tmp_path):
    monkeypatch.delenv("GIVEWAY_SAVED_FILE")
    monkeypatch.setenv("GIVEWAY_ATTEMPT", "1")

    def start_pod(job_id, token):
        give_notice.clear()
        (tmp_path / "notice").touch()
        (tmp_path / "token").write_text(token)
        monkeypatch.setenv("GIVEWAY_JOB_ID", job_id)

    start_pod("vision/train-bcdfgh", "first")
    saved = ending.this_origin([9])

    start_pod("vision/train-bcdfgh", "second")
    assert ending.stop_holds(saved, [9])
    ending.report_nothing_to_train(Path("run"), 9, saved, rank=1)

    start_pod("vision/train-jkmnpq", "third")
    assert not ending.stop_holds(saved, [9])
    with pytest.raises(CheckpointError, match="had already ended"):
        ending.report_nothing_to_train(Path("run"), 9, saved, rank=1)
