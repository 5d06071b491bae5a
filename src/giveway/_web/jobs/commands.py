"""This module offers the commands that act on a job. The dashboard itself changes nothing."""

import shlex
from collections.abc import Iterator

from giveway._service.job_source import LIVE, RUNNING, WAITING, JobDetails
from giveway._service.reports import Report
from giveway._store.ledger.rows import EXTERNAL_TIER


def commands_for(details: JobDetails, flag: str | None) -> list[Report]:
    """Return each command with its purpose, quoted for a POSIX shell."""
    if flag is None or details.job.tier == EXTERNAL_TIER:
        return []
    return [
        {
            "purpose": purpose,
            "command": shlex.join(filter(None, ["giveway", verb, flag, details.handle, *rest])),
        }
        for purpose, verb, *rest in _offers(details, flag)
    ]


def _offers(details: JobDetails, flag: str) -> Iterator[tuple[str, ...]]:
    job = details.job
    is_sweep = job.sweep == job.id or job.count > 1
    yield "See all that is known of it", "why"
    if is_sweep:
        yield "List its tasks", "status"
    elif job.state != WAITING:
        yield (
            ("Follow its output", "logs", "-f")
            if job.state in LIVE
            else ("Read its output", "logs")
        )
    if job.state in LIVE:
        if details.is_held:
            yield "Let it queue", "release"
        elif job.state == WAITING:
            yield "Keep it from starting", "hold"
        if details.idle:
            yield "Keep it though it is idle", "snooze", "8h"
        if job.state == RUNNING:
            yield "Stop it, and queue it again", "requeue"
        yield "Cancel it", "cancel"
    # The ledger knows an ended pod, and not the Job that could be run again.
    elif flag != "--kubernetes" or is_sweep:
        if job.state != "done":
            yield "Run it on from its checkpoint", "resume"
        if is_sweep and job.state == "failed":
            yield "Run its failed tasks again", "rerun", "--failed"
        yield "Run it again from the start", "rerun"
