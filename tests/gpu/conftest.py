"""Each test here runs on real cards, marked `gpu`, and on the stand-ins, which keep it working."""

import asyncio
import functools
import os

import pytest

from giveway._drivers.local.host.occupancy import holds_unlisted_memory, taking_pids
from giveway._drivers.local.host.visibility import Visibility
from giveway._policy.schema import OutsideRules
from tests.drivers.local.harness import read_cards


@functools.cache
def _real_cards():
    """Return the idle cards that this process may use, or the reason why there are none."""
    reading = read_cards()
    if not reading.cards:
        return f"needs an NVIDIA GPU ({reading.error or 'NVML lists none'})"
    cards = reading.cards
    if (devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        visibility = Visibility(devices, os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
        visible = asyncio.run(visibility.resolve_as_cuda_does(cards))
        cards = [cards[position] for position in sorted(visible.gpus)]
    return [card for card in cards if _is_idle(card)] or "needs an NVIDIA GPU that is idle"


def _is_idle(card):
    rules = OutsideRules()
    is_taken = taking_pids(card, [*card.processes, *card.graphics], rules)
    return not (card.fault or is_taken or holds_unlisted_memory(card, rules))


@pytest.fixture
def real_cards():
    """Skip, and never fail, for want of a card: CI has none."""
    cards = _real_cards()
    if isinstance(cards, str):
        pytest.skip(cards)
    return cards


@pytest.fixture(
    params=[
        pytest.param("real", marks=pytest.mark.gpu),
        pytest.param("stand-in", marks=pytest.mark.long),
    ]
)
def cards(request, machine):
    """Return NVML's readings of the cards to test on, and keep the machine's server to them."""
    if request.param == "real":
        cards = request.getfixturevalue("real_cards")
    else:
        request.getfixturevalue("set_cuda_cards")("1 ok 0", "2 ok 0", "3 mig 0")
        cards = read_cards().cards
    machine.environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in cards)
    return cards


@pytest.fixture
def whole_cards(cards):
    return [card for card in cards if card.slices is None] or pytest.skip("needs a GPU without MIG")


@pytest.fixture
def card(whole_cards, machine):
    """Return one card without MIG, and keep the machine's server to it."""
    machine.environment["CUDA_VISIBLE_DEVICES"] = whole_cards[0].uuid
    return whole_cards[0]
