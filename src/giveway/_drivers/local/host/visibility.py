"""This module works out which of the machine's devices a CUDA_VISIBLE_DEVICES names."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from giveway._protocol.home import Home
from giveway._sources.cuda.reader import cuda_process, cuda_uuid
from giveway._sources.nvml.reader import GpuReading

VARIABLE = "CUDA_VISIBLE_DEVICES"

_ORDER_VARIABLE = "CUDA_DEVICE_ORDER"
_PCI_ORDER = "PCI_BUS_ID"
_INDEX = re.compile(r"\+?[0-9]{1,9}")
# These are the usual ways to name no device. The last is Slurm's.
_NONE = ("", "-1", "NoDevFiles")
_LONGEST_SHOWN = 100


class Visible(NamedTuple):
    """These are the devices that a CUDA_VISIBLE_DEVICES names."""

    gpus: frozenset[int]
    """GPUs, by their position in PCI order. One with MIG on stands for all of its slices."""
    slices: frozenset[str] = frozenset()
    """Single MIG slices, by UUID."""
    problem: str | None = None
    """Why these may not be the devices that were meant."""


class Visibility(NamedTuple):
    """This is the setting by which someone keeps their programs to some of the GPUs."""

    devices: str
    is_in_pci_order: bool = False
    """Whether its indices are nvidia-smi's. By default, CUDA puts the fastest GPU first."""

    @classmethod
    def of(cls, environment: Mapping[str, str], home: Home) -> "Visibility | None":
        """Return the setting in an environment. One that this server gave a job does not count."""
        # A hook has no notice file, and a job's checkpoint folder may be its owner's choice.
        paths = (
            environment.get(f"GIVEWAY_{name}", "") for name in ("NOTICE_FILE", "CHECKPOINT_DIR")
        )
        is_job = any(path.startswith(f"{home.jobs}/") for path in paths)
        if is_job or VARIABLE not in environment:
            return None
        return cls(environment[VARIABLE], environment.get(_ORDER_VARIABLE) == _PCI_ORDER)

    def __str__(self) -> str:
        return f"{VARIABLE}={self.devices[:_LONGEST_SHOWN]!r}"

    def resolve(self, cards: Sequence[GpuReading]) -> Visible:
        """Find the devices by nvidia-smi's numbers. As in CUDA, an invalid entry ends the list."""
        found: list[int | str] = []
        problem = None
        entries = [entry.strip() for entry in self.devices.split(",")]
        for count, entry in enumerate(entries, start=1):
            device = _find(entry, cards)
            if device is None:
                if entry not in _NONE or any(entries[count:]):
                    problem = (
                        f"{self}: {entry[:_LONGEST_SHOWN]!r} names no single GPU or slice, "
                        "so it and any later entries are left out, as CUDA leaves them out."
                    )
                break
            found.append(device)
        gpus = frozenset(device for device in found if isinstance(device, int))
        slices = frozenset(device for device in found if isinstance(device, str))
        return Visible(gpus, slices, problem)

    async def resolve_as_cuda_does(self, cards: Sequence[GpuReading]) -> Visible:
        """Find the devices, and ask CUDA wherever its numbers may differ from nvidia-smi's."""
        visible = self.resolve(cards)
        if not (visible.gpus and self._may_be_numbered_otherwise(cards)):
            return visible
        order = _PCI_ORDER if self.is_in_pci_order else "FASTEST_FIRST"
        environment = os.environ | {VARIABLE: self.devices, _ORDER_VARIABLE: order}
        async with cuda_process(environment) as seen:
            if seen.error:
                problem = (
                    f"{self} is read with nvidia-smi's numbers, but CUDA may number these GPUs "
                    f"otherwise, and could not be asked ({seen.error}). Name them by UUID."
                )
                return visible._replace(problem=problem)
            gpus = (n for n, card in enumerate(cards) if cuda_uuid(card.uuid) in seen.devices)
            return visible._replace(gpus=frozenset(gpus))

    def _may_be_numbered_otherwise(self, cards: Sequence[GpuReading]) -> bool:
        # With MIG on, CUDA shows a process only some of what it may use, so it is no guide.
        if any(card.slices is not None for card in cards):
            return False
        if not any(_INDEX.fullmatch(entry.strip()) for entry in self.devices.split(",")):
            return False
        is_mixed = len({card.name for card in cards}) > 1
        return any(card.fault for card in cards) or (is_mixed and not self.is_in_pci_order)


def _find(entry: str, cards: Sequence[GpuReading]) -> int | str | None:
    """Return the position of the GPU that an entry names, or the UUID of the slice."""
    if _INDEX.fullmatch(entry):
        return int(entry) if int(entry) < len(cards) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    devices: dict[str, int | str] = {}
    for position, card in enumerate(cards):
        devices[card.uuid.lower()] = position
        for part in card.slices or ():
            devices[part.uuid.lower()] = part.uuid
            # This is how drivers before R470 named a slice, and CUDA still accepts it.
            if entry.lower() == f"MIG-{card.uuid}/{part.instance}".lower():
                return part.uuid
    prefix = entry.lower()
    if prefix in devices:
        return devices[prefix]
    matches = [device for uuid, device in devices.items() if uuid.startswith(prefix)]
    return matches[0] if len(matches) == 1 else None
