"""This module chooses the devices for each booking.

One that names its nodes or cards gets those. One that asks for a count gets GPUs of one model on as
few nodes as possible, so that its team's large jobs fit. Nothing of the choice is stored: only jobs
that can leave are put on booked devices, so after a restart an equally good choice is there.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from giveway._engine.base.calendar import Booking, DeviceSet
from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.placement.device_filter import devices_of
from giveway._engine.rules.calendar import (
    can_be_cleared,
    has_to_leave,
    last_choice_at,
    leaves_without_loss,
)
from giveway._engine.state import State
from giveway._model.gpu_models import models_like
from giveway._model.resources import ALL_MODELS, WHOLE


class Hindrance(IntEnum):
    """A Hindrance says how much a job stands in a booking's way."""

    NONE = 0
    LOSES_WORK = 1
    STAYS = 2


def hindrance_of(state: State, job: JobInfo, booking: Booking) -> Hindrance:
    job = state.jobs.get(job.id, job) if job.is_replica else job
    if not has_to_leave(state, job, booking, job.protected):
        return Hindrance.NONE
    if leaves_without_loss(state, job, booking, job.protected):
        return Hindrance.NONE
    can_go = can_be_cleared(state, job, booking, job.protected)
    return Hindrance.LOSES_WORK if can_go else Hindrance.STAYS


class _Option(NamedTuple):
    """An _Option is one device that a booking could have. The least is the best."""

    stays: bool
    is_sliced: bool
    loses_work: bool
    is_new: bool
    """The booking did not have it before, and its team is not using it in the period."""
    is_unshared: bool
    """No booking at another time has it, so it would be one more that some jobs must avoid."""
    is_busy: bool
    node: str
    number: int
    size: int
    model: str


_FLAWS = range(_Option._fields.index("node"))


def choose_devices(
    state: State, bookings: Sequence[Booking], before: Mapping[str, DeviceSet]
) -> bool:
    """Give each booking its devices, and say whether no later choice could be better."""
    is_settled = True
    done: list[Booking] = []
    for booking in sorted(bookings, key=lambda each: _freedom_of(state, each)):
        at_that_time = [each for each in done if each.overlaps(booking)]
        if booking.entry.gpus:
            taken = devices_of(at_that_time)
            chooser = _Chooser(state, booking, taken, before.get(booking.period.name, {}), done)
            is_settled &= chooser.choose()
        else:
            rivals = (each for each in at_that_time if each.period.team != booking.period.team)
            _take_named_devices(state, booking, devices_of(rivals))
        done.append(booking)
    return is_settled


def _freedom_of(state: State, booking: Booking) -> tuple[bool, ...]:
    """The booking with the least choice goes first, and maintenance before a team."""
    entry = booking.entry
    is_ahead = not booking.period.has_begun(state.now)
    return bool(entry.gpus), not entry.nodes, ALL_MODELS in entry.gpus, bool(entry.team), is_ahead


def _nodes_of(state: State, booking: Booking) -> Iterable[NodeInfo]:
    nodes = state.cluster.nodes
    names = booking.entry.nodes
    return (
        [nodes[name] for name in dict.fromkeys(names) if name in nodes] if names else nodes.values()
    )


def _numbers_on(node: NodeInfo, booking: Booking) -> list[int]:
    cards = booking.entry.cards
    return [number for number in range(len(node.spec.devices)) if not cards or number in cards]


def _take_named_devices(state: State, booking: Booking, taken: DeviceSet) -> None:
    for node in _nodes_of(state, booking):
        name = node.spec.name
        booking.devices[name] = frozenset(_numbers_on(node, booking))
        for number in booking.devices[name]:
            size = node.spec.devices[number].slice.size
            is_lost = not node.open_types[number] or number in taken.get(name, ())
            booking.gpus += size
            booking.missing += size if is_lost and booking.period.team else 0


