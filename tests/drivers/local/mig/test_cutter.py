"""The child that partitions a card, through NVIDIA's own bindings and the stand-in library."""

import asyncio
import os

import pytest

from giveway._model.mig import family_of, family_with
from giveway._sources.nvml import partitioning
from giveway._sources.nvml.reader import Nvml
from tests.drivers.local.harness import read_cards
from tests.drivers.local.mig.cards import HALVES, USUAL, Card

pytestmark = pytest.mark.usefixtures("as_root")

SET_MODE = "nvmlDeviceSetMigMode"
MAKE = ["nvmlDeviceCreateGpuInstanceWithPlacement", "nvmlGpuInstanceCreateComputeInstance"]
REMOVE = ["nvmlComputeInstanceDestroy", "nvmlGpuInstanceDestroy"]


@pytest.fixture
def card(machine):
    return Card(machine, 1)


@pytest.fixture
def partition(machine):
    return lambda layout: partitioning.partition("GPU-1", layout, machine.folder / "lock")


@pytest.fixture
def cut(partition):
    return lambda layout: asyncio.run(partition(layout))


def test_only_what_differs_is_changed_and_is_then_read_as_it_was_asked_for(set_cards, card, cut):
    set_cards("1 ok 0")
    mixed = [("1g.10gb+me", 0), ("1g.20gb", 2), ("1c.3g.40gb", 4), ("2c.3g.40gb", 4)]

    assert (cut(HALVES), card.slices, card.calls) == (None, HALVES, [SET_MODE, *MAKE, *MAKE])
    assert (cut(USUAL), card.slices, card.calls[5:]) == (None, USUAL, [*REMOVE, *MAKE, *MAKE])
    assert (cut(USUAL), card.calls[11:]) == (None, [])
    assert (cut(mixed), card.slices) == (None, mixed)
    [reading] = read_cards().cards
    assert sorted((part.profile, part.start) for part in reading.slices) == sorted(mixed)
    assert (cut(None), card.slices) == (None, None)

    stated = family_with("H100", 0, reading.profiles).profiles
    assert [each._replace(starts={*each.starts}) for each in stated] == [
        each._replace(starts={*each.starts}) for each in family_of("H100").profiles
    ]


@pytest.mark.parametrize(
    ("line", "layout", "problem"),
    [
        ("1 mig 0 gb=96", HALVES, "it has no profile 3g.40gb, but only 1g.12gb, 2g.24gb"),
        ("1 mig 0", [("4g.40gb", 4)], "a 4g.40gb cannot begin at its memory slice 4"),
        ("1 ok 0 unprivileged=1", HALVES, "could not turn MIG on: that takes root"),
        ("2 ok 0", HALVES, "could not open it: Not Found"),
        ("1 crash 0", HALVES, "died as it tried to open it"),
    ],
)
def test_what_cannot_work_is_named_and_touches_nothing(set_cards, card, cut, line, layout, problem):
    set_cards(line)

    assert problem in cut(layout)
    assert card.calls == []


def test_a_slice_in_use_is_never_removed(set_cards, card, cut):
    set_cards(f"1 mig {os.getpid()}")

    assert cut(HALVES) is None
    assert "could not remove a 3g.40gb: another program is using it" in cut(None)
    assert ("3g.40gb", 4) in card.slices


def test_a_mode_that_cannot_be_set_is_not_left_pending(set_cards, card, cut):
    set_cards("1 ok 0 no_reset=1")

    assert "could not turn MIG on: it needs a reset" in cut(HALVES)
    assert (card.slices, card.has_pending_mode) == (None, False)


def test_the_probe_keeps_a_mode_from_changing_until_it_lets_go(set_cards, card, partition):
    set_cards("1 ok 0")

    async def story():
        nvml = Nvml()
        await nvml.read()
        assert "could not turn MIG on: another program" in await partition(HALVES)
        assert not card.has_pending_mode
        async with nvml.released():
            reading = asyncio.create_task(nvml.read())
            assert await partition(HALVES) is None
        assert len((await reading).cards[0].slices) == 2
        await nvml.aclose()

    asyncio.run(story())


@pytest.mark.slow
def test_a_call_that_hangs_is_named(set_cards, cut, monkeypatch):
    set_cards("1 ok 0 hang_at=2")
    monkeypatch.setattr(partitioning, "CALL_WITHIN", 10)

    assert cut(HALVES) == "NVML did not make a 3g.40gb within 10 s"


@pytest.mark.slow
@pytest.mark.parametrize("goes_back", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "calls"), [(None, HALVES, 5), (USUAL, HALVES, 6), (USUAL, None, 7)]
)
def test_it_takes_over_from_any_step(set_cards, card, cut, before, after, calls, goes_back):
    for call in range(1, calls + 1):
        card.forget()
        set_cards(f"1 {'mig' if before else 'ok'} 0 fail_at={call}")
        assert "Unknown Error" in cut(after)

        assert cut(before if goes_back else after) is None
        if call > 1 or not goes_back:
            assert card.slices == (before if goes_back else after)
