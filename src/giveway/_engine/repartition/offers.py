"""This module works out what one node could do for a waiting job, by changing its cards."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.mig_layouts import layout_around
from giveway._engine.mig_plan import MigCard, MigNode, MigStrategy
from giveway._engine.repartition.demand import Demand, Target, Want
from giveway._engine.repartition.leaving import jobs_on, may_all_leave
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.reservations import reservations_against
from giveway._engine.state import State
from giveway._model.mig import MigProfile
from giveway._model.mig_changes import CardChange, CardLayout, Cut
from giveway._model.reasons import LayoutObstacle
from giveway._policy.schema import MigRules


class Offer(NamedTuple):
    """An Offer is a change that would let a node take one more task of a job, at least."""

    node: MigNode
    victims: tuple[JobInfo, ...]
    tasks: int
    """How many of the job's tasks the node could then take."""
    cuts_a_whole_card: bool
    layouts: Callable[[], dict[int, CardLayout]]
    """This works out the cards' layouts, which is worth doing only for the best offer."""

    @property
    def cost(self) -> tuple[int, ...]:
        """The least is the best. Whole cards are cut last, as large jobs have only those."""
        return sum(job.gpus for job in self.victims), self.cuts_a_whole_card, -self.tasks

    def cards(self) -> tuple[CardChange, ...]:
        layouts = self.layouts()
        return tuple(CardChange(n, self.node.cards[n].layout, layouts[n]) for n in sorted(layouts))


class _Option(NamedTuple):
    """An _Option is one way to change one card."""

    gain: int
    """How many more of the wanted devices it has room for."""
    kept: tuple[Cut, ...] = ()
    victims: tuple[JobInfo, ...] = ()


def is_opened(rules: MigRules, node: MigNode) -> bool:
    is_named = not rules.nodes or any(fnmatchcase(node.name, each) for each in rules.nodes)
    return rules.automatic and is_named


def opened_cards(rules: MigRules, node: MigNode) -> list[int]:
    """Return the numbers of the cards that the policy lets the rule change."""
    if not is_opened(rules, node):
        return []
    return [
        number
        for number, card in enumerate(node.cards)
        if card.family and (not rules.cards or node.index_of(number) in rules.cards)
    ]


def cards_to_change(
    want: Want, node: MigNode, opened: Sequence[int]
) -> tuple[Target, list[int]] | None:
    """Return what a node would make for a job, and the cards that could have more of that."""
    targets = {}
    for number in opened:
        card = node.cards[number]
        target = want.target_on(card, node)
        if target and target.count_on(card) < target.room_on(card):
            targets[number] = target
    if not targets:
        return None
    # The devices of one task are all alike.
    [(target, _)] = Counter(targets.values()).most_common(1)
    return target, [number for number, each in targets.items() if each == target]


def booked_devices(state: State, node: NodeInfo, attempt: Attempt) -> set[int]:
    """Return the devices that are set aside now, or will be before a new layout may change."""
    soon = state.now + state.policy.mig.keep_for
    bookings = (each for each in state.calendar.bookings if each.period.starts_at < soon)
    booked = {number for each in bookings for number in each.devices.get(node.spec.name, ())}
    for reservation in reservations_against(state, attempt) if node.reservations else ():
        bindings = node.reservations.get(reservation, ())
        booked.update(number for binding in bindings for number in binding.devices)
    return booked


def free_devices(state: State, node: NodeInfo, attempt: Attempt, want: Want, target: Target) -> int:
    """Count the devices on which a job could start as the node is."""
    booked = booked_devices(state, node, attempt)
    return sum(
        want.is_served_by(device, target)
        for number, device in enumerate(node.spec.devices)
        if node.open_types[number]
        and number not in booked
        and node.free_as_planned.devices[number] == device.slice.size
    )


