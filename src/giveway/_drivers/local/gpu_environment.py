"""What a run is told of its GPUs."""

from giveway._drivers.local.machine import Machine
from giveway._model.resources import UNPARTITIONED, WHOLE, Task

Environment = dict[str, str]


def gpu_environment(
    machine: Machine, devices: list[str], part: Task
) -> tuple[Environment, Environment] | None:
    """Defaults that the job's own variables beat, then ours. None if one of its cards has gone."""
    visible = machine.visible_devices(devices)
    if visible is None:
        return None
    shares_cards = bool(devices) and part.slice == UNPARTITIONED and part.share < WHOLE
    share = f"{part.share / WHOLE:g}" if shares_cards else "1"
    ours = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": visible,
        "GIVEWAY_GPUS": str(len(devices)),
        "GIVEWAY_GPU_SHARE": share,
        "GIVEWAY_GPU_MEMORY_MIB": str(machine.least_allowance(devices, part.share) or 0),
    }
    # Left to themselves, JAX and TensorFlow take most of a card as they start.
    thrift = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return thrift if shares_cards else {}, ours
