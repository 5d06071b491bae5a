"""This module says which environment a submission and its job have."""

import os
from collections.abc import Mapping

from giveway._backends.slurm.records import Record
from giveway._protocol.command.placeholders import variable_for
from giveway._slurm import notice

_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_TIME_FORMAT")
_OF_A_JOB = (
    *("GIVEWAY_JOB_ID", "GIVEWAY_ATTEMPT", "GIVEWAY_TASK", variable_for(""), "GIVEWAY_GPU"),
    *(
        "GIVEWAY_CHECKPOINT_DIR",
        "GIVEWAY_NOTICE_FILE",
        "GIVEWAY_WATCHING_FILE",
        "GIVEWAY_SAVED_FILE",
    ),
    *("GIVEWAY_NODE", "MASTER_ADDR", "MASTER_PORT", "PET_", notice.VARIABLE),
)
_ALWAYS_LEFT_OUT = ("CUDA_VISIBLE_DEVICES", "SBATCH_WAIT", "SBATCH_ARRAY_INX")


def for_submission(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out what describes the job that submits, or would change what sbatch does."""
    prefixes = _OF_A_JOB if "GIVEWAY_JOB_ID" in environment else ()
    inherited = (*prefixes, "SLURM_") if "SLURM_JOB_ID" in environment else prefixes
    return {
        name: value
        for name, value in environment.items()
        if name in _OF_THE_CLUSTER or not (name.startswith(inherited) or name in _ALWAYS_LEFT_OUT)
    }


def this_job() -> tuple[str, int | None, int]:
    """Return the id of the job that this process is in, its task's number, and its attempt's."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    job = os.environ["SLURM_ARRAY_JOB_ID" if task else "SLURM_JOB_ID"]
    return job, int(task) if task else None, int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1


def for_command(record: Record, node: int) -> dict[str, str]:
    """Return the environment of the job's command on this node."""
    plan = record.plan
    job, task, attempt = this_job()
    gpus = plan.gpus_per_node
    if gpus is None:
        gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    own = {
        "GIVEWAY_BACKEND": "slurm",
        "GIVEWAY_JOB_ID": job if task is None else f"{job}.{task}",
        "GIVEWAY_ATTEMPT": str(attempt),
        "GIVEWAY_CHECKPOINT_DIR": record.checkpoint_folder(job, task),
        "GIVEWAY_GPUS": str(gpus),
    }
    if task is not None:
        own["GIVEWAY_TASK"] = str(task)
        own |= {variable_for(name): value for name, value in record.values(task).items()}
    defaults = {"PYTHONUNBUFFERED": "1", notice.VARIABLE: "1"}
    if not plan.spec.sbatch:
        own |= {"GIVEWAY_NODES": str(plan.nodes), "GIVEWAY_NODE_RANK": str(node)}
        # torchrun takes PET_NAME as the default of its `--name`.
        defaults |= {"PET_NPROC_PER_NODE": str(gpus)} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    if plan.nodes > 1:
        own |= {"PET_NNODES": str(plan.nodes), "PET_NODE_RANK": str(node)}
    return {**defaults, **os.environ, **(plan.spec.env or {}), **own}
