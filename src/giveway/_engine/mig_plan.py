"""This module proposes how to partition GPUs into MIG slices, so that waiting jobs could run."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from giveway._engine.mig_layouts import (
    Layout,
    cuts_beside,
    cuts_for,
    layout_score,
    layouts_of,
    slices_used,
)
from giveway._model.gpu_models import models_named
from giveway._model.mig import Family, MigProfile, family_of
from giveway._model.mig_changes import CardChange, CardLayout, Cut, MigChange


class MigStrategy(StrEnum):
    """A MigStrategy is how Kubernetes offers a node's slices."""

    SINGLE = "single"
    """All are alike, and are offered as `nvidia.com/gpu`."""
    MIXED = "mixed"
    """Each is offered under its profile's name."""


class MigNeed(Struct, frozen=True, omit_defaults=True):
    """A MigNeed is a job's need for one slice, stated by profile or by memory."""

    profile: str = ""
    memory: int = 0
    models: tuple[str, ...] = ()
    strategy: MigStrategy | None = None
    """If this is set, only a node with this strategy can serve it."""
    not_on: tuple[str, ...] = ()
    """The nodes that the job may not use."""
    resource: str = ""
    """The extended resource by which the job asks for its GPUs, if there is one."""


class MigCard(Struct, frozen=True):
    """A MigCard is one GPU, as it is partitioned now."""

    model: str
    slices: tuple[str, ...] | None = None
    """Their profiles. This is None with MIG off, and empty if they are unknown."""
    busy: bool = False
    running: tuple[MigNeed, ...] = ()
    """The needs of the jobs that partitioning it again would stop."""
    memory: int = 0
    """The whole GPU's MiB, or 0 if that is unknown."""

    devices: tuple[int, ...] = ()
    """One machine: the engine's number for each of its slices, or for itself if it is whole."""
    starts: tuple[int, ...] = ()
    """One machine: the memory slice at which each of its slices begins."""
    in_use: tuple[Cut, ...] = ()
    """One machine: the slices that make it busy, if the rest of it could be cut around them."""
    stated_family: Family | None = None
    """Its profiles as its driver states them, which beat the table."""
    index: int | None = None
    """The number by which users know it, if that is not its place among its node's cards."""

    @property
    def family(self) -> Family | None:
        return self.stated_family or _family_of(self.model, self.memory, self.slices or ())

    @property
    def layout(self) -> CardLayout:
        if self.slices is None:
            return None
        return tuple(map(Cut, self.slices, self.starts or [None] * len(self.slices)))


_family_of = lru_cache(maxsize=1024)(family_of)


class MigNode(Struct, frozen=True):
    """A MigNode is a node with GPUs that could be partitioned."""

    name: str
    cards: tuple[MigCard, ...]
    strategy: MigStrategy | None = None
    """Only a node of a cluster has one."""

    @property
    def changes_as_a_whole(self) -> bool:
        """Whether all of its GPUs have to be idle for any to change, as under mig-manager."""
        return self.strategy is not None

    def index_of(self, number: int) -> int:
        index = self.cards[number].index
        return number if index is None else index


class MigState(Struct, frozen=True):
    """A MigState is what a scheduler publishes for this planner."""

    nodes: tuple[MigNode, ...] = ()
    waiting: tuple[tuple[MigNeed, int], ...] = ()
    """Each need, with how many slices of it are waited for."""


class NodePlan(Struct, frozen=True):
    """A NodePlan is a proposal for one node."""

    node: MigNode
    slices: tuple[tuple[str, ...] | None, ...]
    """The profiles for every GPU, changed or not. None leaves a GPU whole."""
    changed: tuple[int, ...]
    """The numbers of the GPUs that change."""
    serves: int
    """How many more needs are met."""

    def as_change(self, date: float, *, stops_jobs: bool) -> MigChange:
        """Return the change that carries it out."""
        cards = []
        for number, card in enumerate(self.node.cards):
            # One machine knows that a card has no slices, and so can leave it as it is.
            is_left_empty = card.slices == () and self.slices[number] is None
            if number in self.changed and (self.node.changes_as_a_whole or not is_left_empty):
                cards.append(CardChange(number, card.layout, _placed(card, self.slices[number])))
            elif self.node.changes_as_a_whole:
                cards.append(CardChange(number, card.layout, card.layout))
        return MigChange(
            node=self.node.name,
            cards=tuple(cards),
            planned_at=date,
            step_at=date,
            victims=None if stops_jobs else (),
        )


def _placed(card: MigCard, names: Sequence[str] | None) -> CardLayout:
    """Place a card's new slices so that as many as can be of those in use stay where they are."""
    if names is None or card.family is None:
        return None
    profiles = {profile.name: profile for profile in card.family.profiles}
    for count in range(len(card.in_use), 0, -1):
        for kept in itertools.combinations(card.in_use, count):
            staying = Counter(cut.profile for cut in kept)
            new = tuple(profiles[name] for name in (Counter(names) - staying).elements())
            if staying <= Counter(names) and (cuts := cuts_beside(card.family, kept, new)):
                return cuts
    return cuts_for([profiles[name] for name in names])


