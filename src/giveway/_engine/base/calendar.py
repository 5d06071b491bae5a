"""This module holds the calendar: the next period of each reservation, with the devices for it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from giveway._engine.base.team import Team
from giveway._model.calendar import Period
from giveway._model.resources import Placement
from giveway._policy.schema import CalendarEntry

T = TypeVar("T")
_MOST_CACHED = 512

DeviceSet = dict[str, frozenset[int]]
"""Some devices' numbers, by the name of their node."""


@dataclass(slots=True, eq=False)
class Booking:
    """A Booking sets devices aside for the present or next period of one calendar entry.

    A later period needs no devices yet: a job that is out of this one's way is out of that one's.
    """

    entry: CalendarEntry
    period: Period
    ends_at: float
    in_force_from: float
    """Until then, it keeps no job off its devices."""
    lent_from: float
    """From then on, other teams may borrow what its team does not use."""
    devices: DeviceSet = field(default_factory=dict)
    gpus: int = 0
    """The size of those devices, in thousandths of a GPU."""
    missing: int = 0

    @property
    def takes_whole_nodes(self) -> bool:
        """Whether it bears on jobs without GPUs too."""
        return not (self.entry.gpus or self.entry.cards)

    def is_for(self, team: Team) -> bool:
        return any(ancestor.name == self.period.team for ancestor in team.ancestors)

    def overlaps(self, other: "Booking") -> bool:
        return self.period.starts_at < other.ends_at and other.period.starts_at < self.ends_at

    def touches(self, placement: Placement) -> bool:
        for binding in placement:
            devices = self.devices.get(binding.node)
            if devices is not None and (self.takes_whole_nodes or devices & {*binding.devices}):
                return True
        return False


class Calendar:
    """The Calendar holds the bookings. lifecycle/bookings.py keeps them up to date."""

    def __init__(self) -> None:
        self.drains: dict[str, CalendarEntry] = {}
        """The maintenance that a driver has entered, beside the policy's reservations."""
        self.date_ahead = 0.0
        """How many seconds the date is ahead of the engine's clock."""
        self.bookings: list[Booking] = []
        """The earliest comes first."""
        self.next_change = math.inf
        """When the bookings have to be made again."""
        self.made_at = -math.inf
        self.could_be_better = False
        """Whether some booking might find better devices, once others have come free."""
        self.fingerprint: Hashable = ()
        """All about the bookings that bears on jobs. Only if this changes are jobs tried again."""
        self.cache: dict[Hashable, Any] = {}
        """What has been worked out from these bookings."""

    def cached(self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self.cache:
            value = work_out()
            if len(self.cache) >= _MOST_CACHED:
                self.cache.clear()
            self.cache[key] = value
        found: T = self.cache[key]
        return found

    def invalidate(self) -> None:
        """Have the bookings made again before anything is decided."""
        self.next_change = -math.inf
