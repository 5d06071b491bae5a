"""This module works out the reservations that scontrol has to make."""

import itertools
import math
from datetime import UTC, datetime
from typing import NamedTuple

from giveway._model.resources import ALL_MODELS, WHOLE, quota_total
from giveway._policy.recurrence import occurrences, zone_of
from giveway._policy.schema import CalendarEntry, Policy, Repeat
from giveway._policy.slurm import slurm_name
from giveway._protocol.errors import UserError
from giveway.whatif._export.accounting import Settings, gpu_tres, in_whole_minutes, show_tres
from giveway.whatif._export.differences import Differences

_MAX_PERIODS = 100
_REPEAT_FLAGS = {Repeat.DAILY: "DAILY", Repeat.WEEKDAYS: "WEEKDAY", Repeat.WEEKLY: "WEEKLY"}


class Reservation(NamedTuple):
    """This is an entry of the calendar, or one period of it, as Slurm has it. Times are in UTC."""

    name: str
    settings: Settings


def reservations_of(
    policy: Policy, now: float, gpus_per_node: int | None, differences: Differences
) -> list[Reservation]:
    made: dict[str, Reservation] = {}
    # Maintenance may overlap a reservation that exists, but not the reverse, so it comes last.
    # Slurm picks nodes only once the named ones are taken.
    entries = sorted(policy.reservations.items(), key=lambda e: (not e[1].team, not e[1].nodes))
    for name, entry in entries:
        for reservation in _Entry(name, entry, differences).reservations(now, gpus_per_node):
            if made.setdefault(reservation.name, reservation) is not reservation:
                raise UserError(
                    f"{reservation.name} is a reservation, and also the name that one period of "
                    "another would get. Rename one."
                )
    return list(made.values())


class _Entry:
    """This translates one entry of the calendar."""

    def __init__(self, name: str, entry: CalendarEntry, differences: Differences) -> None:
        self._name = name
        self._entry = entry
        self._differences = differences

    def _key(self, key: str) -> str:
        return f"reservations.{self._name}.{key}"

    def _approximate(self, key: str, reason: str) -> None:
        self._differences.approximate(self._key(key), reason)

    def _leave_out(self, key: str, why: str) -> None:
        self._differences.lose(self._key(key), f"{why}, so the reservation is not made.")

    def reservations(self, now: float, gpus_per_node: int | None) -> list[Reservation]:
        entry = self._entry
        if entry.cards:
            return []  # It is listed with the other keys that have no setting.
        if entry.on_trace_clock:
            self._leave_out("start", "It is on the clock of a replay")
            return []
        periods = list(itertools.islice(occurrences(entry, now), _MAX_PERIODS + 1))
        if not periods:
            self._leave_out("start", "It is over")
            return []
        if (settings := self._what_it_takes(gpus_per_node)) is None:
            return []

        if entry.team:
            settings["Accounts"] = slurm_name(entry.team)
            # With this flag, the team's jobs need not name the reservation.
            flags = ["MAGNETIC"]
            if entry.lend:
                why = "Reserved GPUs that the team leaves unused stay idle."
                self._differences.lose(self._key("lend"), why)
        else:
            settings["Users"] = "root"
            flags = ["MAINT"]
        # Jobs with no time limit would otherwise keep it from being made at all.
        flags.append("IGNORE_JOBS")

        if entry.repeat and (entry.until is None or len(periods) > _MAX_PERIODS):
            flags.append(_REPEAT_FLAGS[entry.repeat])
            times = {self._name: self._first_of_repeats(periods, now)}
        else:
            times = {self._name_of(start): self._times(start, end, now) for start, end in periods}
        return [
            Reservation(name, when | settings | {"Flags": ",".join(flags)})
            for name, when in times.items()
        ]

    def _name_of(self, start: float) -> str:
        if not self._entry.repeat:
            return self._name
        for key in ("repeat", "until"):
            self._approximate(
                key, "Slurm's repeats never end, so each period is a reservation, named NAME-DATE."
            )
        return f"{self._name}-{datetime.fromtimestamp(start, zone_of(self._entry)):%Y%m%d}"

    def _first_of_repeats(self, periods: list[tuple[float, float]], now: float) -> Settings:
        self._approximate("time_zone", "Slurm repeats it by the clock of its controller's zone.")
        if self._entry.until is not None:
            why = f"It has over {_MAX_PERIODS} periods, and Slurm's repeats never end."
            self._differences.lose(self._key("until"), f"{why} Delete it when it is over.")
        if self._entry.start < now:
            self._approximate("start", "Slurm takes no start in the past, so it is the next one.")
        start, end = next(period for period in periods if period[0] >= now)
        return self._times(start, end, now)

    def _times(self, start: float, end: float, now: float) -> Settings:
        if start < now:
            self._approximate("start", "It has begun, so in Slurm it begins when it is made.")
            return {"StartTime": "now", "EndTime": _in_utc(end)}
        duration = in_whole_minutes(round(end - start, 3), self._key("duration"), self._differences)
        return {"StartTime": _in_utc(start), "Duration": duration}

    def _what_it_takes(self, gpus_per_node: int | None) -> Settings | None:
        entry = self._entry
        nodes = {"Nodes": ",".join(entry.nodes)} if entry.nodes else {}
        if not entry.gpus:
            return nodes or {"Nodes": "ALL"}
        if gpus_per_node is None:
            self._approximate(
                "gpus",
                "Slurm reserves a number of GPUs from 23.11, and with them only the cores that it "
                "picks. To reserve whole nodes, as any release can, export with --gpus-per-node.",
            )
            tres = gpu_tres(entry.gpus, self._key("gpus"), self._differences)
            return nodes | {"TRES": show_tres(tres)}

        if not entry.nodes and ALL_MODELS not in entry.gpus:
            self._leave_out("gpus", "It names a model, and not the nodes that have it")
            return None
        count = math.ceil(quota_total(entry.gpus) / WHOLE / gpus_per_node)
        whole = f"It is rounded up to whole nodes of {gpus_per_node} GPUs"
        if not entry.nodes:
            self._approximate("gpus", f"{whole}, which Slurm picks from its default partition.")
            return {"NodeCnt": str(count)}
        for key in ("gpus", "nodes"):
            self._approximate(key, f"{whole}: the first of those that it names.")
        return {"Nodes": ",".join(entry.nodes[:count])}


def _in_utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%S}"
