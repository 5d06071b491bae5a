"""Commands add what `serve --slurm` has published, or say in one line why they cannot."""

import json
import time

import pytest

from giveway._backends.slurm import server
from tests.support import assert_refused, giveway

IDLE = {"since": 1, "stop_at": None, "snoozed_until": None, "text": "it rests"}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path))
    monkeypatch.setenv("GIVEWAY_SLURM_STATUS", str(tmp_path / "status.json"))
    return tmp_path / "status.json"


def published(age=0):
    job = {"started_at": 5, "utilisation": 0, "idle": IDLE}
    return json.dumps(
        {"version": "1", "host": "head", "shadow": False, "problems": ["late"], "teams": []}
        | {"written_at": time.time() - age, "stale_at": time.time() - age + 150}
        | {"jobs": {"1": job, "2": job, "3_4": job}, "decisions": {}}
    )


def status():
    starts = {"1": 5, "2": 6, "3": 5, "3.4": 5}
    jobs = [
        {"id": i, "state": "running", "started_at": at, "idle": None} for i, at in starts.items()
    ]
    return {"server": {}, "problems": [], "teams": [], "models": [], "jobs": jobs}


def test_idleness_is_added_to_the_run_that_it_is_about(path):
    path.write_text(published())

    shown = server.add_to_status(status(), pytest.fail)

    texts = [job["idle"] and job["idle"]["text"] for job in shown["jobs"]]
    assert texts == ["it rests", None, "in task 3.4, it rests", "it rests"]
    assert shown["problems"] == ["late"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "does not exist"),
        ("", "is not a file that"),
        ('{"jobs": {}}', "is not a file that"),
        (published(age=7200), "the server on head has been silent for 2h"),
    ],
    ids=["missing", "empty", "another file", "stale"],
)
def test_without_a_current_file_the_rest_is_shown(path, text, cause):
    if text is not None:
        path.write_text(text)
    remarks = []

    assert server.add_to_status(status(), remarks.append) == status()
    [remark] = remarks
    assert cause in remark


def test_a_site_with_no_server_hears_nothing_of_one_unless_it_has_died(path, monkeypatch):
    monkeypatch.delenv("GIVEWAY_SLURM_STATUS")
    assert server.add_to_status(status(), pytest.fail) == status()
    (path.parent / "slurm").mkdir()
    (path.parent / "slurm/status.json").write_text(published(age=7200))
    remarks = []

    server.add_to_status(status(), remarks.append)

    [remark] = remarks
    assert "has been silent for 2h" in remark


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--poll 5s", "--poll is for Slurm"),
        ("--slurm -d", "is not for Slurm"),
        ("--slurm --shadow --webhook http://127.0.0.1/x", "shadow mode posts nothing"),
        ("--slurm", "scontrol is not on PATH"),
    ],
)
def test_serve_refuses_what_it_cannot_do(path, monkeypatch, flags, cause):
    monkeypatch.setenv("PATH", str(path.parent))

    assert_refused(giveway("serve", *flags.split()), cause)
