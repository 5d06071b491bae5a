"""This module tells the story of one job: how it stands now, and its past in the ledger."""

import asyncio
import math
from functools import partial
from typing import NamedTuple

from giveway._protocol.errors import UserError
from giveway._service.job_source import LIVE, STOPPING, WAITING, JobDetails, ListedJob
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report, in_gpus
from giveway._store.ledger import job_history
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import DecisionRow
from giveway._web.jobs.attempts import (
    GAVE_WAY,
    Attempt,
    attempts_in,
    preemptor_in,
    with_replaced_pods,
)
from giveway._web.jobs.catalogue import Catalogue, LedgerIsSlow, ask_ledger
from giveway._web.jobs.commands import commands_for
from giveway._web.jobs.listing import Fold, Search
from giveway._web.jobs.preemptions import Mention, introduce, introduction

_RUNS_READ = 5000
_DECISIONS_SHOWN = 50
_NODES_NAMED = 8
_DECIDED_WITHIN = 60.0
"""A decision about a job may be recorded so long after its last run has ended."""
_ACTIONS_IN_ORDER = ("requeue", "queue", "wait", "promote", "start", "notice", "stop", "close")


class _Past(NamedTuple):
    """This is what the ledger has of a job. `details` is None if nothing knows the job."""

    details: JobDetails | None
    attempts: list[Attempt]
    decisions: list[DecisionRow]


async def story_of(
    monitoring: Monitoring, catalogue: Catalogue, job_id: str, submitted: int | None
) -> Report:
    """Return a job's page. `submitted` tells apart the jobs that have had one id."""
    source = monitoring.job_source
    job_id = source.own_spelling(job_id)
    details = source.find(job_id)
    now = monitoring.clock.now()
    story: Report = {"now": now, "date": now + monitoring.clock.date_ahead(), "problem": None}

    fold = None
    if details is None or details.job.sweep == job_id:
        listing = (await catalogue.edition()).listing
        fold = (await asyncio.to_thread(listing.find, Search(sweep=job_id))).folds.get(job_id)
    past = _Past(_as_one_job(fold, details) if fold else details, [], [])
    others: dict[Mention, Report] = {}
    in_line = details.job if details else None
    outlook = await _outlook_of(catalogue, fold.next_to_start if fold else in_line)
    try:
        if not fold:
            read = partial(_read_past, monitoring, job_id, details, submitted)
            past = await ask_ledger(monitoring, read)
        others = await introduce(monitoring, _mentions(past, outlook, now))
    except UserError as error:
        story["problem"] = f"Its past cannot be shown: {error}"
        story["is_ledger_slow"] = isinstance(error, LedgerIsSlow)
    if past.details is None:
        return story | {"job": None}

    details = past.details
    job = details.job
    if outlook and job.state in LIVE:
        victims = outlook.get("giving_way", [])
        outlook["giving_way"] = [
            others.get((each["id"], now), {"id": each["id"]}) for each in victims
        ]
    return story | {
        "job": introduction(job, source.reuses_ids)
        | {"state": job.state, "since": job.since, "submitted_at": job.submitted_at},
        "sweep": job.sweep,
        "tasks": fold.counts if fold else None,
        "reason": details.reason,
        "giving_way_to": others.get((_preemptor_now(details), now)),
        "outlook": outlook if job.state in LIVE else None,
        "standing": details.standing,
        "nodes": _named(details.nodes),
        "time_limit": details.time_limit,
        "deadline": details.deadline,
        "idle": details.idle,
        "use": monitoring.utilisation.get(job.id) if job.state in LIVE else None,
        "checkpoints": details.checkpoints,
        "knows_lost_work": source.knows_lost_work,
        "attempts": _attempt_reports(past.attempts, others),
        "decisions": [
            {"at": each.at, "action": each.action, "reason": each.reason} for each in past.decisions
        ],
        "commands": commands_for(details, source.command_flag),
    }


async def _outlook_of(catalogue: Catalogue, job: ListedJob | None) -> Report | None:
    outlooks = await catalogue.outlooks() if job and job.state == WAITING else None
    if not (job and outlooks and job.id in outlooks.places):
        return None
    return {**await asyncio.to_thread(outlooks.report, job.id), "at": outlooks.at}


def _as_one_job(fold: Fold, stored: JobDetails | None) -> JobDetails:
    representative = fold.representative
    job = ListedJob(
        fold.id,
        representative.state,
        representative.user,
        representative.team,
        representative.tier,
        representative.gpus,
        min(task.submitted_at for task in fold.tasks),
        fold.since,
        representative.name,
        fold.id,
    )
    return JobDetails(job=job, reason="", handle=fold.id, is_held=bool(stored and stored.is_held))


