"""What a request asks of the machine, and what to say if it can never have that."""

from giveway._drivers.local import requests
from giveway._drivers.local.machine import Machine
from giveway._model import mig
from giveway._model.gpu_models import models_named
from giveway._model.job import Checkpointing
from giveway._model.reasons import FitsNoNode, LargerThanLimit, NoSuchDevice, Reason
from giveway._model.resources import UNPARTITIONED, WHOLE, DeviceRequest, Request, SharingMode, Task
from giveway._policy.schema import Tier
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of, show_memory


def demand_of(request: requests.Submit, tier: Tier) -> Request:
    cards, wish = 1 if request.gpus is None else request.gpus, _wish(request)
    if not cards and (wish or request.gpu_models):
        raise UserError("--gpus 0 asks for no GPU, and another option describes one. Drop one.")
    if wish and request.gpu_share:
        raise UserError(
            "a share in --gpus cannot go with --gpu-memory, --isolated or --mig. Drop one."
        )
    by_policy = tier.share if request.gpus is None else None
    share = request.gpu_share or by_policy or WHOLE
    part = Task(cards, share, request.cpu, request.memory, device_request=wish).as_requested()
    return Request((part,), tuple(sorted(set(request.gpu_models))))


def _wish(request: requests.Submit) -> DeviceRequest | None:
    if request.mig:
        try:
            return DeviceRequest(
                (SharingMode.MIG,), request.gpu_memory, profile=mig.parse_profile(request.mig)
            )
        except ValueError as error:
            raise UserError(f"--mig: {error}") from None
    if request.isolated:
        return DeviceRequest((SharingMode.MIG, SharingMode.WHOLE), request.gpu_memory)
    return DeviceRequest((SharingMode.SHARE,), request.gpu_memory) if request.gpu_memory else None


def most_cards_of(request: requests.Submit, checkpointing: Checkpointing) -> int | None:
    least, most = request.gpus or 0, request.most_gpus
    if most is None or most == least:
        return None
    if not 0 < least < most:
        raise UserError(f"--gpus {least}-{most}: the least must be from 1 to the most.")
    if not checkpointing.on_notice or request.interactive or not request.requeue:
        raise UserError(
            "a job is resized by a checkpoint and a restart. "
            "Give it --checkpoint on-notice, and neither -it nor --no-requeue."
        )
    return most


def refusal(reason: Reason, demand: Request, machine: Machine) -> str:
    problem, part = f"the job {reason.describe(0)}.", demand.tasks[0]
    if isinstance(reason, LargerThanLimit):
        return f"{problem} Lower --gpus, or raise teams.{reason.team}.limit in the policy."
    if part.cpu > machine.cpu or part.memory > machine.memory:
        has = f"{count_of(machine.cpu / WHOLE, 'CPU')} and {show_memory(machine.memory)}"
        return f"{problem} This machine has {has}: lower --cpus or --memory."
    if not machine.slots:
        return (
            f"{machine.problem or 'no NVIDIA GPU was found on this machine.'} Use --gpus 0, "
            "or try virtual ones: giveway stop; export GIVEWAY_VIRTUAL_GPUS=4"
        )
    models = models_named(demand.models, dict.fromkeys(card.model for card in machine.cards))
    whole = sum(card.cut == UNPARTITIONED and card.model in models for card in machine.cards)
    if not models:
        return f"{problem} Change --gpu-model."
    if isinstance(reason, NoSuchDevice) and reason.profile:
        return problem if reason.profiles else f"{problem} Change --mig or --gpu-memory."
    if part.device_request:
        return f"{problem} Lower {'--gpus' if isinstance(reason, FitsNoNode) else '--gpu-memory'}."
    if not whole:
        return f"{problem} Ask for a MIG slice, with --isolated or --mig."
    has = count_of(whole, "virtual GPU" if machine.virtual else "GPU")
    such = "" if whole == len(machine.cards) else " that it could use"
    return f"{problem} This machine has {has}{such}: set --gpus to {whole} or fewer."
