"""This module builds the environment variables that a run is started with."""

from typing import NamedTuple

from giveway._drivers.local.host.machine import Machine
from giveway._model.resources import UNPARTITIONED, WHOLE, Task
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles
from giveway._store.records import JobRecord

Environment = dict[str, str]

# Without these, JAX and TensorFlow take most of a GPU's memory as they start.
_NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


class GpuEnvironment(NamedTuple):
    """These variables tell a run about its GPUs."""

    defaults: Environment
    """The submitter's own variables take precedence over these."""
    overrides: Environment
    """These take precedence over the submitter's."""


def gpu_environment(machine: Machine, devices: list[str], task: Task) -> GpuEnvironment | None:
    """Return the variables for a run on these devices, or None if one of them has gone."""
    visible = machine.visible_devices(devices)
    if visible is None:
        return None
    is_shared = bool(devices) and task.slice == UNPARTITIONED and task.share < WHOLE
    overrides = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": visible,
        "GIVEWAY_GPUS": str(len(devices)),
        "GIVEWAY_GPU_SHARE": f"{task.share / WHOLE:g}" if is_shared else "1",
        "GIVEWAY_GPU_MEMORY_MIB": str(machine.min_memory_allowance(devices, task.share) or 0),
    }
    return GpuEnvironment(_NO_PREALLOCATION if is_shared else {}, overrides)


def job_environment(
    home: Home, record: JobRecord, files: RunFiles, gpus: GpuEnvironment
) -> Environment:
    """Return the whole environment of a job's current attempt."""
    return {
        "PYTHONUNBUFFERED": "1",
        **gpus.defaults,
        **record.environment,
        **gpus.overrides,
        "GIVEWAY_JOB_ID": record.id,
        "GIVEWAY_ATTEMPT": str(record.progress.attempts),
        "GIVEWAY_CHECKPOINT_DIR": str(home.checkpoint_folder(record.id)),
        "GIVEWAY_NOTICE_FILE": files.notice,
        "GIVEWAY_WATCHING_FILE": files.watching,
        "GIVEWAY_SAVED_FILE": files.saved,
    }