def plan_mig_layouts(
    state: MigState,
    wanted: Sequence[tuple[MigNeed, int]] = (),
    *,
    busy_too: bool = False,
    free_parts_too: bool = False,
) -> tuple[list[NodePlan], Counter[MigNeed]]:
    """Return the nodes to change, and the needs that would still wait.

    Slices that are there already meet the needs in `wanted`, but not those of jobs, which would be
    running if they could use them.
    With `free_parts_too`, a busy card that is not to be cleared is cut around its slices in use.
    """
    for_no_job = _counted(wanted)
    waiting = _counted(state.waiting) + for_no_job

    plans = []
    for node in sorted(state.nodes, key=lambda node: min(map(_order_of_change, node.cards))):
        numbers = [number for number, card in enumerate(node.cards) if busy_too or not card.busy]
        numbers.sort(key=lambda number: _order_of_change(node.cards[number]))
        needs = waiting + Counter(need for number in numbers for need in node.cards[number].running)
        if node.strategy is MigStrategy.SINGLE:
            layouts = _partition_alike(node, numbers, needs)
        else:
            kept: dict[int, tuple[Cut, ...]] = dict.fromkeys(numbers, ())
            if free_parts_too and not busy_too:
                # These come first, so that whole cards are spared.
                kept = {n: card.in_use for n, card in enumerate(node.cards) if card.in_use} | kept
            layouts = _partition_each(node, kept, needs)
        unmet = +needs

        # Running jobs may be stopped only if there is a slice for each, and more besides.
        if unmet < waiting:
            plan = _node_plan(node, layouts, serves=waiting.total() - unmet.total())
            if plan.changed:
                plans.append(plan)
                waiting = unmet
            else:
                at_hand = (waiting - unmet) & for_no_job
                waiting -= at_hand
                for_no_job -= at_hand
    return plans, waiting


def _counted(needs: Sequence[tuple[MigNeed, int]]) -> Counter[MigNeed]:
    counts: Counter[MigNeed] = Counter()
    for need, count in needs:
        counts[need] += count
    return counts


def plan_whole_cards(nodes: Sequence[MigNode], *, busy_too: bool = False) -> list[NodePlan]:
    """Return the plans that turn MIG off on these nodes' GPUs."""
    plans = []
    for node in nodes:
        cards = dict(enumerate(node.cards))
        changed = [n for n, card in cards.items() if card.model and card.slices is not None]
        changed = [n for n in changed if busy_too or not cards[n].busy]
        slices = tuple(None if n in changed else card.slices for n, card in cards.items())
        if changed:
            plans.append(NodePlan(node, slices, tuple(changed), serves=0))
    return plans


def _order_of_change(card: MigCard) -> tuple[bool, bool]:
    """Sort idle GPUs before busy ones, and then those that are partitioned already."""
    return card.busy, card.slices is None


def _node_plan(node: MigNode, layouts: dict[int, Layout], serves: int) -> NodePlan:
    # A GPU whose slices are unknown cannot be left as it is, so it is made whole.
    slices = [card.slices or None for card in node.cards]
    for number, layout in layouts.items():
        slices[number] = tuple(profile.name for profile in layout)
    changed = tuple(
        number
        for number, card in enumerate(node.cards)
        if card.slices == () or Counter(card.slices) != Counter(slices[number])
    )
    return NodePlan(node, tuple(slices), changed, serves)


# Choosing layouts. Both functions take the needs that they meet out of `needs`.


def _partition_each(
    node: MigNode, kept_by_number: Mapping[int, tuple[Cut, ...]], needs: Counter[MigNeed]
) -> dict[int, Layout]:
    """Give each GPU the layout of which most goes to jobs for which nothing smaller would do."""
    layouts = {}
    for number, kept in kept_by_number.items():
        card = node.cards[number]
        family = card.family
        if family is None:
            continue
        wanted: dict[MigProfile, list[MigNeed]] = {profile: [] for profile in family.profiles}
        for need, count in needs.items():
            if profiles := profiles_for(need, card, node):
                wanted[profiles[0]] += [need] * min(count, family.compute)

        counts = {profile: len(each) for profile, each in wanted.items()}
        fitting = (each for each in layouts_of(family) if cuts_beside(family, kept, each))
        scores = {layout: layout_score(layout, counts) for layout in fitting}
        best = max(scores, key=scores.__getitem__, default=())
        if used := slices_used(best, counts):
            by_name = {profile.name: profile for profile in family.profiles}
            layouts[number] = (*(by_name[cut.profile] for cut in kept), *best)
            needs.subtract(wanted[profile].pop(0) for profile in used)
    return layouts


def _partition_alike(
    node: MigNode, numbers: list[int], needs: Counter[MigNeed]
) -> dict[int, Layout]:
    """Give all of a node's GPUs slices of one profile, as the single strategy requires."""
    card = node.cards[0]
    family = card.family
    if family is None or len(numbers) < len(node.cards):
        return {}

    def needs_met(layout: Layout) -> list[MigNeed]:
        suited = [need for need in +needs if layout[0] in profiles_for(need, card, node)]
        suited.sort(key=lambda need: (not need.profile, -need.memory))
        one_for_each_slice = [need for need in suited for _ in range(needs[need])]
        return one_for_each_slice[: len(layout) * len(numbers)]

    uniform = (layout for layout in layouts_of(family) if len(set(layout)) == 1)
    best = max(uniform, key=lambda layout: (len(needs_met(layout)), len(layout), -layout[0].width))
    met = needs_met(best)
    if not met:
        return {}
    needs.subtract(met)
    return dict.fromkeys(numbers, best)


def profiles_for(need: MigNeed, card: MigCard, node: MigNode) -> list[MigProfile]:
    """Return the profiles of this GPU that would meet the need, smallest first."""
    family = card.family
    if family is None or not models_named(need.models, [card.model]):
        return []
    if need.strategy not in (None, node.strategy) or node.name in need.not_on:
        return []
    large_enough = [profile for profile in family.profiles if profile.memory >= need.memory]
    if need.profile:
        return [profile for profile in large_enough if profile.name == need.profile]
    return [profile for profile in large_enough if not profile.has_media_engines]
