"""Calls and results are their owner's alone, and do not pile up."""

import os
import pwd
import stat
import time
from functools import partial

import pytest

from giveway import jobs
from giveway.jobs import _call_jobs
from tests.jobs.support import call_folders
from tests.support import lacking


@pytest.fixture
def finished(here):
    """Return a job that has returned 1, with its folder and the file of its result."""
    here.serve()
    job = jobs.submit(partial(abs, -1))
    assert job.result() == 1
    [folder] = call_folders(here)
    [result] = folder.glob("outcome-*")
    return job, folder, result


def test_only_the_owner_can_read_them_whatever_the_umask(here):
    here.serve()
    umask = os.umask(0)
    try:
        jobs.submit(dict).result()
    finally:
        os.umask(umask)

    [folder] = call_folders(here)
    paths = [folder.parent.parent, folder.parent, folder, *folder.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700] * 3 + [0o600] * 2


def test_a_result_that_others_could_have_written_is_refused(finished):
    job, folder, result = finished

    for path, mode in ((result, 0o620), (result, 0o602), (folder, 0o770)):
        before = path.stat().st_mode
        path.chmod(mode)
        with pytest.raises(jobs.JobError, match=f"{path} can be written by other users"):
            job.result()
        path.chmod(before)

    assert job.result() == 1
    result.symlink_to(result.rename(folder.parent / "elsewhere"))
    with pytest.raises(jobs.JobError, match="cannot read the result of job 1"):
        job.result()


def test_another_users_result_is_refused_even_to_root(finished):
    if os.geteuid():
        lacking("root")
    job, folder, result = finished
    other = pwd.getpwnam("nobody").pw_uid

    for path in (result, folder):
        os.chown(path, other, -1)
        with pytest.raises(jobs.JobError, match=f"{path} belongs to user id {other}"):
            job.result()


def test_a_call_that_others_could_have_written_is_not_made(here):
    here.serve()
    job = jobs.submit(partial(os.mkdir, "made"), after=here.hold().id)
    [folder] = call_folders(here)
    (folder / "call").chmod(0o666)

    here.release()

    with pytest.raises(jobs.JobFailed, match="can be written by other users"):
        job.result()
    assert not (here.work / "made").exists()


def test_a_damaged_or_removed_result_is_explained(finished):
    job, folder, result = finished

    for content in (result.read_bytes()[:-2], b""):
        result.write_bytes(content)
        with pytest.raises(jobs.JobFailed, match="the result of job 1 cannot be loaded"):
            job.result()
    result.unlink()
    (folder / "call").unlink()
    folder.rmdir()
    with pytest.raises(jobs.JobFailed, match=f"{folder} is gone"):
        job.result()


def test_a_folder_that_cannot_be_made_is_explained(here):
    (here.folder / "user-state").touch()

    with pytest.raises(jobs.JobError, match="XDG_STATE_HOME says where it goes"):
        jobs.submit(print)


def test_an_executor_drops_the_arguments_of_a_call_that_has_returned(here):
    here.serve()
    with jobs.Executor() as pool:
        future = pool.submit(len, bytes(1 << 20))

    [folder] = call_folders(here)
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1000
    assert jobs.Job(future.job.id).result() == 1 << 20
    here.giveway("rerun", future.job.id)
    assert future.job.result() == 1 << 20
    assert "has returned before" in future.job.logs()


def test_old_folders_go_unless_their_jobs_are_on_record(here, finished, monkeypatch):
    job, ended, _ = finished
    jobs.submit(print, begin="+60d")
    [waiting] = set(call_folders(here)) - {ended}
    forgotten, held_back = ended.with_name("call-forgotten"), ended.with_name("call-held")
    for folder, days in ((ended, 31), (waiting, 31), (forgotten, 31), (held_back, 29)):
        folder.mkdir(exist_ok=True)
        (folder / "call").touch()
        os.utime(folder, (0, time.time() - days * 86400))
    monkeypatch.setattr(_call_jobs, "_next_clean_up", 0)

    jobs.Executor()

    assert set(call_folders(here)) == {ended, waiting, held_back}
    assert job.result() == 1