class _Chooser:
    """A _Chooser picks the devices for one booking of a count of GPUs."""

    def __init__(
        self,
        state: State,
        booking: Booking,
        taken: DeviceSet,
        before: DeviceSet,
        others: Sequence[Booking],
    ) -> None:
        self._state = state
        self._booking = booking
        self._taken = taken
        # Once notices are near, all that matters is that the fewest jobs have to be stopped.
        is_near = last_choice_at(state, booking) <= state.now < booking.period.starts_at
        self._before = {} if is_near else before
        self._shared = {} if is_near else devices_of(others)

    def choose(self) -> bool:
        """Fill in the booking, and say whether it has all that it wants with nobody in its way."""
        booking = self._booking
        nodes = _nodes_of(self._state, booking)
        # Most often the last choice is still good, and the rest of the fleet need not be read.
        had = (each for each in nodes if each.spec.name in self._before)
        chosen = self._pick([each for each in self._options(had) if not each.is_new])
        if not self._is_good(chosen):
            chosen = self._pick(self._options(nodes))
        numbers = defaultdict(set)
        for option in chosen:
            numbers[option.node].add(option.number)
        booking.devices = {name: frozenset(numbers[name]) for name in sorted(numbers)}
        booking.gpus = _size(chosen)
        booking.missing = max(0, sum(booking.entry.gpus.values()) - booking.gpus)
        return not any(option.stays or option.loses_work for option in chosen)

    def _is_good(self, chosen: list[_Option]) -> bool:
        is_whole = _size(chosen) >= sum(self._booking.entry.gpus.values())
        return is_whole and not any(option.stays or option.loses_work for option in chosen)

    def _options(self, nodes: Iterable[NodeInfo]) -> list[_Option]:
        state = self._state
        booking = self._booking
        has_begun = booking.period.has_begun(state.now)
        options = []
        for node in nodes:
            name = node.spec.name
            worst: dict[int, Hindrance] = {}
            familiar = set(self._before.get(name, ()))
            for job, bindings in node.planned_jobs.items():
                hindrance = hindrance_of(state, job, booking)
                for number in (number for binding in bindings for number in binding.devices):
                    worst[number] = max(hindrance, worst.get(number, hindrance))
                    if has_begun and not self._before and booking.is_for(job.team):
                        familiar.add(number)
            for number in () if node.spec.unschedulable else _numbers_on(node, booking):
                kind = node.open_types[number]
                if kind and number not in self._taken.get(name, ()):
                    flaws = (
                        worst.get(number) is Hindrance.STAYS,
                        kind.slice.size < WHOLE,
                        worst.get(number) is Hindrance.LOSES_WORK,
                        number not in familiar,
                        number not in self._shared.get(name, ()),
                        number in worst,
                    )
                    options.append(_Option(*flaws, name, number, kind.slice.size, kind.model))
        return options

    def _pick(self, options: list[_Option]) -> list[_Option]:
        chosen: list[_Option] = []
        known = list(dict.fromkeys(option.model for option in options))
        for name, gpus in self._booking.entry.gpus.items():
            models = known if name == ALL_MODELS else models_like([name], known)
            choices = [[model] for model in models] + ([models] if len(models) != 1 else [])
            used = set(chosen)
            picks = (
                _on_few_nodes([o for o in options if o.model in choice and o not in used], gpus)
                for choice in choices
            )
            chosen += min(picks, key=lambda pick: _merit(pick, gpus))
        return chosen


def _size(options: Iterable[_Option]) -> int:
    return sum(option.size for option in options)


def _merit(pick: list[_Option], wanted: int) -> tuple[int, ...]:
    """Order some devices as a way to get so many GPUs. The least is the best."""
    stays, is_sliced, *lesser = (sum(option[flaw] for option in pick) for flaw in _FLAWS)  # type: ignore[misc]
    models = len({option.model for option in pick})
    return -min(_size(pick), wanted), stays, is_sliced, models, *lesser


def _on_few_nodes(options: list[_Option], wanted: int) -> list[_Option]:
    """Take devices node by node. Sliced ones, and those that a job will not leave, come last."""
    groups: dict[tuple[bool, bool, str], list[_Option]] = defaultdict(list)
    for option in sorted(options):
        groups[option.stays, option.is_sliced, option.node].append(option)
    largest = max(map(_size, groups.values()), default=0)

    def best_of(group: list[_Option]) -> list[_Option]:
        return group[: -(-wanted // group[0].size)]

    def order(key: tuple[bool, bool, str]) -> tuple[object, ...]:
        return *key[:2], _merit(best_of(groups[key]), wanted), len(groups[key]), key

    chosen: list[_Option] = []
    keys = sorted(groups, key=order, reverse=True)
    while wanted > 0 and keys:
        if wanted < largest:
            keys.sort(key=order, reverse=True)
        taken = best_of(groups[keys.pop()])
        chosen += taken
        wanted -= _size(taken)
    return chosen
