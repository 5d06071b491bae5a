"""This module works out which of NVIDIA's device files a run has no claim to.

A GPU's file is /dev/nvidiaN, where N is a minor number that need not be its index in nvidia-smi.
A MIG slice needs its GPU's file and two in /dev/nvidia-caps, for its GPU and compute instances.
The files that every job needs, such as /dev/nvidiactl and /dev/nvidia-uvm, are never named here.
"""

import re
from pathlib import Path

from giveway._drivers.local.host.machine import Machine, Slot
from giveway._drivers.local.runs.device_filter import DeviceNumber

PROC = Path("/proc")

# The driver keeps these numbers for GPUs. The minors above them are for its control files.
_GPU_MAJOR = 195
_GPU_MINORS = range(248)


class UnknownDevice(Exception):
    """The driver does not say which file is a device's, so none can safely be closed."""


def devices_to_close(machine: Machine, given: list[str]) -> list[DeviceNumber]:
    """Return all of the GPUs and slices but those with these UUIDs."""
    slots = [machine.slots[number] for number in machine.slot_numbers(given)]
    own = {_minor_of(slot.parent or slot) for slot in slots}
    closed = [(_GPU_MAJOR, minor) for minor in _GPU_MINORS if minor not in own]
    return closed + _other_slices([slot for slot in slots if slot.parent])


def _minor_of(gpu: Slot) -> int:
    """This is read each time, since a change of MIG mode can change it."""
    pci = gpu.reading.pci if gpu.reading else None
    # Only this GPU's file is read, since reading a failed one's could hang in the driver.
    address = "{:04x}:{:02x}:{:02x}.*".format(*pci) if pci else "*"
    folder = PROC / "driver/nvidia/gpus"
    for path in folder.glob(f"{address}/information"):
        text = _read(path)
        found = re.search(r"^Device Minor:\s*(\d+)", text, re.M)
        if found and gpu.device in text.split():
            return int(found[1])
    raise UnknownDevice(f"{folder} does not say which device file each GPU has")


def _other_slices(slices: list[Slot]) -> list[DeviceNumber]:
    """Return every instance that these slices' GPUs could have, but their own."""
    if not slices:
        return []
    gpus = set()
    own = set()
    for slot in slices:
        gpu = f"gpu{_minor_of(slot.parent or slot)}/"
        instance, _, compute = (slot.reading.instance if slot.reading else "").partition("/")
        gpus.add(gpu)
        own |= {f"{gpu}gi{instance}/access", f"{gpu}gi{instance}/ci{compute}/access"}
    table = PROC / "driver/nvidia-caps/mig-minors"
    minors = dict(re.findall(r"^(\S+) (\d+)$", _read(table), re.M))
    major = re.search(r"^ *(\d+) nvidia-caps$", _read(PROC / "devices"), re.M)
    if not (major and own <= minors.keys()):
        raise UnknownDevice(f"{table} does not say which device files each MIG slice has")
    return [
        (int(major[1]), int(minor))
        for name, minor in minors.items()
        if name.startswith(tuple(gpus)) and name not in own
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
