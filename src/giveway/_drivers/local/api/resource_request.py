"""This module turns a submission's options into a Request, and explains one that can never fit."""

from giveway._drivers.local.api.requests import Submit
from giveway._drivers.local.host.machine import Machine
from giveway._model import mig
from giveway._model.gpu_models import models_named
from giveway._model.job import Checkpointing
from giveway._model.reasons import FitsNoNode, LargerThanLimit, NoSuchDevice, Reason
from giveway._model.resources import UNPARTITIONED, WHOLE, DeviceRequest, Request, SharingMode, Task
from giveway._policy.schema import Tier
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of, show_memory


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
    if submit.mig:
        try:
            profile = mig.parse_profile(submit.mig)
        except ValueError as error:
            raise UserError(f"--mig: {error}") from None
        return DeviceRequest((SharingMode.MIG,), submit.gpu_memory, profile=profile)
    if submit.isolated:
        return DeviceRequest((SharingMode.MIG, SharingMode.WHOLE), submit.gpu_memory)
    if submit.gpu_memory:
        return DeviceRequest((SharingMode.SHARE,), submit.gpu_memory)
    return None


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
    problem = f"the job {reason.describe(0)}."
    task = request.tasks[0]
    if isinstance(reason, LargerThanLimit):
        return f"{problem} Lower --gpus, or raise teams.{reason.team}.limit in the policy."
    if task.cpu > machine.cpu or task.memory > machine.memory:
        capacity = f"{count_of(machine.cpu / WHOLE, 'CPU')} and {show_memory(machine.memory)}"
        return f"{problem} This machine has {capacity}: lower --cpus or --memory."
    if not machine.slots:
        return (
            f"{machine.problem or 'no NVIDIA GPU was found on this machine.'} Use --gpus 0, "
            "or try virtual ones: giveway stop; export GIVEWAY_VIRTUAL_GPUS=4"
        )

    models = models_named(request.models, dict.fromkeys(gpu.model for gpu in machine.gpus))
    if not models:
        return f"{problem} Change --gpu-model."
    if isinstance(reason, NoSuchDevice) and reason.profile:
        return problem if reason.profiles else f"{problem} Change --mig or --gpu-memory."
    if task.device_request:
        option = "--gpus" if isinstance(reason, FitsNoNode) else "--gpu-memory"
        return f"{problem} Lower {option}."

    usable = sum(1 for gpu in machine.gpus if gpu.slice == UNPARTITIONED and gpu.model in models)
    if not usable:
        return f"{problem} Ask for a MIG slice, with --isolated or --mig."
    capacity = count_of(usable, "virtual GPU" if machine.virtual else "GPU")
    if usable < len(machine.gpus):
        capacity += " that it could use"
    return f"{problem} This machine has {capacity}: set --gpus to {usable} or fewer."
