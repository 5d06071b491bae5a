"""This module works out each waiting job's place in Slurm's queue, which Slurm does not report."""

import time
from collections.abc import Iterable

from giveway._protocol.status import StartEstimateStatus
from giveway._slurm.jobs import Job
from giveway._slurm.reasons import reason_of

NO_ESTIMATE = 300 * 86400
"""Slurm takes a job with no time limit to last a year, and estimates from that."""

_OUTSIDE = ("on-hold", "dependency", "dependency-failed", "not-before", "back-off", "sweep-turn")


def places_of(jobs: Iterable[Job]) -> dict[str, tuple[int, int]]:
    """Return each job's place, and how many wait, among those in line in its partitions."""
    in_line = sorted(filter(is_in_line, jobs), key=_rank)
    partitions = {job.partition: frozenset(job.partition.split(",")) for job in in_line}
    rivals_of = {
        own: [other for other in partitions if partitions[own] & partitions[other]]
        for own in partitions
    }
    counted = dict.fromkeys(partitions, 0)
    ahead = {}
    for job in in_line:
        ahead[job.id] = counted[job.partition]
        tasks = job.tasks
        for partition in rivals_of[job.partition]:
            counted[partition] += tasks
    return {job.id: (ahead[job.id] + 1, counted[job.partition]) for job in in_line}


def outlook_of(job: Job, places: dict[str, tuple[int, int]]) -> StartEstimateStatus:
    start_at = job.start if job.start and job.start < time.time() + NO_ESTIMATE else None
    place, waiting = places.get(job.id, (None, 0))
    return {"place": place, "waiting": waiting, "start_at": start_at, "rough": True}


def is_in_line(job: Job) -> bool:
    return job.is_pending and reason_of(job)["kind"] not in _OUTSIDE


def _rank(job: Job) -> tuple[int, float, int]:
    return -job.priority, job.submit or 0, int(job.array_id or job.raw_id)
