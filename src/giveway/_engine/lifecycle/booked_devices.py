"""This module chooses the devices for each booking.

One that names its nodes or cards gets those. One that asks for a count gets GPUs of one model on as
few nodes as possible, so that its team's large jobs fit. Nothing of the choice is stored: only jobs
that can leave are put on booked devices, so after a restart an equally good choice is there.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from giveway._engine.base.calendar import Booking, DeviceSet
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.cluster.node_info import COSTLY, NEVER, NodeInfo
from giveway._engine.placement.device_filter import devices_of
from giveway._engine.rules.clearing import (
    has_to_leave,
    is_evictable,
    last_choice_at,
    saves_when_evicted,
)
from giveway._engine.state import State
from giveway._model.gpu_models import models_like
from giveway._model.resources import ALL_MODELS, WHOLE

_SPARE_NODES = 24


class Hindrance(IntEnum):
    """A Hindrance says how much a job stands in a booking's way."""

    NONE = 0
    LOSES_WORK = 1
    STAYS = 2


def hindrance_of(state: State, job: JobInfo, booking: Booking) -> Hindrance:
    job = state.jobs.get(job.id, job) if job.is_replica else job
    if not has_to_leave(state, job, booking, job.protected):
        return Hindrance.NONE
    if saves_when_evicted(state, job, booking, job.protected):
        return Hindrance.NONE
    can_go = is_evictable(state, job, booking, job.protected)
    return Hindrance.LOSES_WORK if can_go else Hindrance.STAYS


class _Option(NamedTuple):
    """An _Option is one device that a booking could have. The least is the best."""

    stays: bool
    is_restricted: bool
    """It is a slice, or its node has more taints than others, so some jobs could not use it."""
    is_interrupted: bool
    """A booking that begins later in the period has it too."""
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

    @property
    def is_flawed(self) -> bool:
        return self.stays or self.is_restricted or self.is_interrupted or self.loses_work


_FLAWS = range(_Option._fields.index("node"))


def choose_devices(
    state: State, bookings: Sequence[Booking], before: Mapping[str, DeviceSet]
) -> bool:
    """Give each booking its devices, and say whether no later choice could be better."""
    is_settled = True
    done: list[Booking] = []
    nodes = state.cluster.nodes.values() if bookings else ()
    fewest_taints = min((node.taints for node in nodes if node.size), default=0)
    likeliest = cache(partial(_likeliest_nodes, state))
    for booking in sorted(bookings, key=lambda each: _choosing_order(state, each)):
        if booking.entry.gpus:
            chooser = _Chooser(
                state, booking, before.get(booking.period.name, {}), done, fewest_taints
            )
            is_settled &= chooser.choose(likeliest)
        else:
            rivals = _rivals_now(state, booking, done)
            others = (each for each in rivals if each.period.team != booking.period.team)
            _take_named_devices(state, booking, devices_of(others))
        done.append(booking)
    return is_settled


def _choosing_order(state: State, booking: Booking) -> tuple[float, ...]:
    """The booking with the least choice goes first, and maintenance before a team."""
    entry = booking.entry
    nodes = len(entry.nodes) or math.inf
    is_ahead = not booking.period.has_begun(state.now)
    return bool(entry.gpus), nodes, ALL_MODELS in entry.gpus, bool(entry.team), is_ahead


def _rivals_now(state: State, booking: Booking, others: Sequence[Booking]) -> list[Booking]:
    """Return those that want their devices at its start, or very soon. The rest can wait."""
    return [
        other
        for other in others
        if other.overlaps(booking)
        and (
            other.period.starts_at <= booking.period.starts_at
            or last_choice_at(state, other) <= state.now
        )
    ]


def _likeliest_nodes(state: State) -> dict[str, list[NodeInfo]]:
    """Return each model's nodes, with those first that look the easiest to clear."""

    def difficulty(node: NodeInfo) -> tuple[int, ...]:
        tasks = node.tasks_by_preemptibility
        return node.taints, tasks[NEVER], tasks[COSTLY], node.size - node.gpus_free_as_planned

    by_model = defaultdict(list)
    for node in sorted(state.cluster.nodes.values(), key=difficulty):
        for model in sorted(node.models) if node.is_in_service else ():
            by_model[model].append(node)
    return by_model


def _nodes_of(state: State, booking: Booking) -> Iterable[NodeInfo]:
    nodes = state.cluster.nodes
    names = booking.entry.nodes
    return (
        [nodes[name] for name in dict.fromkeys(names) if name in nodes] if names else nodes.values()
    )


def _numbers_on(node: NodeInfo, booking: Booking) -> list[int]:
    devices = enumerate(node.spec.devices)
    return [number for number, device in devices if booking.entry.covers(number, device)]


def _take_named_devices(state: State, booking: Booking, taken: DeviceSet) -> None:
    for node in _nodes_of(state, booking):
        name = node.spec.name
        booking.devices[name] = frozenset(_numbers_on(node, booking))
        for number in booking.devices[name]:
            size = node.spec.devices[number].slice.size
            is_open = node.is_in_service and node.open_types[number]
            is_lost = not is_open or number in taken.get(name, ())
            booking.gpus += size
            booking.missing += size if is_lost and booking.period.team else 0


