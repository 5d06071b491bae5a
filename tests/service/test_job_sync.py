"""JobSync sends the engine only what differs between the jobs that it knows and those desired."""

from msgspec.structs import replace

from giveway._model.checkpoints import CheckpointStats
from giveway._model.events import (
    Adopted,
    CheckpointStatsChanged,
    JobRemoved,
    Saved,
    Snoozed,
    Submitted,
)
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.resources import Binding, Request, Task
from giveway._service.job_sync import DesiredJob, JobSync


def waiting(job_id):
    request = Request((Task(1),))
    job = Job(id=job_id, team="a", user="u", tier="t", request=request, submitted_at=0)
    return DesiredJob(event=Submitted(job))


def running(job_id, progress=None, **fields):
    placement = (Binding("n0", (), Task(1)),)
    adopted = Adopted(waiting(job_id).job, placement, 1, progress or JobProgress(attempts=1))
    return DesiredJob(event=adopted, **fields)


def knowing(*jobs):
    sync = JobSync()
    sync.reconcile([], {desired.job.id: desired for desired in jobs})
    return sync


def test_removals_come_first_then_running_jobs_and_other_jobs_are_untouched():
    sync = knowing(running("gone"), running("elsewhere"))

    events = sync.reconcile(["gone"], {"new": waiting("new"), "found": running("found")})

    assert events == [JobRemoved("gone"), running("found").event, waiting("new").event]
    assert sync.known.keys() == {"elsewhere", "new", "found"}


def test_an_unchanged_job_is_sent_again_only_on_request_and_then_with_its_snooze():
    job = running("a", snoozed_until=9)
    sync = knowing(job)
    assert sync.reconcile(["a"], {"a": job}) == []

    sync.resend(["a"])

    assert sync.reconcile(["a"], {"a": job}) == [job.event, Snoozed("a", 9)]
    assert sync.reconcile(["a"], {"a": job}) == []


def test_a_checkpoint_updates_a_job_and_any_other_progress_replaces_it():
    sync = knowing(running("a"))
    stats = CheckpointStats(at=5, took=2)
    progress = JobProgress(attempts=1, checkpoints=stats)

    events = sync.reconcile(["a"], {"a": running("a", progress, saved=Saved("a", 5))})
    assert events == [CheckpointStatsChanged("a", stats), Saved("a", 5)]

    preempted = running("a", replace(progress, preemptions=1))
    assert sync.reconcile(["a"], {"a": preempted}) == [preempted.event]
