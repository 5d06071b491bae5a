"""This module says who gave way to whom. It goes by runs that ended so, and not by notices."""

from collections.abc import Iterable
from functools import partial

from giveway._service.job_source import ListedJob
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report, in_gpus
from giveway._store.ledger.job_history import runs_ended_since, runs_of_jobs
from giveway._web.jobs.attempts import GAVE_WAY, attempts_in, preemptor_in
from giveway._web.jobs.catalogue import RECENT, ask_ledger

_SHOWN = 30
_RUNS_READ = 2000

Mention = tuple[str, float]
"""A job's id, and a moment by which that job had been submitted."""


async def latest_preemptions(monitoring: Monitoring) -> Report:
    now = monitoring.clock.now()
    query = partial(
        runs_ended_since,
        source=monitoring.source,
        since=now - RECENT,
        limit=_RUNS_READ,
        endings=GAVE_WAY,
    )
    attempts = attempts_in(await ask_ledger(monitoring, query))
    latest = sorted(attempts, key=lambda attempt: attempt.ends_at, reverse=True)[:_SHOWN]
    mentions = [(preemptor_in(each.telling_run.reason) or "", each.ends_at) for each in latest]
    preemptors = await introduce(monitoring, mentions)
    source = monitoring.job_source
    return {
        "now": now,
        "preemptions": [
            {
                "at": attempt.ends_at,
                "job": introduction(attempt.as_listed(), source.reuses_ids),
                "reason": attempt.telling_run.reason,
                "gave_way_to": preemptors.get(mention),
                "lost": attempt.telling_run.redone if source.knows_lost_work else None,
            }
            for attempt, mention in zip(latest, mentions, strict=True)
        ],
    }


def introduction(job: ListedJob, reuses_ids: bool) -> Report:
    """Say whose a job is. `submitted` is given where a link needs it to find the job."""
    return {
        "id": job.id,
        "name": job.name,
        "user": job.user,
        "team": job.team,
        "tier": job.tier,
        "gpus": in_gpus(job.gpus),
        "submitted": job.submitted_at if reuses_ids else None,
    }


async def introduce(monitoring: Monitoring, mentions: Iterable[Mention]) -> dict[Mention, Report]:
    """Look jobs up among the current ones, and then in the ledger. One in neither is an id."""
    source = monitoring.job_source
    found: dict[Mention, Report] = {}
    unknown = []
    for job_id, at in set(mentions):
        details = source.find(job_id) if job_id else None
        if details and not (source.reuses_ids and details.job.submitted_at > at):
            found[job_id, at] = introduction(details.job, source.reuses_ids)
        elif job_id:
            found[job_id, at] = {"id": job_id}
            unknown.append((job_id, at))
    if unknown and not monitoring.ledger_writer.problem:
        job_ids = [job_id for job_id, _ in unknown]
        query = partial(runs_of_jobs, source=monitoring.source, job_ids=job_ids, limit=_RUNS_READ)
        jobs = [each.as_listed() for each in attempts_in(await ask_ledger(monitoring, query))]
        for job_id, at in unknown:
            if earlier := [job for job in jobs if job.id == job_id and job.submitted_at <= at]:
                found[job_id, at] = introduction(earlier[-1], source.reuses_ids)
    return found
