"""This program runs a job's command on one of its nodes, under the supervisor of one machine.

Its standard input is the supervisor's control pipe, which srun copies to every node. Its standard
output is one line, which says how the command ended.
"""

import json
import os
import sys
from pathlib import Path

from giveway._backends.slurm import variables
from giveway._backends.slurm.records import Record
from giveway._supervisor import tree
from giveway._supervisor.launch import Launch
from giveway._supervisor.main import Supervisor

_MOST_OUTPUT = 1 << 30


def main(folder: str, slurms_output: str = "", slurms_errors: str = "") -> None:
    """The two files are those of a batch script's own #SBATCH lines."""
    record = Record(Path(folder))
    spec = record.plan.spec
    job, task, attempt = variables.this_job()
    node = int(os.environ["SLURM_NODEID"]) if record.plan.nodes > 1 else 0
    files = record.attempt(task, attempt).files_of(node)
    os.makedirs(files.reports, exist_ok=True)
    environment = variables.for_command(record, node) | {
        "GIVEWAY_NOTICE_FILE": files.notice,
        "GIVEWAY_WATCHING_FILE": files.watching,
        "GIVEWAY_SAVED_FILE": files.saved,
    }
    umask = os.umask(
        0
    )  # Slurm has passed on the submitter's. The only way to read it is to set it.
    os.umask(umask)
    launch = Launch(
        command=command_of(record, task),
        folder=os.getcwd() if spec.sbatch else spec.folder,
        environment=environment,
        umask=umask,
        identity=None,
        notice_signal=spec.signal if spec.checkpoint == "on-notice" else None,
        interactive=False,
        most_output=_MOST_OUTPUT,
        output=record.path_of(spec.output, job, task, attempt) if spec.output else slurms_output,
        error_output=slurms_errors,
        checkpoint_folder=environment["GIVEWAY_CHECKPOINT_DIR"],
        scripts=record.plan.fingerprints,
    )
    tree.adopt_orphans()
    supervisor = Supervisor(files, launch, os.dup(0))
    ending = supervisor.run()
    supervisor.record(ending)
    print(json.dumps(ending), flush=True)


def command_of(record: Record, task: int | None) -> list[str]:
    """As under sbatch, a batch script runs as it was when it was submitted."""
    command = record.command(task)
    if record.plan.script is None:
        return command
    interpreter = record.plan.script.partition("\n")[0][2:].strip().split(maxsplit=1)
    return [*interpreter, str(record.users_script), *command[1:]]


if __name__ == "__main__":
    main(*sys.argv[1:])