class _Chooser:
    """A _Chooser picks the devices for one booking of a count of GPUs."""

    def __init__(
        self,
        state: State,
        booking: Booking,
        before: DeviceSet,
        others: Sequence[Booking],
        fewest_taints: int,
    ) -> None:
        self._state = state
        self._booking = booking
        self._fewest_taints = fewest_taints
        self._taken = devices_of(_rivals_now(state, booking, others))
        self._wanted_later = devices_of(each for each in others if each.overlaps(booking))
        # Once notices are near, all that matters is that the fewest jobs have to be stopped.
        is_near = last_choice_at(state, booking) <= state.now
        self._before = {} if is_near and not booking.period.has_begun(state.now) else before
        self._shared = {} if is_near else devices_of(others)

    def choose(self, likeliest: Callable[[], dict[str, list[NodeInfo]]]) -> bool:
        """Fill in the booking, and say whether nobody is in its way."""
        booking = self._booking
        nodes = self._state.cluster.nodes
        had = [nodes[name] for name in self._before if name in nodes and self._may_use(name)]
        # Most often the last choice is still good, and no other node need be read.
        chosen = self._pick([each for each in self._options(had) if not each.is_new])
        if not self._is_good(chosen):
            chosen = self._pick(self._options(dict.fromkeys([*had, *self._shortlist(likeliest())])))
        numbers = defaultdict(set)
        for option in chosen:
            numbers[option.node].add(option.number)
        booking.devices = {name: frozenset(numbers[name]) for name in sorted(numbers)}
        booking.gpus = _size(chosen)
        booking.missing = max(0, sum(booking.entry.gpus.values()) - booking.gpus)
        return not any(option.stays or option.loses_work for option in chosen)

    def _has_come_for_it(self, job: JobInfo) -> bool:
        """Say whether the booking should keep a job's devices, since its team is using it there.

        That matters only for a fresh choice: just before the period, or at a restart.
        """
        state = self._state
        booking = self._booking
        near_from = last_choice_at(state, booking)
        if self._before or state.now < near_from or not booking.is_for(job.team):
            return False
        is_new = job.phase is Phase.NOMINATED or job.started_at >= near_from
        return is_new or booking.period.has_begun(state.now)

    def _may_use(self, name: str) -> bool:
        return not self._booking.entry.nodes or name in self._booking.entry.nodes

    def _shortlist(self, likeliest: dict[str, list[NodeInfo]]) -> Iterator[NodeInfo]:
        """Yield the nodes that are worth a close look: more than enough of each model."""
        state = self._state
        booking = self._booking
        if booking.entry.nodes:
            yield from _nodes_of(state, booking)
            return
        yield from islice(map(state.cluster.nodes.__getitem__, self._shared), _SPARE_NODES)
        if last_choice_at(state, booking) <= state.now:
            own = filter(self._has_come_for_it, state.planned)
            yield from (state.cluster.nodes[each.node] for job in own for each in job.placement)
        for model, nodes in likeliest.items():
            lacking = sum(booking.entry.gpus.values())
            spare = _SPARE_NODES
            for node in nodes:
                wanted_later = self._wanted_later.get(node.spec.name, ())
                if len(self._taken.get(node.spec.name, ())) < len(node.open_types):
                    yield node
                for number, kind in enumerate(node.open_types):
                    if kind and kind.model == model and number not in wanted_later:
                        lacking -= kind.slice.size
                spare -= lacking <= 0
                if not spare:
                    break

    def _is_good(self, chosen: list[_Option]) -> bool:
        is_whole = _size(chosen) >= sum(self._booking.entry.gpus.values())
        return is_whole and not any(each.is_flawed for each in chosen)

    def _options(self, nodes: Iterable[NodeInfo]) -> list[_Option]:
        state = self._state
        booking = self._booking
        has_begun = booking.period.has_begun(state.now)
        options = []
        for node in nodes:
            name = node.spec.name
            worst: dict[int, Hindrance] = {}
            is_crowded = _lacks_cpus_or_memory(node) and not has_begun
            familiar = set(self._before.get(name, ()))
            for job, bindings in node.planned_jobs.items():
                hindrance = hindrance_of(state, job, booking)
                for number in (number for binding in bindings for number in binding.devices):
                    worst[number] = max(hindrance, worst.get(number, hindrance))
                    if self._has_come_for_it(job):
                        familiar.add(number)
            for number in _numbers_on(node, booking) if node.is_in_service else ():
                kind = node.open_types[number]
                if kind and number not in self._taken.get(name, ()):
                    flaws = (
                        worst.get(number) is Hindrance.STAYS,
                        kind.slice.size < WHOLE or node.taints > self._fewest_taints,
                        number in self._wanted_later.get(name, ()),
                        worst.get(number) is Hindrance.LOSES_WORK
                        or (is_crowded and number not in worst),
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


def _lacks_cpus_or_memory(node: NodeInfo) -> bool:
    """Say whether less than half is left of what goes with one GPU."""
    part = WHOLE / max(node.size, WHOLE)
    free = node.free_as_planned
    return free.cpu < part * node.capacity.cpu / 2 or free.memory < part * node.capacity.memory / 2


def _size(options: Iterable[_Option]) -> int:
    return sum(option.size for option in options)


def _merit(pick: list[_Option], wanted: int) -> tuple[int, ...]:
    """Order some devices as a way to get so many GPUs. The least is the best."""
    stays, is_restricted, *lesser = (sum(option[flaw] for option in pick) for flaw in _FLAWS)  # type: ignore[misc]
    models = len({option.model for option in pick})
    return -min(_size(pick), wanted), stays, is_restricted, models, *lesser


def _on_few_nodes(options: list[_Option], wanted: int) -> list[_Option]:
    """Take devices node by node. Restricted ones, and those where a job stays, come last."""
    groups: dict[tuple[bool, bool, str], list[_Option]] = defaultdict(list)
    for option in sorted(options):
        groups[option.stays, option.is_restricted, option.node].append(option)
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
