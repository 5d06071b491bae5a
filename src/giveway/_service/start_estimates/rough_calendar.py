"""This module fits a rough start to the calendar.

A reservation is taken to keep the devices that it has now, and the GPUs that are left are one pool.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from giveway._engine import JobOutline, Snapshot
from giveway._model.calendar import BookingView
from giveway._model.events import ClockSet, NodeChanged
from giveway._model.resources import Amounts, DeviceState
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry
from giveway._service.start_estimates.rough import rough_waits

_MOST_PERIODS = 200
"""A job that is kept off its GPUs by so many periods in a row is taken never to get them."""

_Device = tuple[str, int]


class _Booked(NamedTuple):
    """This is one entry of the calendar, with its next period and the devices that work."""

    entry: CalendarEntry
    view: BookingView
    devices: frozenset[_Device]


class RoughCalendar:
    """A RoughCalendar says when the GPUs are open to a job. Its times are on the engine's clock."""

    def __init__(
        self, snapshot: Snapshot, bookings: Sequence[BookingView], jobs: Sequence[JobOutline]
    ) -> None:
        self._now = snapshot.now
        self._policy = snapshot.policy
        self._jobs = jobs
        self._date_ahead = 0.0
        self._devices: dict[_Device, tuple[str, int]] = {}
        """The model and the size of each device that works."""
        for event in snapshot.events:
            if isinstance(event, ClockSet):
                self._date_ahead = event.ahead
            elif isinstance(event, NodeChanged):
                for number, device in enumerate(event.node.devices):
                    if device.state is DeviceState.OPEN:
                        self._devices[event.node.name, number] = device.model, device.slice.size
        self._booked = []
        for view in bookings:
            devices = {(node, each) for node, numbers in view.devices.items() for each in numbers}
            if entry := self._policy.reservations.get(view.period.name):
                self._booked.append(_Booked(entry, view, frozenset(devices & self._devices.keys())))
        self._sizes: dict[tuple[frozenset[str], tuple[int, ...] | None], int] = {}
        self._maintenance: dict[frozenset[str], list[tuple[float, float, float]]] = {}
        self._waits_within: dict[str, dict[str, float]] = {}

    def fit(self, job: JobOutline, start_at: float) -> float:
        """Correct the time of a job's turn, which was worked out as if there were no calendar."""
        return min([self._after_maintenance(job, start_at), *self._starts_of_right(job)])

    def open_at(self, job: JobOutline, moment: float) -> float:
        """Return the first time from a moment on when enough GPUs are open to a job."""
        spare = self._size(job.models) - job.gpus
        others = tuple(i for i, each in enumerate(self._booked) if not self._is_for(each, job))
        if self._size(job.models, others) <= spare:
            return moment
        for _ in range(_MOST_PERIODS):
            if moment == math.inf:
                break
            ends = {i: self._closed_until(self._booked[i], job, moment) for i in others}
            closed = {index: end for index, end in ends.items() if end > moment}
            if not closed or self._size(job.models, tuple(closed)) <= spare:
                return moment
            moment = min(closed.values())
        return math.inf

    def _closed_until(self, booked: _Booked, job: JobOutline, moment: float) -> float:
        entry = booked.entry
        start, end = next(self._periods(entry, moment), (math.inf, moment))
        if start <= moment:
            is_open = job.can_leave and entry.lend and entry.team is not None
        else:
            is_far_off = entry.lead_time is not None and moment < start - entry.lead_time
            is_open = job.can_leave or is_far_off or moment + job.time_left <= start
        return moment if is_open else end

    def _after_maintenance(self, job: JobOutline, start_at: float) -> float:
        """The jobs that go first lose the GPU time that maintenance takes."""
        if job.models not in self._maintenance:
            periods = (
                self._periods_with_part(index, job.models)
                for index, each in enumerate(self._booked)
                if each.entry.team is None and self._size(job.models, (index,))
            )
            self._maintenance[job.models] = list(islice(heapq.merge(*periods), _MOST_PERIODS))
        for start, end, part in self._maintenance[job.models]:
            if not start < start_at < math.inf:
                break
            slowed_by = (start_at - start) * part / (1 - part) if part < 1 else math.inf
            start_at += min((end - start) * part, slowed_by)
        return start_at

    def _periods_with_part(
        self, index: int, models: frozenset[str]
    ) -> Iterator[tuple[float, float, float]]:
        part = self._size(models, (index,)) / self._size(models)
        for start, end in self._periods(self._booked[index].entry, self._now):
            yield max(start, self._now), end, part

    def _starts_of_right(self, job: JobOutline) -> Iterator[float]:
        """Yield a job's start in the next period of each reservation of its team's."""
        for booked in self._booked:
            period = booked.view.period
            gpus: Amounts = booked.view.gpus
            if not self._is_for(booked, job) or job.gpus > sum(gpus.get(m, 0) for m in job.models):
                continue
            if period.name not in self._waits_within:
                has_begun = period.has_begun(self._now)
                own = [each for each in self._jobs if self._is_for(booked, each)]
                own = [each for each in own if has_begun or not each.is_running]
                waits = rough_waits(own, self._policy, gpus, frozenset(gpus))
                self._waits_within[period.name] = waits
            wait = self._waits_within[period.name].get(job.spec.id, math.inf)
            start_at = max(period.starts_at, self._now) + wait
            if start_at < (period.ends_at or math.inf):
                yield start_at

    def _is_for(self, booked: _Booked, job: JobOutline) -> bool:
        team = booked.entry.team
        return team is not None and team in self._policy.ancestors(job.spec.team)

    def _periods(self, entry: CalendarEntry, after: float) -> Iterator[tuple[float, float]]:
        ahead = self._date_ahead
        periods = ((start - ahead, end - ahead) for start, end in occurrences(entry, after + ahead))
        return (period for period in periods if period[1] > after)

    def _size(self, models: frozenset[str], indices: tuple[int, ...] | None = None) -> int:
        """Return how much of these models some entries take together, or else the fleet has."""
        if (models, indices) not in self._sizes:
            taken = {device for index in indices or () for device in self._booked[index].devices}
            kinds = map(self._devices.__getitem__, self._devices if indices is None else taken)
            self._sizes[models, indices] = sum(size for model, size in kinds if model in models)
        return self._sizes[models, indices]
