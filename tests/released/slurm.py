"""This module makes what Giveway stores beside Slurm. Slurm itself is a stand-in."""

import asyncio
import os
import subprocess
import time
from unittest import mock

from giveway._backends.job_spec import JobSpec
from giveway._backends.slurm import server
from giveway._backends.slurm.finding import Finder
from giveway._backends.slurm.ids import parse_id
from giveway._backends.slurm.records import Record
from giveway._backends.slurm.reports import status_of
from giveway._backends.slurm.submission import Submission
from giveway._drivers.slurm import reclaimer
from giveway._protocol.run_files import read_json
from tests.backends.slurm.test_without_a_cluster import JOB, StandInCluster
from tests.drivers.slurm.site import FakeSlurm, serving, until
from tests.released.stored import lasting

POLICY = "tiers: {standard: {reclaim_idle: true}}\nidle: {warning: 0s}\nteams: {vision: {limit: 3}}"
_SCRIPT = 'echo "$GIVEWAY_JOB_ID {lr} $NOTE"; echo {lr} > "$GIVEWAY_CHECKPOINT_DIR/lr"'


def in_the_home(folder):
    return mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder))


def submit_a_sweep(folder):
    """Submit job 7, whose task 1 then runs, and whose task 2 still waits."""
    (sbatch := folder / "sbatch").write_text("#!/bin/sh\necho 7\n")
    sbatch.chmod(0o755)
    spec = JobSpec(
        ["/bin/sh", "-c", _SCRIPT],
        folder=str(folder),
        environment={"PATH": str(folder)},
        name="rates",
        gpus=0,
        time_limit=3600,
        each=[("lr", ["0.1", "0.01"])],
        at_once=1,
        retries=1,
        output="{id}.log",
        env={"NOTE": "kept"},
        on_exit=["/bin/true"],
    )
    cluster = StandInCluster(nodes=[("n1", "gpu:4", "")])
    with in_the_home(folder):
        Submission(Finder(cluster), print, spec).submit()
        start_task(folder, 1)
        the_record().add_note("successors", "9", "1")
    sbatch.unlink()


def the_record():
    return Record.of_id("nowhere", "7")


def start_task(folder, task):
    """Run the stored batch script, as Slurm does. None of Slurm's commands is on its PATH."""
    given = {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(task)}
    given |= {"SLURM_JOB_NODELIST": "n1", "PATH": str(folder)}
    subprocess.run(["/bin/sh", the_record().batch_script], env=given, cwd=folder, check=True)


def first_task():
    """Return what `status` says of task 1, for most of which it reads the job's folder."""
    record = the_record()
    row = JOB._replace(id="7_1", raw_id="8", state="COMPLETED")
    row = row._replace(command=str(record.batch_script), submit=1.0, start=2.0, end=3.0)
    finder = Finder(StandInCluster([row]))
    finder.user = row.user
    return {
        "status": lasting(status_of(finder.find(parse_id("7.1")))),
        "plan": record.plan._asdict() | {"spec": record.plan.spec._asdict()},
        "attempts": [attempt.read() for attempt in record.attempts(1)],
        "successors": record.notes("successors"),
    }


async def reclaim_a_job(folder):
    """Leave a server's folder as it is while job 7 has notice, with the file that it publishes."""
    slurm, path = FakeSlurm(), folder / "published.json"
    job = slurm.add("7")

    def is_published():
        return (read_json(str(path)) or {}).get("decisions", {}).get("7") and slurm.stops()

    with mock.patch.object(reclaimer, "_MARK_SETTLES_IN", 0.05):
        async with serving(slurm, folder, POLICY, interval=0.2, publish=path) as served:
            await served.poll()
            served.measure("7")
            await until(is_published)
            await asyncio.sleep(1)
    for name in ("ledger.db*", "status.json", "dashboard-token.json"):  # state.py keeps such files.
        for unwanted in folder.glob(name):
            unwanted.unlink()
    return job.start


def shown_to_users(folder, started_at):
    """Return what `status` and `why` take from the published file, while that is current."""
    job = {"id": "7", "state": "running", "started_at": started_at, "decisions": []}
    status = {"server": {}, "problems": [], "jobs": [dict(job)]}
    with (
        mock.patch.dict(os.environ, GIVEWAY_SLURM_STATUS=str(folder / "published.json")),
        mock.patch.object(time, "time", return_value=started_at),
    ):
        return {
            "status": server.add_to_status(status, print),
            "why": server.add_to_story(job, print),
        }
