"""This module checks what NVML says of the driver, of each GPU and slice, and of their links."""

import re
from collections.abc import Iterator

from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._drivers.local.host.machine import PROHIBITED, Machine, Slot
from giveway._protocol.units import count_of, show_memory
from giveway._sources.nvml.reader import GpuReading, NvmlReading

SEE_KERNEL_LOG = "Look for 'Xid' or 'NVRM' in 'sudo dmesg', and restart the machine."
MISMATCH_ADVICE = "The driver was upgraded while it was loaded. Restart the machine."

_ADVICE_BY_ERROR = {
    "Library Not Found": (
        "Install NVIDIA's driver. In a container, start it with 'docker run --gpus all'."
    ),
    "Driver Not Loaded": (
        "Run 'sudo modprobe nvidia'. If that fails, install the driver again for this kernel, "
        "and check that Secure Boot admits it."
    ),
    "version mismatch": MISMATCH_ADVICE,
    "Permissions": "Give this user access to /dev/nvidia*, which is often by the group 'video'.",
}
_OLDEST_DRIVER = (510,)
"""Older drivers lack the call that lists processes."""
_MISREAD_DRIVERS = ((535, 43), (535, 86))
"""From the first to just before the second, drivers list processes in a layout of their own."""
_SHOWN_OF_UUID = len("GPU-12345678")


def check_driver(reading: NvmlReading, *, is_needed: bool) -> Check:
    if reading.error:
        advice = _advice_on(reading.error)
        if not is_needed:
            advice = f"Virtual GPUs are in use, and need no driver. For real ones: {advice}"
        elif "Library Not Found" in reading.error:
            advice += " To try Giveway without GPUs, set GIVEWAY_VIRTUAL_GPUS=4."
        outcome = Outcome.FAILED if is_needed else Outcome.WARNING
        return Check("driver", outcome, f"GPUs cannot be read: {reading.error}", advice)
    found = f"version {reading.driver or 'unknown'}, with {count_of(len(reading.cards), 'GPU')}"
    if not reading.cards:
        advice = (
            "See whether 'lspci -d 10de:' lists a GPU. In a container, start it with "
            "'docker run --gpus all'. Under Slurm, ask for GPUs with --gres."
        )
        return Check("driver", Outcome.FAILED if is_needed else Outcome.WARNING, found, advice)
    version = tuple(map(int, re.findall(r"\d+", reading.driver or "")))
    first_bad, first_good = _MISREAD_DRIVERS
    if version and (version < _OLDEST_DRIVER or first_bad <= version < first_good):
        found += "; its lists of processes cannot be read rightly"
        return Check("driver", Outcome.FAILED, found, "Upgrade the driver to 535.104 or later.")
    return Check("driver", Outcome.OK, found)


def _advice_on(error: str) -> str:
    known = (advice for words, advice in _ADVICE_BY_ERROR.items() if words in error)
    return next(known, SEE_KERNEL_LOG)


def check_visibility(machine: Machine) -> Iterator[Check]:
    if not (machine.visibility and machine.gpus):
        return
    served = count_of(len(machine.served_gpus), "GPU")
    found = f"the server's {machine.visibility} leaves it {served} of {len(machine.gpus)}"
    advice = "Start the server with it unset, or with GPUs as 'nvidia-smi -L' lists them."
    if not machine.served_gpus:
        yield Check("visible", Outcome.FAILED, found, advice)
    elif machine.visible and machine.visible.problem:
        yield Check("visible", Outcome.WARNING, machine.visible.problem.removesuffix("."), advice)
    else:
        yield Check("visible", Outcome.OK, found)


