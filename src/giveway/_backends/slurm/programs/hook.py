"""This program is the job that runs another's --on-exit, once that has ended."""

import os
import sys
from pathlib import Path

from giveway._backends.exit_codes import NOT_EXECUTABLE
from giveway._backends.slurm.finding import Finder
from giveway._backends.slurm.ids import Target
from giveway._backends.slurm.records import Record
from giveway._backends.slurm.reports import status_of
from giveway._protocol.errors import UserError
from giveway._slurm.cluster import Cluster


def main(folder: str, job_id: str) -> int:
    record = Record(Path(folder))
    spec = record.plan.spec
    try:
        job = status_of(Finder(Cluster()).find(Target(job_id)))
        code = None if job["tasks"] else job["exit_code"]
        told = {
            "GIVEWAY_BACKEND": "slurm",
            "GIVEWAY_EVENT": "ended",
            "GIVEWAY_JOB_ID": job_id,
            "GIVEWAY_JOB_NAME": spec.name or "",
            "GIVEWAY_JOB_STATE": job["state"],
            "GIVEWAY_EXIT_CODE": "" if code is None else str(code),
            "GIVEWAY_REASON": job["reason"]["text"] if job["reason"] else "",
            "GIVEWAY_ATTEMPT": str(0 if job["tasks"] else job["attempts"]),
            "GIVEWAY_CHECKPOINT_DIR": record.checkpoint_folder(job_id, None),
            "GIVEWAY_GPUS": "0",
            "CUDA_VISIBLE_DEVICES": "",
        }
        os.chdir(spec.folder or "")
        os.execvpe(spec.on_exit[0], list(spec.on_exit), {**os.environ, **(spec.env or {}), **told})
    except (OSError, UserError) as error:
        print(f"giveway: cannot run the --on-exit of job {job_id}: {error}", file=sys.stderr)
        return NOT_EXECUTABLE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
