"""This module turns --after and --after-any into Slurm's dependencies.

Slurm cannot judge a job that its controller has forgotten, so one that has ended is judged here.
"""

from typing import NamedTuple

from giveway._backends.job_spec import JobSpec
from giveway._backends.slurm.finding import Finder, Found
from giveway._backends.slurm.ids import parse_id
from giveway._backends.slurm.reports import status_of_part
from giveway._protocol.errors import UserError

_MOST_TASKS_NAMED = 5000


class Dependencies(NamedTuple):
    """This is what a new job has to wait for."""

    options: list[str]
    failed: str | None
    """The id of a job that it was to run after, and that has ended without success."""
    needed: list[Found]
    """The jobs that have to succeed."""


def dependencies_of(spec: JobSpec, finder: Finder) -> Dependencies:
    targets = list(map(parse_id, [*spec.after, *spec.after_any]))
    awaited = finder.find_all(targets, afresh=True) if targets else []
    needed, others = awaited[: len(spec.after)], awaited[len(spec.after) :]
    terms = [
        ":".join([kind, *ids])
        for kind, jobs in (("afterok", needed), ("afterany", others))
        if (ids := [each for found in jobs for each in _live_ids(found)])
    ]
    options = [f"--dependency={','.join(terms)}"] if terms else []
    return Dependencies(options, next(filter(None, map(_failure_in, needed)), None), needed)


def _live_ids(found: Found) -> list[str]:
    job = found.target.job
    live = [part for part in found.parts if not part.job.has_ended]
    if live and found.target.tasks is None:
        return [job]
    ids = [f"{job}_{task}" for part in live for task in part.tasks or ()]
    if len(ids) > _MOST_TASKS_NAMED:
        raise UserError(
            f"on Slurm a job can wait for {_MOST_TASKS_NAMED:,} single tasks at most. "
            f"Name the whole sweep, {job}."
        )
    return ids


def _failure_in(found: Found) -> str | None:
    for part in (part for part in found.parts if part.job.has_ended):
        status = status_of_part(found, part)
        if status["reason"] and status["reason"]["kind"] == "exit-unknown":
            raise UserError(f"--after: no record says whether job {status['id']} has succeeded.")
        if status["state"] != "done":
            return status["id"]
    return None
