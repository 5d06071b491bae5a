"""This module describes the machine's GPUs for the planner of MIG layouts, and checks a change."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import psutil

from giveway._drivers.local.host.machine import Machine, Slot
from giveway._drivers.local.host.visibility import VARIABLE
from giveway._drivers.local.runs.run import SupervisedRun
from giveway._engine import MigCard, MigNeed
from giveway._model.mig_changes import CardLayout, Cut

NOT_TO_BE_CHANGED = MigCard("", busy=True)
"""The planner leaves a GPU of no known model alone."""


def layout_of(machine: Machine, gpu: Slot) -> CardLayout:
    """Return a GPU's layout, as of the last good reading."""
    return None if gpu.slice.size else tuple(map(_cut_of, machine.slices_of(gpu)))


def _cut_of(part: Slot) -> Cut:
    return Cut(part.slice.profile, part.reading.start if part.reading else None)


def has_layout(machine: Machine, gpu: Slot, layout: CardLayout) -> bool:
    present = layout_of(machine, gpu)
    if gpu.reading is None or (present is None) != (layout is None):
        return False
    return Counter(present) == Counter(layout)


def slots_lost(machine: Machine, gpu: Slot, layout: CardLayout) -> list[Slot]:
    """Return the devices that a GPU has now, and would not have with this layout."""
    if gpu.slice.size:
        return [] if layout is None else [gpu]
    return [part for part in machine.slices_of(gpu) if _cut_of(part) not in (layout or ())]


def card_of(machine: Machine, gpu: Slot, held: Collection[str]) -> MigCard:
    """Describe a GPU. `held` has the devices that jobs have been given."""

    def is_in_use(slot: Slot) -> bool:
        has_processes = slot.reading and (slot.reading.processes or slot.reading.graphics)
        return bool(has_processes) or slot.device in held

    layout = layout_of(machine, gpu)
    profiles = None if layout is None else tuple(cut.profile for cut in layout)
    if not machine.serves_all_of(gpu):
        return MigCard("", profiles, busy=True)
    parts = machine.slices_of(gpu)
    in_use = tuple(_cut_of(part) for part in parts if is_in_use(part))
    starts = tuple(cut.start for cut in layout or () if cut.start is not None)
    return MigCard(
        model=gpu.model,
        slices=profiles,
        busy=bool(in_use or gpu.fault) or is_in_use(gpu),
        running=tuple(MigNeed(cut.profile) for cut in in_use),
        memory=gpu.memory,
        index=machine.slots.index(gpu),
        devices=tuple(map(machine.slots.index, parts or [gpu])),
        starts=starts if len(starts) == len(parts) else (),
        in_use=() if gpu.fault else in_use,
        stated_family=gpu.stated_family,
    )


def lack_of_rights(machine: Machine) -> str | None:
    """Return a clause on why NVML would let this server change no layout, if it would not."""
    if os.geteuid():
        return "that takes root, and the server does not run as root"
    readings = (gpu.reading for gpu in machine.gpus if gpu.reading)
    if any(reading.refuses_partitioning for reading in readings):
        return "NVML does not permit it. In a container, the server needs CAP_SYS_ADMIN"
    return None


def jobs_with_numbers(runs: Mapping[str, SupervisedRun]) -> Iterator[str]:
    """Yield the running jobs that know their GPUs by number, and not by UUID.

    CUDA numbers the GPUs differently once any has MIG on. A process keeps those that it has
    opened, but the next one that such a job starts could get another job's.
    """
    for job_id, run in runs.items():
        if run.devices and run.supervisor_pid and not run.has_only_its_gpus:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(run.supervisor_pid).children()
                if any(child.environ().get(VARIABLE, "")[:1].isdigit() for child in children):
                    yield job_id
