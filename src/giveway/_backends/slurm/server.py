"""This module is the commands' side of `serve --slurm`, to which they have no connection.

They read a file that it publishes, and a snooze goes through the job's comment.
"""

import math
import os
import time
from collections.abc import Iterable
from typing import cast

from giveway._backends.protocol import Remark, SnoozeResult
from giveway._backends.slurm.ids import parse_id
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.home import find_home
from giveway._protocol.run_files import read_json
from giveway._protocol.status import (
    JobStatus,
    JobStory,
    SchedulerStatus,
    require_current,
)
from giveway._slurm import marks, published
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import RefusedError
from giveway._slurm.published import Published


def snooze(cluster: Cluster, job_id: str, seconds: float) -> SnoozeResult:
    """Snooze a job, or those of an array's tasks that have started."""
    target = parse_id(job_id)
    jobs = [
        job
        for job in cluster.jobs([target.job])
        if not job.has_ended and "[" not in job.id
        if target.tasks is None or (job.task_id is not None and job.task_id in target.tasks)
    ]
    if not jobs:
        raise UserError(f"job {target.id} is not running, so there is nothing to snooze.")
    until = math.ceil(time.time() + seconds) if seconds else None
    for job in jobs:
        try:
            comment = marks.with_snooze(job.comment, until)
            cluster.commands.run(*marks.comment_command(job.id, comment))
        except RefusedError:
            raise UserError(
                f"job {target.id} is {job.user}'s. Only its owner, a coordinator of its account "
                "or an Operator may snooze it.",
                NOT_ALLOWED,
            ) from None
    return {"subject": f"job {target.id}", "seconds": seconds, "is_confirmed": False}


def add_to_status(status: SchedulerStatus, remark: Remark) -> SchedulerStatus:
    if known := _current(remark, is_overview="models" in status):
        status["problems"] += known["problems"]
        status["teams"] = known["teams"]
        status["server"]["leader"] = known["host"]
        if known["shadow"]:
            status["server"]["shadow"] = True
        _add_to_jobs(status["jobs"], known)
    return status


def add_to_story(story: JobStory, remark: Remark) -> JobStory:
    if known := _current(remark, is_overview=False):
        _add_to_jobs([story], known)
        ours = known["decisions"].get(story["id"].replace(".", "_"), [])
        story["decisions"] = sorted([*story["decisions"], *ours], key=lambda each: each["at"])
    return story


def dashboard_link() -> str:
    try:
        return _read(_own_copy())["dashboard"]
    except (UserError, KeyError) as error:
        raise UserError(
            f"{error} Only the server's own user can get the link, on its machine and with its "
            "GIVEWAY_HOME."
        ) from None


def ledger_address() -> str:
    return str(find_home().of_slurm.ledger)


def _add_to_jobs(jobs: Iterable[JobStatus], known: Published) -> None:
    idle_tasks = {
        job_id.partition("_")[0]: (job_id.replace("_", "."), idle)
        for job_id, each in known["jobs"].items()
        if "_" in job_id and (idle := each["idle"])
    }
    for job in jobs:
        found = known["jobs"].get(job["id"].replace(".", "_"))
        if found and job["state"] == "running" and job.get("started_at") == found["started_at"]:
            job["utilisation"] = found["utilisation"]
            job["idle"] = found["idle"]
        elif job["id"] in idle_tasks:
            task, idle = idle_tasks[job["id"]]
            job["idle"] = idle | {"text": f"in task {task}, {idle['text']}"}


def _current(remark: Remark, *, is_overview: bool) -> Published | None:
    """Many sites have no server, so its absence is mentioned only where there is a sign of one."""
    named = os.environ.get(published.VARIABLE)
    try:
        return _read(named or _own_copy())
    except UserError as error:
        if named or (is_overview and os.path.exists(_own_copy())):
            remark(f"idleness and budgets are not shown: {error}")
        return None


def _own_copy() -> str:
    return str(find_home().of_slurm.status_file)


def _read(path: str) -> Published:
    try:
        found = read_json(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    if found is None and path == _own_copy():
        raise UserError("no 'giveway serve --slurm' runs here.")
    if found is None and not os.path.exists(path):
        raise UserError(f"{path} does not exist. 'giveway serve --slurm --publish' writes it.")
    if found is None or not found.keys() >= Published.__required_keys__:
        raise UserError(f"{path} is not a file that 'giveway serve --slurm --publish' has written.")
    known = cast(Published, found)
    require_current(known, time.time())
    return known