def tasks_that_fit(node: NodeInfo, want: Want, without: Collection[JobInfo] = ()) -> float:
    """Return for how many tasks a node has all that they need, other than GPUs."""
    free = node.without_jobs(node.free_as_planned, without)
    task = want.task
    pairs = [(free.cpu, task.cpu), (free.memory, task.memory)]
    for name, amount in task.extended:
        if name != want.need.resource:
            pairs.append((free.extended.get(name, 0), amount))
    return min((max(0, have) // needed for have, needed in pairs if needed), default=math.inf)


class OfferSearch:
    """An OfferSearch looks for the least change of one node that serves one class of jobs."""

    def __init__(
        self,
        state: State,
        node: MigNode,
        demand: Demand,
        attempt: Attempt,
        target: Target,
        *,
        wanted_ahead: Collection[int],
        others: Sequence[Demand],
    ) -> None:
        """`wanted_ahead` are the devices that jobs before these in the order are waiting for."""
        self._state = state
        self._node = node
        self._info = state.cluster.nodes[node.name]
        self._want = demand.want
        self._attempt = attempt
        self._target = target
        self._wanted_ahead = wanted_ahead
        self._demand = demand
        self._waiting = others
        closed = (number for number, kind in enumerate(self._info.open_types) if not kind)
        self._set_aside = booked_devices(state, self._info, attempt).union(closed)
        self._obstacle = LayoutObstacle.BUSY

    def run(self, numbers: Sequence[int], tasks_wanted: int) -> Offer | LayoutObstacle | None:
        """Choose among these cards. None means that a new layout is not what the job lacks here."""
        if self._node.changes_as_a_whole:
            return self._clear_the_node(numbers, tasks_wanted)
        each = self._want.task.devices
        has = free_devices(self._state, self._info, self._attempt, self._want, self._target)
        options = {number: list(self._options_of(self._node.cards[number])) for number in numbers}
        least = (has // each + 1) * each - has
        most = min(tasks_wanted, tasks_that_fit(self._info, self._want)) * each - has
        chosen = self._choose(options, least, int(max(least, most)))
        gain = sum(option.gain for option in chosen.values())
        if gain < least:
            return self._obstacle
        victims = [job for option in chosen.values() for job in option.victims]
        victims = list(dict.fromkeys(victims))
        if not may_all_leave(self._state, self._attempt, victims):
            return LayoutObstacle.BUSY
        layouts = partial(self._layouts, chosen, int(max(least, most)))
        return self._offer(chosen, layouts, victims, has + gain)

    def _offer(
        self,
        numbers: Collection[int],
        layouts: Callable[[], dict[int, CardLayout]],
        victims: Sequence[JobInfo],
        devices: int,
    ) -> Offer | None:
        limits = self._state.limits_for(self._attempt.job, self._attempt.flavor.usage)
        for job in victims:
            limits.remove_job(job)
        here = [job for job in victims if job in self._info.planned_jobs]
        fit = tasks_that_fit(self._info, self._want, here)
        tasks = int(min(devices // self._want.task.devices, fit))
        if not tasks or limits.obstacle():
            return None
        cuts_a_whole_card = any(self._node.cards[number].slices is None for number in numbers)
        return Offer(self._node, tuple(victims), tasks, cuts_a_whole_card, layouts)

    # One machine cuts each card by itself, and around the slices that are in use.

    def _options_of(self, card: MigCard) -> Iterator[_Option]:
        """Yield the ways to change a card, with those first that stop the least work."""
        if not self._set_aside.isdisjoint(card.devices):
            self._obstacle = LayoutObstacle.SET_ASIDE
            return
        if not card.starts or self._target.profile is None:
            if any(number in self._wanted_ahead for number in card.devices):
                self._obstacle = LayoutObstacle.WANTED_AS_IT_IS
                return
            jobs = jobs_on(self._state, self._info, card.devices)
            free = self._count_free(card)
            if may_all_leave(self._state, self._attempt, jobs):
                yield _Option(self._target.room_on(card) - free, (), tuple(jobs))
            return

        staying: list[Cut] = []
        could_go: dict[Cut, list[JobInfo]] = {}
        for cut, number in zip(card.layout or (), card.devices, strict=True):
            jobs = jobs_on(self._state, self._info, [number])
            serves = self._want.is_served_by(self._info.spec.devices[number], self._target)
            if serves or number in self._wanted_ahead:
                staying.append(cut)
            elif jobs and may_all_leave(self._state, self._attempt, jobs):
                could_go[cut] = jobs
            elif jobs:
                staying.append(cut)
        options = []
        for count in range(len(could_go) + 1):
            for going in itertools.combinations(could_go, count):
                kept = (*staying, *(cut for cut in could_go if cut not in going))
                victims = tuple(job for cut in going for job in could_go[cut])
                options.append(_Option(self._target.room_on(card, kept), kept, victims))
        yield from sorted(options, key=_gpus_stopped)

    def _count_free(self, card: MigCard) -> int:
        devices = self._info.spec.devices
        return sum(
            self._want.is_served_by(devices[number], self._target)
            and not jobs_on(self._state, self._info, [number])
            for number in card.devices
        )

    def _choose(
        self, options: dict[int, list[_Option]], least: int, most: int
    ) -> dict[int, _Option]:
        """Take idle room for all the jobs that wait, but stop jobs only for one task's sake."""
        useful = {
            n: kept for n, each in options.items() if (kept := [o for o in each if o.gain > 0])
        }
        cards = self._node.cards

        def cost(number: int) -> tuple[int, ...]:
            first = useful[number][0]
            return _gpus_stopped(first), cards[number].slices is None, -first.gain

        chosen: dict[int, _Option] = {}
        order = sorted(useful, key=cost)
        for number in order:
            if _gain_of(chosen) < most and not useful[number][0].victims:
                chosen[number] = useful[number][0]
        for number in order:
            if _gain_of(chosen) >= least:
                break
            chosen.pop(number, None)
            lacking = least - _gain_of(chosen)
            chosen[number] = max(useful[number], key=lambda option: min(option.gain, lacking))
        return chosen

    def _layouts(self, chosen: dict[int, _Option], wanted: int) -> dict[int, CardLayout]:
        layouts: dict[int, CardLayout] = {}
        for number, option in chosen.items():
            card = self._node.cards[number]
            count = max(1, min(option.gain, wanted))
            wanted -= count
            lost = 0 if card.starts else self._target.count_on(card)
            layouts[number] = self._layout(card, option.kept, count + lost)
        return layouts

    def _layout(self, card: MigCard, kept: Sequence[Cut], count: int) -> CardLayout:
        """Give a card so many of the wanted slices, and the rest of it to other waiting jobs."""
        profile = self._target.profile
        if profile is None:
            return None
        assert card.family is not None
        count = min(count, self._target.room_on(card, kept))
        also: Counter[MigProfile] = Counter({profile: count})
        for demand in (each for each in self._waiting if each is not self._demand):
            for other in demand.want.profiles_on(card, self._node)[:1]:
                also[other] += len(demand.job_class) * demand.want.tasks * demand.want.task.devices
        return layout_around(card.family, kept, profile, count, also)

    # NVIDIA's mig-manager stops all of a node's GPUs, even to change one.

    def _clear_the_node(
        self, numbers: Sequence[int], tasks_wanted: int
    ) -> Offer | LayoutObstacle | None:
        info, node, target = self._info, self._node, self._target
        each = self._want.task.devices
        exist = sum(self._want.is_served_by(device, target) for device in info.spec.devices)
        if exist // each >= self._want.tasks:
            return None  # Preemption can clear those, with less harm.
        # A card whose slices are unknown cannot be written into a configuration as it is.
        unknown = {number for number, card in enumerate(node.cards) if card.slices == ()}
        is_uniform = node.strategy is MigStrategy.SINGLE
        if not unknown <= {*numbers} or (is_uniform and len(numbers) < len(node.cards)):
            return None
        if self._set_aside:
            return LayoutObstacle.SET_ASIDE
        if self._wanted_ahead:
            return LayoutObstacle.WANTED_AS_IT_IS

        victims = jobs_on(self._state, info, range(len(info.spec.devices)))
        if not may_all_leave(self._state, self._attempt, victims):
            return LayoutObstacle.BUSY
        planned = [job for job in victims if job in info.planned_jobs]
        has = sum(target.count_on(card) for card in node.cards)
        most = int(min(tasks_wanted, tasks_that_fit(info, self._want, planned))) * each - has
        gains = {n: target.room_on(node.cards[n]) - target.count_on(node.cards[n]) for n in numbers}
        chosen = {number: _Option(gain) for number, gain in gains.items()}
        if is_uniform:
            most = _gain_of(chosen)
        else:
            chosen = self._choose({n: [option] for n, option in chosen.items()}, 0, most)
        devices = has + _gain_of(chosen)
        if devices // each <= exist // each:
            return None

        def layouts() -> dict[int, CardLayout]:
            new = self._layouts(chosen, most)
            if is_uniform:
                new = {number: self._only_target(layout) for number, layout in new.items()}
            return {n: card.layout or None for n, card in enumerate(node.cards)} | new

        return self._offer(chosen, layouts, victims, devices)

    def _only_target(self, layout: CardLayout) -> CardLayout:
        profile = self._target.profile
        if layout is None or profile is None:
            return None
        return tuple(cut for cut in layout if cut.profile == profile.name)


def _gain_of(chosen: dict[int, _Option]) -> int:
    return sum(option.gain for option in chosen.values())


def _gpus_stopped(option: _Option) -> int:
    return sum(job.gpus for job in option.victims)
