"""Proposing how to cut cards into MIG slices, for the jobs that wait."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache

from msgspec import Struct

from giveway._model.gpu_models import models_named
from giveway._model.mig import Family, MigProfile, family_of

Layout = tuple[MigProfile, ...]


class MigStrategy(StrEnum):
    """How Kubernetes offers a node's slices: all alike as `nvidia.com/gpu`, or each by name."""

    SINGLE = "single"
    MIXED = "mixed"


class MigNeed(Struct, frozen=True, omit_defaults=True):
    """One slice, by profile or by memory. With a `strategy`, only such a node can serve it."""

    profile: str = ""
    memory: int = 0
    models: tuple[str, ...] = ()
    strategy: MigStrategy | None = None
    not_on: tuple[str, ...] = ()


class MigCard(Struct, frozen=True):
    """`slices` is None with MIG off, and empty if unknown. Cutting it anew stops `running`."""

    model: str
    slices: tuple[str, ...] | None = None
    busy: bool = False
    running: tuple[MigNeed, ...] = ()


class MigNode(Struct, frozen=True):
    name: str
    cards: tuple[MigCard, ...]
    strategy: MigStrategy | None = None


class MigState(Struct, frozen=True):
    """What a scheduler publishes for the planner."""

    nodes: tuple[MigNode, ...] = ()
    waiting: tuple[tuple[MigNeed, int], ...] = ()


class NodePlan(Struct, frozen=True):
    """The slices of every card, changed or not. None is a whole card."""

    node: MigNode
    slices: tuple[tuple[str, ...] | None, ...]
    changed: tuple[int, ...]
    serves: int


def is_legal(layout: Sequence[MigProfile], taken: int = 0) -> bool:
    """Whether the slices can be given memory ranges that do not overlap."""
    if not layout:
        return True
    first, *rest = layout
    if first.has_media_engines and any(other.has_media_engines for other in rest):
        return False
    ranges = (((1 << first.width) - 1) << start for start in first.starts)
    return any(not taken & its and is_legal(rest, taken | its) for its in ranges)


@cache
def layouts_of(family: Family) -> list[Layout]:
    """Every legal one, each with its largest slices first."""
    profiles = sorted(family.profiles, key=lambda p: (-p.width, -p.compute, p.has_media_engines))
    found: list[Layout] = [()]
    for layout in found:
        for profile in profiles[profiles.index(layout[-1]) if layout else 0 :]:
            longer = (*layout, profile)
            if sum(each.compute for each in longer) <= family.compute and is_legal(longer):
                found.append(longer)
    return found[1:]


def profiles_for(need: MigNeed, card: MigCard, node: MigNode) -> list[MigProfile]:
    """Those that would serve, smallest first."""
    family = family_of(card.model)
    if family is None or not models_named(need.models, [card.model]):
        return []
    if need.strategy not in (None, node.strategy) or node.name in need.not_on:
        return []
    return [
        profile
        for profile in family.profiles
        if profile.memory >= need.memory
        and (profile.name == need.profile if need.profile else not profile.has_media_engines)
    ]


def plan_mig_layouts(
    state: MigState, *, busy_too: bool = False
) -> tuple[list[NodePlan], Counter[MigNeed]]:
    """The nodes to change, and what would still wait. Cards that are cut already go first."""
    left: Counter[MigNeed] = Counter()
    for need, count in state.waiting:
        left[need] += count

    def reluctance(cards: Iterable[MigCard]) -> tuple[bool, bool]:
        return min((card.busy, card.slices is None) for card in cards)

    plans = []
    for node in sorted(state.nodes, key=lambda node: reluctance(node.cards)):
        numbers = [n for n, card in enumerate(node.cards) if busy_too or not card.busy]
        numbers.sort(key=lambda number: reluctance([node.cards[number]]))
        # A card whose slices are unknown cannot be left as it is, so it is made whole.
        slices = [card.slices or None for card in node.cards]
        after = left + Counter(need for n in numbers for need in node.cards[n].running)
        cut = _cut_alike if node.strategy is MigStrategy.SINGLE else _cut_each
        for number, layout in cut(node, numbers, after).items():
            slices[number] = tuple(profile.name for profile in layout)
        changed = tuple(
            number
            for number, (card, its) in enumerate(zip(node.cards, slices, strict=True))
            if Counter(card.slices) != Counter(its) or card.slices == ()
        )
        # Running jobs may be stopped only if there is a slice for each, and more besides.
        if changed and +after != left and not after - left:
            plans.append(NodePlan(node, tuple(slices), changed, left.total() - after.total()))
            left = +after
    return plans, left


def _cut_each(node: MigNode, numbers: list[int], needs: Counter[MigNeed]) -> dict[int, Layout]:
    """Card by card, the layout of which most goes to jobs for which nothing smaller would do."""
    layouts = {}
    for number in numbers:
        card = node.cards[number]
        if (family := family_of(card.model)) is None:
            continue
        takers: dict[MigProfile, list[MigNeed]] = {profile: [] for profile in family.profiles}
        for need, count in needs.items():
            for smallest in profiles_for(need, card, node)[:1]:
                takers[smallest] += [need] * min(count, family.compute)

        def served(layout: Layout, takers: dict[MigProfile, list[MigNeed]] = takers) -> Layout:
            return tuple(p for p, n in Counter(layout).items() for _ in takers[p][:n])

        def merit(layout: Layout) -> tuple[int, ...]:
            used = served(layout)
            spare_media = sum(p.has_media_engines for p in layout) - sum(
                p.has_media_engines for p in used
            )
            filled = sum(profile.width + profile.compute for profile in used)
            return filled, len(used), -spare_media, sum(p.compute for p in layout), len(layout)

        best = max(layouts_of(family), key=merit)
        if served(best):
            layouts[number] = best
            needs.subtract(takers[profile].pop(0) for profile in served(best))
    return layouts


def _cut_alike(node: MigNode, numbers: list[int], needs: Counter[MigNeed]) -> dict[int, Layout]:
    """The single strategy takes one profile for all of a node."""
    card, family = node.cards[0], family_of(node.cards[0].model)
    if family is None or len(numbers) < len(node.cards):
        return {}

    def served(layout: Layout) -> list[MigNeed]:
        able = [n for n in +needs if layout[0] in profiles_for(n, card, node)]
        able.sort(key=lambda need: (not need.profile, -need.memory))
        return [need for need in able for _ in range(needs[need])][: len(layout) * len(numbers)]

    alike = (layout for layout in layouts_of(family) if len(set(layout)) == 1)
    best = max(alike, key=lambda layout: (len(served(layout)), len(layout), -layout[0].width))
    if not (serves := served(best)):
        return {}
    needs.subtract(serves)
    return dict.fromkeys(numbers, best)
