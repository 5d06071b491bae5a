"""This module builds the command and the environment variables that a run is started with."""

import os
import re
from typing import NamedTuple

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.job_paths import checkpoint_folder, own_environment
from giveway._drivers.local.runs.cgroups import Confinement
from giveway._drivers.local.runs.launchers import fit_command, spans_machines
from giveway._model.resources import UNPARTITIONED, WHOLE, Task
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles
from giveway._store.records import JobRecord

Environment = dict[str, str]

# Without these, JAX and TensorFlow take most of a GPU's memory as they start.
_NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

# PyTorch reads the first, and torchrun the second.
_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")

_RUN_VARIABLES = {
    *("GIVEWAY_NOTICE_FILE", "GIVEWAY_WATCHING_FILE", "GIVEWAY_SAVED_FILE"),
    *("GIVEWAY_GPU_SHARE", "GIVEWAY_GPU_MEMORY_MIB", "GIVEWAY_GPU_UUIDS"),
}
"""A job that was submitted by another has that one's. They must not reach its hooks."""

_CONTAINER_CLIENT = re.compile(r"\b(docker|nerdctl)\b")
_MPS_FOLDER = "/tmp/nvidia-mps"

_DEEPSPEED_NEEDS_INDICES = (
    "DeepSpeed's launcher takes GPUs only by number, and with MIG on or a GPU failed, a number "
    "may name the wrong one. Start the same script with: torchrun --nproc-per-node gpu"
)


class GpuEnvironment(NamedTuple):
    """These variables tell a run about its GPUs."""

    defaults: Environment
    """The submitter's own variables take precedence over these."""
    overrides: Environment
    """These take precedence over the submitter's."""
    indices: list[str] | None
    """CUDA's numbers for the GPUs, for a program that takes no UUIDs. None if they are in doubt."""


class Invocation(NamedTuple):
    """This is what a run executes."""

    command: list[str]
    environment: Environment
    refusal: str | None = None
    """Why it cannot be executed after all."""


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
        "GIVEWAY_GPU_UUIDS": ",".join(
            machine.slots[number].device for number in machine.slot_numbers(devices)
        ),
        "GIVEWAY_GPU_SHARE": f"{task.share / WHOLE:g}" if is_shared else "1",
        "GIVEWAY_GPU_MEMORY_MIB": str(machine.min_memory_allowance(devices, task.share) or 0),
    }
    return GpuEnvironment(
        _NO_PREALLOCATION if is_shared else {}, overrides, _indices(machine, devices)
    )


def _indices(machine: Machine, devices: list[str]) -> list[str] | None:
    if any(gpu.reading and gpu.reading.slices is not None for gpu in machine.gpus):
        return None
    positions = [machine.slots[number].position or 0 for number in machine.slot_numbers(devices)]
    # Whether or not CUDA counts a failed GPU, those before it keep their numbers.
    failed = [gpu.position for gpu in machine.gpus if gpu.fault and gpu.position is not None]
    if failed and positions and min(failed) < max(positions):
        return None
    return [str(position) for position in sorted(positions)]


def within_limits(
    gpus: GpuEnvironment, machine: Machine, record: JobRecord, confinement: Confinement
) -> GpuEnvironment:
    """Return the variables as they have to be inside the run's control group."""
    if confinement.cpu:
        # Libraries start a thread for each of the machine's cores, and those would fight.
        threads = {"OMP_NUM_THREADS": str(-(-confinement.cpu // WHOLE))}
        gpus = gpus._replace(defaults=gpus.defaults | threads)
    uuids = gpus.overrides["GIVEWAY_GPU_UUIDS"]
    if not (confinement.has_only_its_gpus and uuids):
        return gpus
    # CUDA counts only the GPUs that a process can open. Numbers suit more programs than UUIDs do.
    numbers = machine.slot_numbers(uuids.split(","))
    has_slices = any(machine.slots[number].parent for number in numbers)
    indices = None if has_slices else [str(index) for index in range(len(numbers))]
    visible = uuids if indices is None or _uses_a_daemon(record) else ",".join(indices)
    return GpuEnvironment(
        gpus.defaults, gpus.overrides | {"CUDA_VISIBLE_DEVICES": visible}, indices
    )


def _uses_a_daemon(record: JobRecord) -> bool:
    """Return whether the job names its GPUs to a process outside it, which counts them all."""
    mps_folder = record.environment.get("CUDA_MPS_PIPE_DIRECTORY")
    if mps_folder or os.path.exists(f"{_MPS_FOLDER}/control"):
        return True
    return bool(_CONTAINER_CLIENT.search(" ".join(record.launch["command"])))


def hook_environment(home: Home, record: JobRecord) -> Environment:
    """Return the job's environment as a hook has it, which is with no GPUs and no run."""
    own = own_environment(record)
    return {name: value for name, value in own.items() if name not in _RUN_VARIABLES} | {
        "CUDA_VISIBLE_DEVICES": "",
        "GIVEWAY_GPUS": "0",
        "GIVEWAY_JOB_ID": record.id,
        "GIVEWAY_CHECKPOINT_DIR": str(checkpoint_folder(home, record)),
    }


def invocation_of(
    home: Home, record: JobRecord, files: RunFiles, gpus: GpuEnvironment, port: int
) -> Invocation:
    """Return what a job's current attempt executes, on these GPUs and with this port."""
    environment = _job_environment(home, record, files, gpus, port)
    command = record.launch["command"]
    visible = environment["CUDA_VISIBLE_DEVICES"]
    try:
        fitted = fit_command(command, visible.split(",") if visible else [], port)
    except UserError as error:  # An earlier version accepted the job.
        return Invocation(command, environment, str(error))
    if fitted.gpus:
        if gpus.indices is None:
            return Invocation(command, environment, _DEEPSPEED_NEEDS_INDICES)
        chosen = [gpus.indices[number] for number in fitted.gpus]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return Invocation(fitted.command, environment)


def _job_environment(
    home: Home, record: JobRecord, files: RunFiles, gpus: GpuEnvironment, port: int
) -> Environment:
    return {
        "PYTHONUNBUFFERED": "1",
        **gpus.defaults,
        **own_environment(record),
        **gpus.overrides,
        **_port_environment(record, port),
        "GIVEWAY_JOB_ID": record.id,
        "GIVEWAY_ATTEMPT": str(record.progress.attempts),
        "GIVEWAY_CHECKPOINT_DIR": str(checkpoint_folder(home, record)),
        "GIVEWAY_NOTICE_FILE": files.notice,
        "GIVEWAY_WATCHING_FILE": files.watching,
        "GIVEWAY_SAVED_FILE": files.saved,
    }


def _port_environment(record: JobRecord, port: int) -> Environment:
    """Return the variables that name the job's port, unless its submitter has chosen one."""
    own = record.environment
    # A job that is submitted by another inherits that job's port, which is no choice.
    has_chosen = "GIVEWAY_JOB_ID" not in own and any(name in own for name in _PORT_VARIABLES)
    if has_chosen or spans_machines(record.launch["command"]):
        return {}
    return dict.fromkeys(_PORT_VARIABLES, str(port))
