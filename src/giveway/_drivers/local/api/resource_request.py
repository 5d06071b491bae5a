"""This module turns a submission's options into a Request, and explains one that can never fit."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from giveway._drivers.local.api.requests import Submit
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.host.visibility import Visibility
from giveway._model import mig
from giveway._model.gpu_models import models_named
from giveway._model.job import Checkpointing
from giveway._model.reasons import (
    FitsNoNode,
    LargerThanLimit,
    LargerThanUserLimit,
    NoSuchDevice,
    Reason,
    RequestUnstated,
)
from giveway._model.resources import (
    CPUS,
    JOBS,
    MEMORY,
    UNPARTITIONED,
    WHOLE,
    DeviceRequest,
    Request,
    SharingMode,
    Task,
)
from giveway._policy.schema import Tier
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of, show_memory

_MPS_FOLDER = "/tmp/nvidia-mps"
_OPTION_AND_KEY = {CPUS: ("--cpus", "cpu_limit"), MEMORY: ("--memory", "memory_limit")}
_EXAMPLES = {CPUS: "--cpus 4", MEMORY: "--memory 16G"}
_TO_CHANGE_GPUS = (
    "To change that, run 'giveway stop', and submit with the variable set as you want."
)


def build_request(submit: Submit, tier: Tier) -> Request:
    """Return the resources that a submission asks for. With no --gpus, its tier gives the share."""
    devices = 1 if submit.gpus is None else submit.gpus
    device_request = _device_request(submit)
    if not devices and (device_request or submit.gpu_models):
        raise UserError("--gpus 0 asks for no GPU, and another option describes one. Drop one.")
    if device_request and submit.gpu_share:
        raise UserError(
            "a share in --gpus cannot go with --gpu-memory, --isolated or --mig. Drop one."
        )
    default_share = tier.share if submit.gpus is None else None
    share = submit.gpu_share or default_share or WHOLE
    task = Task(devices, share, submit.cpu, submit.memory, device_request=device_request)
    return Request((task.as_requested(),), tuple(sorted(set(submit.gpu_models))))


def _device_request(submit: Submit) -> DeviceRequest | None:
    wants_several = max(submit.gpus or 0, submit.max_gpus or 0) > 1
    if submit.mig:
        if wants_several:
            raise UserError(
                "a job can have only one MIG slice, since NCCL does not work across slices. "
                "Drop --gpus, ask for a larger profile, or drop --mig to get whole GPUs."
            )
        try:
            profile = mig.parse_profile(submit.mig)
        except ValueError as error:
            raise UserError(f"--mig: {error}") from None
        return DeviceRequest((SharingMode.MIG,), submit.gpu_memory, profile=profile)
    if submit.isolated and wants_several:
        return DeviceRequest((SharingMode.WHOLE,), submit.gpu_memory)
    if submit.isolated:
        return DeviceRequest((SharingMode.MIG, SharingMode.WHOLE), submit.gpu_memory)
    if submit.gpu_memory:
        return DeviceRequest((SharingMode.SHARE,), submit.gpu_memory)
    return None


def sharing_warning(
    request: Request, machine: Machine, environment: Mapping[str, str]
) -> str | None:
    """Say why a request for a share needs whole GPUs here, if it does."""
    task = request.tasks[0]
    wanted = task.device_request
    is_share = SharingMode.SHARE in wanted.modes if wanted else 0 < task.gpus < task.devices * WHOLE
    # Under MPS, all of a GPU's processes count as one.
    mps_pipe = os.path.join(environment.get("CUDA_MPS_PIPE_DIRECTORY", _MPS_FOLDER), "control")
    if not is_share or os.path.exists(mps_pipe):
        return None
    models = models_named(request.models, [gpu.model for gpu in machine.gpus])
    for number, slot in enumerate(machine.slots):
        could_get_it = slot.capacity == UNPARTITIONED and slot.model in models
        if could_get_it and slot.reading and slot.reading.is_exclusive:
            return (
                f"this job takes whole GPUs, since the compute mode of GPU {number} admits only "
                f"one process. Root can allow sharing with: nvidia-smi -i {number} -c DEFAULT"
            )
    return None


def without_sharing(request: Request) -> Request:
    task = request.tasks[0]
    if task.device_request:
        task = replace(
            task, device_request=replace(task.device_request, modes=(SharingMode.WHOLE,))
        )
    else:
        task = replace(task, share=WHOLE)
    return replace(request, tasks=(task,))


def visibility_warnings(own: Visibility | None, machine: Machine) -> list[str]:
    """Warn a submitter whose CUDA_VISIBLE_DEVICES does not mean what the server does with it."""
    if machine.virtual or own is None:
        return []
    if own == machine.visibility:
        return [machine.visible.problem] if machine.visible and machine.visible.problem else []
    visible = own.resolve(machine.cards)
    for number, slot in enumerate(machine.slots):
        is_named = (slot.parent or slot).position in visible.gpus or slot.device in visible.slices
        if slot.capacity.size and not is_named:
            return [
                f"your {own} is not kept to: the server chooses the GPUs, and this job may get "
                f"others, such as GPU {number}. A server keeps to the value that it started with."
            ]
    return []


def max_devices_of(submit: Submit, checkpointing: Checkpointing) -> int | None:
    """Return an elastic job's maximum size, or None for a job of fixed size."""
    minimum = submit.gpus or 0
    maximum = submit.max_gpus
    if maximum is None or maximum == minimum:
        return None
    if not 0 < minimum < maximum:
        raise UserError(
            f"--gpus {minimum}-{maximum}: the minimum must be at least 1, and below the maximum."
        )
    if not checkpointing.on_notice or submit.interactive or not submit.requeue:
        raise UserError(
            "an elastic job has to save and restart whenever it is resized. "
            "Give it --checkpoint on-notice, and neither -it nor --no-requeue."
        )
    return maximum