def _read_past(
    monitoring: Monitoring,
    job_id: str,
    details: JobDetails | None,
    submitted: int | None,
    ledger: Ledger,
) -> _Past:
    """This runs on the ledger's thread."""
    source = monitoring.job_source
    runs = job_history.runs_of_jobs(ledger, monitoring.source, [job_id], _RUNS_READ)
    asked_for = [run for run in runs if int(run.submitted_at) == submitted]
    if details and asked_for and int(details.job.submitted_at) != submitted:
        details = None  # The job that has its id now is another.
    if details is None and runs:
        details = _details_in(attempts_in(asked_for or runs)[-1])
    if details is None:
        return _Past(None, [], [])

    job = details.job
    if source.keeps_submit_time:
        runs = [run for run in runs if run.submitted_at == job.submitted_at]
    attempts = attempts_in(runs)
    if source.reuses_ids and details.owner_key:
        of_kin = job_history.runs_of_kin(
            ledger, monitoring.source, details.owner_key, job.submitted_at, _RUNS_READ
        )
        attempts = with_replaced_pods(attempts, attempts_in(of_kin), details.attempts)

    job_ids = {job_id, *(attempt.first.job for attempt in attempts)}
    since = min([job.submitted_at, *(run.submitted_at for run in runs)])
    until = monitoring.clock.now()
    if source.reuses_ids and job.state not in LIVE:
        until = min(until, max(attempt.ends_at for attempt in attempts) + _DECIDED_WITHIN)
    decisions = job_history.decisions_on(
        ledger, monitoring.source, job_ids, since, until, _DECISIONS_SHOWN
    )
    return _Past(details, attempts, sorted(decisions, key=_order_of_decision))


def _order_of_decision(decision: DecisionRow) -> tuple[float, int]:
    """The decisions of one step have one time, and the ledger does not keep their order."""
    action = decision.action
    return decision.at, _ACTIONS_IN_ORDER.index(action) if action in _ACTIONS_IN_ORDER else 0


def _details_in(last: Attempt) -> JobDetails:
    job = last.as_listed()
    if job.state in LIVE:  # The ledger has yet to hear of its end.
        job.state = "ended"
    run = last.first
    return JobDetails(
        job=job,
        reason=job.reason or "",
        handle=job.id,
        time_limit=run.time_limit,
        checkpoints={"checkpoint": run.checkpoint},
        owner_key=run.kin,
    )


def _preemptor_now(details: JobDetails) -> str:
    return (details.job.state == STOPPING and preemptor_in(details.reason)) or ""


def _mention_in(attempt: Attempt) -> Mention:
    return preemptor_in(attempt.telling_run.reason) or "", attempt.ends_at


def _mentions(past: _Past, outlook: Report | None, now: float) -> list[Mention]:
    victims = outlook.get("giving_way", []) if outlook else []
    return [
        *map(_mention_in, past.attempts),
        *((victim["id"], now) for victim in victims),
        (_preemptor_now(past.details) if past.details else "", now),
    ]


def _attempt_reports(attempts: list[Attempt], others: dict[Mention, Report]) -> list[Report]:
    reports = []
    number = 0
    for attempt in attempts:
        number = max(number + 1, attempt.first.attempt)
        run = attempt.telling_run
        has_ended = attempt.ends_at < math.inf
        sizes = [(sum(each.gpus.values()), each) for each in attempt.runs]
        measured = sum(gpus * (each.measured or 0) for gpus, each in sizes)
        used = sum(gpus * (each.used or 0) for gpus, each in sizes)
        reports.append(
            {
                "number": number,
                "job": run.job,
                "state": attempt.state,
                "gpus": in_gpus(attempt.gpus),
                "nodes": _named(list(dict.fromkeys(each.node for each in attempt.runs))),
                "waited": min(each.waited or 0 for each in attempt.runs),
                "started_at": attempt.first.started_at,
                "ended_at": attempt.ends_at if has_ended else None,
                "reason": run.reason if has_ended else None,
                "gave_way": has_ended and run.ending in GAVE_WAY,
                "gave_way_to": others.get(_mention_in(attempt)) if has_ended else None,
                "lost": max(each.redone for each in attempt.runs),
                "measured": measured / (attempt.gpus or 1),
                "use": 100 * used / measured if measured else None,
            }
        )
    return reports


def _named(nodes: list[str]) -> str:
    more = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
