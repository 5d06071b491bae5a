"""This module lists a cluster's GPUs and jobs, and chooses jobs by a filter."""

import fnmatch
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from giveway import __version__
from giveway._backends.slurm.finding import Finder, Found, ended_jobs, with_recorded_ends
from giveway._backends.slurm.ids import parse_id
from giveway._backends.slurm.records import HOOK_SCRIPT
from giveway._backends.slurm.reports import LIVE, STATES, status_of, status_of_part
from giveway._policy.slurm import slurm_name
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.status import JobFilter, JobStatus, ModelStatus, SchedulerStatus
from giveway._protocol.task_numbers import TaskNumbers
from giveway._slurm.commands import SlurmError
from giveway._slurm.nodes import Node

_MOST_TASKS_LISTED = 5000
_HISTORY = 7 * 86400


def status(
    finder: Finder, all_jobs: bool, job_ids: Sequence[str], wanted: JobFilter
) -> SchedulerStatus:
    _check_states(wanted)
    result: SchedulerStatus = {
        "server": {"version": __version__, "now": time.time()},
        "problems": [],
        "teams": [],
        "jobs": [],
    }
    counts = Counter[str]()
    if job_ids:
        for found in finder.find_all(list(map(parse_id, job_ids))):
            result["jobs"] += itertools.islice(_tasks_of(found, wanted, counts), _MOST_TASKS_LISTED)
    else:
        with_history = all_jobs or not set(wanted.get("states", ())) <= set(LIVE)
        listed = _everything(finder, wanted, with_history, result["problems"])
        listed.sort(key=_place_in_list)
        jobs = (status_of(found) for found in listed if _matches(found, wanted))
        result["jobs"] = [job for job in jobs if _has_state(job, wanted)]
        counts.update(job["state"] for job in result["jobs"])
    result["job_counts"] = dict(counts)
    if not (job_ids or wanted):
        nodes = [node for node in finder.cluster.nodes() if node.gpus]
        result["server"] |= {"nodes": len(nodes), "cluster": finder.config.cluster_name}
        result["models"] = _models_of(nodes)
    return result


def select(finder: Finder, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
    _check_states(wanted)
    if job_ids:
        listed = finder.find_all(list(map(parse_id, job_ids)))
    else:
        jobs = finder.cluster.jobs(user=wanted.get("user"), each_task=True)
        # A job's --on-exit is to run even when all of its owner's jobs are cancelled.
        listed = finder.grouped(j for j in jobs if os.path.basename(j.command) != HOOK_SCRIPT)
    return [
        target.id
        for found in listed
        if _matches(found, wanted)
        for target in found.targets_of(
            part
            for part in found.parts
            if not part.job.has_ended and _has_state(status_of_part(found, part), wanted)
        )
    ]


def _everything(
    finder: Finder, wanted: JobFilter, with_history: bool, problems: list[str]
) -> list[Found]:
    """Return the controller's jobs, with what the accounts have of one user's."""
    jobs = finder.cluster.jobs(user=wanted.get("user"))
    user = wanted.get("user", finder.user)
    known = {job.id for job in jobs}
    try:
        runs = finder.history({job.array_id for job in jobs if job.array_id and job.user == user})
        if with_history and finder.config.has_accounting:
            runs = [*{*runs, *finder.cluster.runs(time.time() - _HISTORY, user=user)}]
        elif with_history:
            problems.append(
                "this cluster keeps no accounts, so jobs that ended earlier are left out."
            )
    except SlurmError as error:
        problems.append(f"jobs that ended earlier are left out: {error}")
        runs = []
    # The accounts may know of a job that was submitted after the controller had answered.
    ended = ended_jobs(run for run in runs if run.id not in known and run.end)
    listed = finder.grouped([*jobs, *ended])
    return [with_recorded_ends(each.target.job, each, each.record) or each for each in listed]


def _place_in_list(found: Found) -> tuple[float, float, int]:
    """Those that wait are in Slurm's order, and those that have ended in the order of that."""
    jobs = [part.job for part in found.parts]
    if live := [job for job in jobs if not job.has_ended]:
        priority = max((job.priority for job in live if job.is_pending), default=0)
        return 0, -priority, found.target.number
    return 1, max(job.end or 0 for job in jobs), found.target.number


def _tasks_of(found: Found, wanted: JobFilter, counts: Counter[str]) -> Iterator[JobStatus]:
    """Count a job or all of its chosen tasks, and return an iterator over them."""
    parts = [(part, status_of_part(found, part)) for part in found.parts]
    parts = [(part, status) for part, status in parts if _has_state(status, wanted)]
    for part, status in parts:
        counts[status["state"]] += len(part.tasks or [None])
    return (
        status
        if task is None
        else status_of_part(found, part._replace(tasks=TaskNumbers.of([task])))
        for part, status in parts
        for task in part.tasks or [None]
    )


def _check_states(wanted: JobFilter) -> None:
    for state in wanted.get("states", ()):
        if state not in STATES:
            raise UserError(f"there is no state '{state}'. {suggest(state, STATES)}")


def _matches(found: Found, wanted: JobFilter) -> bool:
    job = found.parts[0].job
    return (
        job.user == wanted.get("user", job.user)
        and slurm_name(job.account) == slurm_name(wanted.get("team", job.account))
        and slurm_name(job.qos) == slurm_name(wanted.get("tier", job.qos))
        and fnmatch.fnmatchcase(job.name, wanted.get("name", "*"))
    )


def _has_state(job: JobStatus, wanted: JobFilter) -> bool:
    return not set(job["tasks"] or [job["state"]]).isdisjoint(wanted.get("states", STATES))


def _models_of(nodes: list[Node]) -> list[ModelStatus]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for node in nodes:
        for model, count in node.gpus.items():
            totals[model]["all"] += count
            if node.is_available:
                totals[model]["free"] += count - node.gpus_used.get(model, 0)
            else:
                totals[model]["cordoned" if "drain" in node.states else "failed"] += count
    return [
        {
            "model": model or None,
            "slice": None,
            "devices": total["all"],
            "gpus": total["all"],
            "free": total["free"],
            "cordoned": total["cordoned"],
            "failed": total["failed"],
        }
        for model, total in sorted(totals.items())
    ]