def check_device(number: int, slot: Slot) -> Iterator[Check]:
    """Yield what a GPU or slice is, and then each thing about it that limits Giveway."""
    reading = slot.reading
    if slot.fault == PROHIBITED:
        advice = (
            f"To allow jobs on it: sudo nvidia-smi -i {(slot.parent or slot).position} -c DEFAULT"
        )
        yield Check("card", Outcome.FAILED, f"{slot.model}: {slot.fault}", advice, number)
    elif reading is None:
        error = str(slot.fault)
        yield Check(
            "card", Outcome.FAILED, f"it cannot be read: {error}", _advice_on(error), number
        )
    else:
        yield Check("card", Outcome.OK, _describe(slot, reading), gpu=number)
        for found, advice in _limits_of(slot, reading):
            yield Check("card", Outcome.WARNING, found, advice, number)


def _describe(slot: Slot, reading: GpuReading) -> str:
    words = [reading.name, reading.uuid[:_SHOWN_OF_UUID]]
    if reading.memory_mib:
        shared = " shared with the CPU" if reading.is_integrated else ""
        words.append(show_memory(reading.memory_mib) + shared)
    if reading.slices is not None:
        words.append(f"MIG on with {count_of(len(reading.slices), 'slice')}")
    if slot.parent:
        words.append(f"a slice of GPU {slot.parent.position}")
    if reading.utilisation is not None:
        words.append(f"{reading.utilisation}% busy")
    return ", ".join(words)


def _limits_of(slot: Slot, reading: GpuReading) -> Iterator[tuple[str, str]]:
    if reading.has_pending_mode:
        is_on = reading.slices is not None
        yield (
            f"its next reset or reboot will turn MIG {'off' if is_on else 'on'}",
            f"To keep it as it is: sudo nvidia-smi -i {slot.position} -mig {int(is_on)}",
        )
    if reading.slices == ():
        yield (
            "MIG is on and no slice can be read, so it can run no job",
            f"Make some with 'giveway mig-plan', or: sudo nvidia-smi -i {slot.position} -mig 0",
        )
    if reading.slices is not None:
        return
    if not slot.memory:
        yield "it does not report its memory", "Ask for shares as in --gpus 0.5, not --gpu-memory."
    # No MIG slice reports its utilisation.
    if reading.utilisation is None and not slot.parent:
        yield (
            "it does not report how busy it is, so its jobs are never flagged as idle",
            "Give its jobs a --time-limit.",
        )
    if reading.is_exclusive:
        yield (
            "its compute mode admits one process, so jobs do not share it without MPS",
            f"To allow sharing: sudo nvidia-smi -i {slot.position} -c DEFAULT",
        )


def check_links(machine: Machine, reading: NvmlReading) -> Iterator[Check]:
    """Check that GPUs of one model have equally many NVLinks, as they do unless one is down."""
    gpus = [gpu for gpu in machine.gpus if gpu.reading and gpu.reading.slices is None]
    if len(gpus) < 2:
        return
    if not reading.links:
        advice = "See what 'nvidia-smi topo -m' says."
        found = "they cannot be read, so a job may not get the best connected GPUs"
        yield Check("links", Outcome.WARNING, found, advice)
        return
    counts = {gpu: max(count for count, _ in reading.links[gpu.device].values()) for gpu in gpus}
    yield Check("links", Outcome.OK, _describe_links(gpus, reading))
    for gpu, count in counts.items():
        usual = max(counts[other] for other in gpus if other.model == gpu.model)
        if count < usual:
            found = f"it has {count_of(count, 'live NVLink')}, where another such GPU has {usual}"
            advice = "Unless it is meant to lack a bridge, see 'nvidia-smi nvlink --status'."
            yield Check("links", Outcome.WARNING, found, advice, gpu.position)


def _describe_links(gpus: list[Slot], reading: NvmlReading) -> str:
    islands: dict[str, None] = {}
    for gpu in gpus:
        links = reading.links[gpu.device]
        joined = [other for other in gpus if other is gpu or links[other.device][0]]
        if len(joined) > 1:
            islands[",".join(str(other.position) for other in joined)] = None
    return f"NVLink joins GPUs {' and '.join(islands)}" if islands else "only PCIe joins the GPUs"