def explain_refusal(reason: Reason, request: Request, machine: Machine) -> str:
    """Say why a job could never run on this machine, and which option to change."""
    if isinstance(reason, LargerThanLimit | LargerThanUserLimit | RequestUnstated):
        return f"the job {reason.describe(0)}. {_advice_on_a_limit(reason)}"
    explanation = _explain_refusal(with_stated_profiles(reason, request, machine), request, machine)
    if machine.visibility and request.gpus and len(machine.served_gpus) < len(machine.gpus):
        return f"{explanation} The server keeps to {machine.visibility}. {_TO_CHANGE_GPUS}"
    return explanation


def with_stated_profiles(reason: Reason, request: Request, machine: Machine) -> Reason:
    """Name the MIG profiles that NVML has stated. The engine knows only those of its table."""
    if not (isinstance(reason, NoSuchDevice) and reason.profile):
        return reason
    gpus = [gpu for gpu in machine.served_gpus if models_named(request.models, [gpu.model])]
    exists = any(slot.capacity.profile == reason.profile for slot in machine.slots)
    if exists or not any(gpu.stated_family for gpu in gpus):
        return reason
    names = (profile.name for gpu in gpus if gpu.family for profile in gpu.family.profiles)
    return replace(reason, profiles=tuple(dict.fromkeys(names)))


def _advice_on_a_limit(reason: LargerThanLimit | LargerThanUserLimit | RequestUnstated) -> str:
    if isinstance(reason, RequestUnstated):
        return f"Say what it needs, as in {' '.join(_EXAMPLES[each] for each in reason.resources)}."
    section = (
        f"teams.{reason.team}" if isinstance(reason, LargerThanLimit) else f"users.{reason.user}"
    )
    if reason.resource == JOBS:
        return f"An administrator can raise {section}.job_limit in the policy."
    option, key = _OPTION_AND_KEY.get(reason.resource, ("--gpus", "limit"))
    return f"Lower {option}, or raise {section}.{key} in the policy."


def _explain_refusal(reason: Reason, request: Request, machine: Machine) -> str:
    gpus = machine.served_gpus
    problem = f"the job {reason.describe(0)}."
    task = request.tasks[0]
    if task.cpu > machine.cpu or task.memory > machine.memory:
        capacity = f"{count_of(machine.cpu / WHOLE, 'CPU')} and {show_memory(machine.memory)}"
        return f"{problem} This machine has {capacity}: lower --cpus or --memory."
    if not machine.slots:
        return (
            f"{machine.problem or 'no NVIDIA GPU was found on this machine.'} Use --gpus 0, "
            "or try virtual ones: giveway stop; export GIVEWAY_VIRTUAL_GPUS=4"
        )
    if not gpus:
        return "the server has no GPU."

    models = models_named(request.models, dict.fromkeys(gpu.model for gpu in gpus))
    if not models:
        return f"{problem} Change --gpu-model."
    if isinstance(reason, NoSuchDevice) and reason.profile:
        return problem if reason.profiles else f"{problem} Change --mig or --gpu-memory."
    if task.device_request and not any(slot.memory for slot in machine.slots if slot.is_served):
        return (
            f"{problem} These GPUs do not report their memory: ask for a share, as in --gpus 0.5."
        )
    if task.device_request and any(gpu.slice == UNPARTITIONED for gpu in gpus):
        option = "--gpus" if isinstance(reason, FitsNoNode) else "--gpu-memory"
        return f"{problem} Lower {option}."
    if task.device_request and SharingMode.MIG in task.device_request.modes:
        return f"{problem} Lower --gpu-memory."

    usable = sum(1 for gpu in gpus if gpu.slice == UNPARTITIONED and gpu.model in models)
    if not usable:
        return f"{problem} Ask for one MIG slice, with --isolated or --mig."
    capacity = count_of(usable, "virtual GPU" if machine.virtual else "GPU")
    if usable < len(machine.gpus):
        capacity += " that it could use"
    return f"{problem} This machine has {capacity}: set --gpus to {usable} or fewer."
