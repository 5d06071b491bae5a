"""This module works out the GPUs, CPUs and memory that a script's directives add up to."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from giveway._backends.job_spec import JobSpec
from giveway._backends.sbatch import notations
from giveway._backends.sbatch.notations import Gpus, count
from giveway._backends.sbatch.settings import Settings

_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_ONE_MACHINE = "a job runs on one machine, and this needs several"
_MIG_PROFILE = r"[0-9]g\.[0-9]+gb"


class Allocation(NamedTuple):
    """This is a job with its resources, and the SLURM_ variables that tell it about them."""

    spec: JobSpec
    variables: dict[str, object]


def allocate(settings: Settings, spec: JobSpec, given: Collection[str]) -> Allocation:
    """Add a script's resources to a spec, except for those that the spec has been given."""
    tasks = _stated_tasks(settings)
    variables: dict[str, object] = {}
    if spec.gpus is not None or spec.mig or spec.gpu_memory or spec.isolated:
        settings.settle(*_GPU_OPTIONS)
    else:
        per_task = settings.take("gpus-per-task", notations.gpus)
        spec = _with_gpus(settings, spec, per_task, tasks)
        if per_task and per_task.number:
            variables["SLURM_GPUS_PER_TASK"] = per_task.number
            tasks = tasks or (spec.gpus or 0) // per_task.number
    gpus = 1 if spec.gpus is None else spec.gpus
    if per_gpu := settings.take("ntasks-per-gpu", count):
        tasks = tasks or per_gpu * gpus

    if "cpu" in given:
        settings.settle(*_CPU_OPTIONS)
    else:
        spec = spec._replace(cpu=1000 * _cpus(settings, tasks or 1, gpus))
    cpus = math.ceil(spec.cpu / 1000) or 1
    if "memory" in given:
        settings.settle(*_MEMORY_OPTIONS)
    else:
        spec = spec._replace(memory=_memory(settings, cpus, gpus))

    variables["SLURM_TASKS_PER_NODE"] = tasks or 1
    variables |= dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus)
    if gpus:
        variables["SLURM_GPUS_ON_NODE"] = gpus
    if spec.memory:
        variables["SLURM_MEM_PER_NODE"] = spec.memory
    # Programs take these as signs of how they were started, so each is set only if Slurm would.
    if tasks:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), tasks)
    if "cpu" in given:
        variables["SLURM_CPUS_PER_TASK"] = max(1, cpus // (tasks or 1))
    if_stated = {
        "ntasks-per-node": tasks,
        "gpus": gpus,
        "gpus-per-node": gpus,
        "cpus-per-task": max(1, cpus // (tasks or 1)),
        "cpus-per-gpu": max(1, cpus // (gpus or 1)),
        "mem-per-cpu": spec.memory // cpus,
        "mem-per-gpu": spec.memory // (gpus or 1),
    }
    for option, value in if_stated.items():
        if option in settings:
            variables[f"SLURM_{option.upper().replace('-', '_')}"] = value
    return Allocation(spec, variables)


def _stated_tasks(settings: Settings) -> int | None:
    """Return the number of Slurm's tasks, which are the copies of a command that srun starts."""
    if (settings.take("nodes", notations.fewest_nodes) or 1) > 1:
        raise settings.refusal("nodes", _ONE_MACHINE)
    if re.search(r",|\[[0-9]+-", settings.peek("nodelist") or ""):
        raise settings.refusal("nodelist", _ONE_MACHINE)
    tasks = settings.take("ntasks", count)
    per_node = settings.take("ntasks-per-node", count)
    if tasks and per_node and tasks > per_node:
        raise settings.refusal("ntasks", f"with {per_node} on each node, {_ONE_MACHINE}")
    return tasks or per_node


def _with_gpus(
    settings: Settings, spec: JobSpec, per_task: Gpus | None, tasks: int | None
) -> JobSpec:
    """As under Slurm, a script that asks for no GPU gets none."""
    asked = {option: settings.take(option, notations.gpus) for option in ("gpus", "gpus-per-node")}
    if per_task:
        asked["gpus-per-task"] = Gpus(per_task.number * (tasks or 1), per_task.type)
    if generic := settings.take("gres", notations.generic_resources):
        asked["gres"] = generic.gpus
        if generic.others:
            settings.remark("gres", f"{' and '.join(generic.others)} is ignored")
    stated = {option: gpus for option, gpus in asked.items() if gpus}
    number = max((gpus.number for gpus in stated.values()), default=0)
    for option in ("gres", "gpus-per-node"):
        if option in stated and stated[option].number < number:
            raise settings.refusal(option, f"for {number} GPUs in all, {_ONE_MACHINE}")

    types = {gpus.type: option for option, gpus in stated.items() if gpus.type and number}
    if len(types) > 1:
        raise settings.refusal(types.popitem()[1], "a job cannot ask for GPUs of several types")
    if spec.gpu_models:
        return spec._replace(gpus=number or 1)
    if not stated and any(option in settings for option in ("partition", "constraint")):
        option = "partition" if "partition" in settings else "constraint"
        settings.remark(
            option, "no line asks for a GPU, so the job gets none; --gpus gives it some"
        )
    if profile := re.search(_MIG_PROFILE, "".join(types).lower()):
        return spec._replace(gpus=number, mig=profile[0])
    return spec._replace(gpus=number, gpu_models=list(types))


def _cpus(settings: Settings, tasks: int, gpus: int) -> int:
    """Return 0 if the script does not say, so that it is not held to Slurm's default of one."""
    per_task, per_gpu, at_least = (settings.take(option, count) or 0 for option in _CPU_OPTIONS)
    if per_task and per_gpu:
        raise settings.refusal("cpus-per-gpu", "it cannot go with --cpus-per-task")
    return max(per_task * tasks, per_gpu * gpus, at_least, tasks if tasks > 1 else 0)


def _memory(settings: Settings, cpus: int, gpus: int) -> int:
    stated = [option for option in _MEMORY_OPTIONS if option in settings]
    if not stated:
        return 0
    option, *others = stated
    if others:
        raise settings.refusal(others[0], f"it cannot go with --{option}")
    amount = settings.take(option, notations.memory) or 0
    total = amount * {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}[option]
    if not total:
        settings.remark(option, "no memory is set aside for the job, and its use is not limited")
    return total
