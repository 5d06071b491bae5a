"""This module keeps the drains that admins have made, in the job store and in a copy outside it.

A GPU is drained because it is faulty, lent out or to be worked on, which stays so when the store
is lost. A drain names devices, and not their numbers, since those can change.
"""

import contextlib
import math
import time
from collections.abc import Collection

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from giveway._drivers.local.host.machine import Machine
from giveway._policy.displacement import find_displaced
from giveway._policy.schema import CalendarEntry, Policy
from giveway._protocol.home import Home
from giveway._protocol.periods import describe_displaced
from giveway._protocol.run_files import read_json, write_json
from giveway._protocol.status import DisplacedStatus
from giveway._store.job_store import JobStore
from giveway._store.records import KeyValue

_DEVICES_KEY = "drained-cards"
_DATED_KEY = "dated-drains"
_SEARCH_AGAIN_EVERY = 600


class DatedDrain(Struct, frozen=True, kw_only=True):
    """This is a drain with a start, an end or a reason. The calendar lists it."""

    name: str
    devices: tuple[str, ...] | None
    """None stands for the whole machine."""
    start: float
    """A Unix time."""
    duration: float | None
    reason: str
    stops_jobs: bool
    """Whether it is maintenance, for which jobs have to leave. If not, it keeps new ones off."""
    lead_time: float | None = None

    @property
    def end(self) -> float:
        return self.start + (self.duration or math.inf)

    def cards_on(self, machine: Machine) -> tuple[int, ...]:
        """Return the present numbers of its GPUs, and of their slices."""
        return tuple(
            number
            for number, slot in enumerate(machine.slots)
            if self.devices is None or {slot.device, (slot.parent or slot).device} & {*self.devices}
        )


class Drains(Struct, frozen=True):
    """These are all of a machine's drains."""

    devices: tuple[str, ...]
    """The devices that a plain drain has closed to new jobs."""
    dated: tuple[DatedDrain, ...] = ()
    last_number: int = 0
    """No name is used twice, so that an old command cannot undo a new drain."""

    @property
    def closed_devices(self) -> list[str]:
        closing = (drain.devices or () for drain in self.dated if not drain.stops_jobs)
        return [*self.devices, *(device for devices in closing for device in devices)]

    def maintenance_on(self, machine: Machine) -> dict[str, CalendarEntry]:
        """Return the engine's entries. One with no cards would take the whole machine."""
        entries = {}
        for drain in self.dated:
            cards = () if drain.devices is None else drain.cards_on(machine)
            if drain.stops_jobs and (cards or drain.devices is None):
                entries[drain.name] = CalendarEntry(
                    cards=cards,
                    start=drain.start,
                    duration=drain.duration,
                    reason=drain.reason,
                    lead_time=drain.lead_time,
                )
        return entries

    def displaced(
        self, policy: Policy, machine: Machine, since: float
    ) -> list[tuple[list[str], DisplacedStatus]]:
        """Return the teams' reservations that are left short, each after the drains that do it."""
        # One that stops no job takes its GPUs from a reservation just the same.
        dated = tuple(replace(each, stops_jobs=True) for each in self.dated)
        entries = replace(self, dated=dated).maintenance_on(machine)
        return list(find_displaced(policy.reservations, entries, [machine.node()], since))

    def without_ended(self, date: float) -> "Drains":
        return replace(self, dated=tuple(drain for drain in self.dated if drain.end > date))

    def without_devices(self, devices: Collection[str]) -> "Drains":
        """Take devices out of the drains that name them."""
        dated = []
        for drain in self.dated:
            if drain.devices is None:
                dated.append(drain)
            elif others := tuple(each for each in drain.devices if each not in devices):
                dated.append(replace(drain, devices=others))
        others = tuple(each for each in self.devices if each not in devices)
        return replace(self, devices=others, dated=tuple(dated))

    def to_records(self) -> list[KeyValue]:
        dated = {"dated": self.dated, "last_number": self.last_number}
        return [KeyValue(_DEVICES_KEY, self.devices), KeyValue(_DATED_KEY, dated)]


class DrainWarnings:
    """This warns of the reservations that drains leave short. The search is costly, so is kept."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._warnings: list[str] = []

    def of(self, drains: Drains, policy: Policy, machine: Machine) -> list[str]:
        date = time.time()
        made_for = drains.dated, policy.reservations, machine.node(), date // _SEARCH_AGAIN_EVERY
        if made_for != self._made_for:
            self._made_for = made_for
            self._warnings = [
                f"'{causes[0]}' {describe_displaced(displaced)}."
                for causes, displaced in drains.displaced(policy, machine, date)
            ]
        return self._warnings


def stored_drains(store: JobStore) -> Drains:
    stored = {"devices": store.value_of(_DEVICES_KEY) or [], **(store.value_of(_DATED_KEY) or {})}
    return msgspec.convert(stored, Drains)


class DrainsCopy:
    """The copy is up to date or absent, so it prevails over a store that may be an older one."""

    def __init__(self, home: Home) -> None:
        self._path = home.drains
        self.drains: Drains | None = None
        """What the file has, or None if there is no sound file."""
        with contextlib.suppress(OSError, msgspec.ValidationError):
            self.drains = msgspec.convert(read_json(str(self._path)), Drains)

    def keep(self, drains: Drains) -> None:
        """Copy what the store has just been given."""
        if drains == (self.drains or Drains(())):
            return
        try:
            write_json(str(self._path), msgspec.to_builtins(drains))
        except OSError:
            self.drains = None
            with contextlib.suppress(OSError):
                self._path.unlink()
        else:
            self.drains = drains
