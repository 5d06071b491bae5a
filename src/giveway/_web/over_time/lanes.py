"""This module gives each GPU of a small fleet a row, and lays the runs out on the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from giveway._model.resources import WHOLE, Node
from giveway._service.fleet_forecast import BookedPeriod, ExpectedRun, FleetForecast
from giveway._service.reports import Report, in_gpus
from giveway._slurm.hostlist import expand_hostlist

MOST_LANES = 256
MOST_PAST_RUNS = 1000


@dataclass
class _Lane:
    """A _Lane is the row of one device. Runs are put on it from the latest to the earliest."""

    row: int
    size: int
    taken: list[tuple[float, int, int]] = field(default_factory=list)
    """For each run on it at the time reached, its start, and the part that it has: from and to."""

    def free_before(self, moment: float) -> int:
        self.taken = [part for part in self.taken if part[0] < moment]
        return self.size - sum(end - begin for _, begin, end in self.taken)

    def take(self, amount: int, since: float, until: float) -> tuple[float, float]:
        """Return the top and the bottom, in rows, of the first gap that is large enough."""
        self.free_before(until)
        amount = min(amount, self.size)
        begin = 0
        for _, first, last in sorted(self.taken, key=lambda part: part[1]):
            if first - begin < amount:
                begin = max(begin, last)
        begin = min(begin, self.size - amount)
        self.taken.append((since, begin, begin + amount))
        return self.row + begin / self.size, self.row + (begin + amount) / self.size


def has_lanes(nodes: Sequence[Node]) -> bool:
    return sum(bool(device.slice.size) for node in nodes for device in node.devices) <= MOST_LANES


class Lanes:
    """Lanes are the rows of a fleet, node by node."""

    def __init__(self, nodes: Sequence[Node], *, knows_cards: bool) -> None:
        self._knows_cards = knows_cards
        self._lanes: dict[str, dict[int, _Lane]] = {}
        self._labels: list[str] = []
        # Shorter names come first, so that node-9 is before node-10.
        for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):
            for number, device in enumerate(node.devices):
                if device.slice.size:
                    lane = _Lane(len(self._labels), device.slice.size)
                    self._lanes.setdefault(node.name, {})[number] = lane
                    name = f"{'GPU' if device.part_of is None else 'Slice'} {number}"
                    self._labels.append(name if knows_cards else node.name)

    def lay_out(
        self,
        ended: Sequence[sa.Row[Any]],
        forecast: FleetForecast,
        periods: Sequence[BookedPeriod],
        until: float,
        name_of: Callable[[str], str | None],
    ) -> Report:
        """`ended` are the ledger's runs, the latest first. There may be one more than is shown."""
        placed = [run for run in forecast.placed if run.gpus and run.starts_at < until]
        placed.sort(key=lambda run: run.ends_at, reverse=True)
        runs = [self._expected(run, name_of(run.job_id)) for run in placed]
        runs += map(self._ended, ended[:MOST_PAST_RUNS])
        return {
            "rows": self._labels,
            "knows_cards": self._knows_cards,
            "runs": sorted(runs, key=lambda run: run["from"]),
            "cut_before": ended[MOST_PAST_RUNS].ended_at if len(ended) > MOST_PAST_RUNS else None,
            "placed_until": forecast.placed_until if forecast.placed_until < until else None,
            "left_out": forecast.left_out if forecast.placed_until > forecast.at else 0,
            "booked": [self._rows_of(period) for period in periods],
        }

    def _expected(self, run: ExpectedRun, name: str | None) -> Report:
        parts = [
            lane.take(share, run.starts_at, run.ends_at)
            for binding in run.placement
            for number, share in binding.shares_by_device()
            if (lane := self._lanes.get(binding.node, {}).get(number))
        ]
        return {
            "job": run.job_id,
            "name": name,
            "team": run.team,
            "tier": run.tier,
            "gpus": in_gpus(run.gpus),
            "state": "running" if run.has_started else "forecast",
            "from": run.starts_at,
            "to": None if run.ends_at == math.inf else run.ends_at,
            "parts": _joined(parts),
        }

    def _ended(self, run: sa.Row[Any]) -> Report:
        gpus = sum(run.gpus.values())
        parts = [
            lane.take(amount, run.started_at, run.ended_at)
            for lane, amount in self._lanes_of_ended(run, gpus)
        ]
        return {
            "job": run.job,
            "submitted": run.submitted_at,
            "name": run.name,
            "team": run.team,
            "tier": run.tier,
            "gpus": in_gpus(gpus),
            "state": "ended",
            "reason": run.reason,
            "from": run.started_at,
            "to": run.ended_at,
            "parts": _joined(parts),
        }

    def _lanes_of_ended(self, run: sa.Row[Any], gpus: int) -> Iterator[tuple[_Lane, int]]:
        """Where the very cards are not known, any rows of its nodes that were free will do."""
        if self._knows_cards:
            lanes = next(iter(self._lanes.values()), {})  # Such a fleet is one machine.
            cards = run.cards or ()
            yield from ((lanes[card], gpus // len(cards)) for card in cards if card in lanes)
            return
        nodes = expand_hostlist(run.node)
        for index, node in enumerate(nodes):
            # Slurm gives only a job's total, so whole GPUs are dealt out to its nodes in turn.
            dealt = len(range(index, gpus // WHOLE, len(nodes))) * WHOLE
            left = gpus if len(nodes) == 1 else dealt
            lanes = self._lanes.get(node, {})
            free = [(lane, lane.free_before(run.ended_at)) for lane in lanes.values()]
            for lane, room in sorted(free, key=lambda each: -each[1]):
                if amount := min(left, max(0, room)):
                    left -= amount
                    yield lane, amount

    def _rows_of(self, period: BookedPeriod) -> list[list[float]]:
        lanes = (
            self._lanes.get(node, {}).get(number)
            for node, numbers in period.devices.items()
            for number in numbers
        )
        return _joined([(lane.row, lane.row + 1) for lane in lanes if lane])


def _joined(parts: Sequence[tuple[float, float]]) -> list[list[float]]:
    """Make one bar of the parts that touch."""
    joined: list[list[float]] = []
    for top, bottom in sorted(parts):
        if joined and joined[-1][1] == round(top, 3):
            joined[-1][1] = round(bottom, 3)
        else:
            joined.append([round(top, 3), round(bottom, 3)])
    return joined
