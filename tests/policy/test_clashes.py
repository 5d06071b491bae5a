"""Reservations that cannot all be met are found, with the first date on which that is so."""

import itertools
import random

import pytest

from giveway._model.resources import Device, Node, Slice
from giveway._policy.clashes import find_clashes
from giveway._policy.displacement import find_displaced
from giveway._policy.load import parse_policy
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import DAY, CalendarEntry, Repeat

NOW = 1_798_761_600  # 2027-01-01
FLEET = [Node("n0", (Device("NVIDIA H100"),) * 4), Node("n1", (Device("L4"),) * 4)]
SEVENTHS = (Device(slice=Slice(142), part_of=0),) * 7
CUT_AND_WHOLE = [Node("n0", (Device(slice=Slice(0)), Device(), *SEVENTHS))]
WHEN = "start: 2027-01-12T14:00Z, duration: 2h"


def clashes_of(*entries, nodes=FLEET, when=WHEN, now=NOW):
    lines = (f"  {name}: {{{keys}, {when}}}" for name, keys in zip("pqr", entries, strict=False))
    policy = parse_policy("reservations:\n" + "\n".join(lines))
    return " ".join(map(str, find_clashes(policy.reservations, nodes, now)))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (("team: a, nodes: [x, y]", "team: b, nodes: [y]"), "both need node y"),
        (("team: a, cards: [0, 1]", "nodes: [x], cards: [1]"), "both need GPU 1 of node x"),
        (("team: a, gpus: 1", "reason: all"), "enter it with 'giveway drain'"),
        (("team: a, gpus: 1, nodes: [x]", "nodes: [x, y]"), "both need node x"),
        (("team: a, cards: [0]", "team: b, cards: [1]"), ""),
        (("team: a, nodes: [x]", "team: a, nodes: [x]"), ""),
        (("nodes: [x]", "reason: all", "gpus: 99"), ""),
        (("team: a, gpus: 99", "team: b, gpus: 99"), ""),
    ],
)
def test_some_clashes_need_no_fleet(entries, words):
    found = clashes_of(*entries, nodes=())

    assert words in found
    assert bool(found) == bool(words)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (("team: a, gpus: 9",), "'p' asks for 9 GPUs, and the fleet has 8."),
        (("team: a, gpus: 4", "team: b, gpus: {H100: 4}"), ""),
        (("team: a, gpus: {H100: 3}", "team: b, gpus: 2, nodes: [n0]"), "has 4 of those models"),
        (("team: a, gpus: 5", "nodes: [n1]"), "'p' asks for 5 GPUs, and 'q' leaves 4."),
        (("team: a, gpus: 3", "gpus: 3", "team: b, gpus: 3"), "'p', 'q' and 'r' clash"),
        (("team: a, gpus: {A100: 9}", "team: b, gpus: 9, nodes: [later]"), ""),
    ],
)
def test_counts_must_fit_the_fleet_together(entries, words):
    found = clashes_of(*entries)

    assert words in found
    assert bool(found) == bool(words)


def test_slices_count_as_the_gpus_that_they_add_up_to():
    sliced = [Node("n0", (Device(slice=Slice(0)), *[Device(slice=Slice(142))] * 7, Device()))]

    assert not clashes_of("team: a, gpus: 2", nodes=sliced)
    assert "the fleet has 2" in clashes_of("team: a, gpus: 3", nodes=sliced)


def test_a_card_takes_its_slices_with_it():
    assert "'q' leaves 1" in clashes_of("team: a, gpus: 2", "cards: [0]", nodes=CUT_AND_WHOLE)
    assert not clashes_of("team: a, gpus: 1", "cards: [0]", nodes=CUT_AND_WHOLE)


@pytest.mark.parametrize(
    ("reserved", "drained", "short_by"),
    [({}, (), 2), ({}, (0,), 1), ({"cards": (0,)}, (), 1), ({"gpus": {"*": 2000}}, (0,), 1)],
)
def test_a_drain_of_a_cut_card_leaves_a_reservation_one_gpu_short(reserved, drained, short_by):
    reservation = CalendarEntry(team="a", start=NOW + DAY, duration=DAY, **reserved)
    drain = CalendarEntry(cards=drained, start=NOW)

    [(_, displaced)] = find_displaced({"r": reservation}, {"d": drain}, CUT_AND_WHOLE, NOW)

    assert displaced["gpus"] == short_by


def test_a_clash_that_is_over_is_none():
    assert not clashes_of("team: a, gpus: 9", now=NOW + 12 * DAY)


def test_two_zones_can_clash_only_while_one_has_changed_its_clocks():
    found = clashes_of(
        "team: a, cards: [0], start: 2027-01-12 14:00 Europe/Berlin",
        "team: b, cards: [0], start: 2027-01-12 09:00 America/New_York",
        when="duration: 1h, repeat: weekly",
    )

    assert "first at Tue 2027-03-16 14:00 Europe/Berlin" in found


def random_entry(chance, team):
    where = chance.choice([{}, {"nodes": ("n0",)}, {"nodes": ("n1",)}])
    count = {"gpus": {chance.choice(["*", "*", "L4"]): chance.randint(1, 3) * 1000}}
    start = NOW + chance.randrange(-5, 100) * DAY + chance.randrange(6) * 3600
    return CalendarEntry(
        team=team,
        start=start,
        duration=chance.choice([3600, 7200, 80_000]),
        repeat=chance.choice([None, *Repeat]),
        until=start + chance.choice([20, 120]) * DAY,
        time_zone=chance.choice([None, "Europe/Berlin", "America/New_York"]),
        **where | chance.choice([count, count, count, {"cards": (chance.randrange(4),)}]),
    )


def can_all_be_met(entries):
    """By Hall's theorem they can, if no group of them wants more GPUs than suit it."""
    wishes = []
    for entry in entries:
        suitable = {
            (node.name, number)
            for node in FLEET
            for number in entry.cards or range(4)
            if node.name in (entry.nodes or ("n0", "n1"))
            and ("L4" not in entry.gpus or node.name == "n1")
        }
        wishes.append((sum(entry.gpus.values()) // 1000 or len(suitable), suitable))
    return all(
        sum(wanted for wanted, _ in group) <= len(set().union(*(gpus for _, gpus in group)))
        for size in range(len(wishes))
        for group in itertools.combinations(wishes, size + 1)
    )


def test_the_first_clash_is_the_one_that_trying_every_period_finds():
    outcomes = set()
    for seed in range(150):
        chance = random.Random(seed)
        entries = {name: random_entry(chance, name) for name in "abcde"}
        periods = [(*times, e) for e in entries.values() for times in occurrences(e, NOW)]
        moments = sorted({max(NOW, start) for start, _, _ in periods})
        at_once = ((at, [e for start, end, e in periods if start <= at < end]) for at in moments)
        expected = next((at for at, begun in at_once if not can_all_be_met(begun)), None)

        found = next(find_clashes(entries, FLEET, NOW), None)

        assert (found and found.at) == expected, seed
        outcomes.add(expected is None)
    assert outcomes == {True, False}
