"""The engine decides as its plain twin does, and as it did when the digest was pinned."""

import hashlib

import msgspec
import pytest

from giveway._engine.preemption.bounds import LowerBounds
from giveway._engine.state import State
from giveway._model.decisions import ACTIONS
from tests.engine.harness import Cluster
from tests.engine.random_stories import play
from tests.engine.twin import NO_BACKOFF, TwinCheck

QUICK_SEEDS = range(12)
KNOWN_FAULTS = {
    60: "a node's lower bound breaks ties wrongly where the node is over-committed",
}


def slow_case(seed):
    known = pytest.mark.xfail(seed in KNOWN_FAULTS, reason=KNOWN_FAULTS.get(seed, ""), strict=True)
    return pytest.param(seed, marks=[pytest.mark.slow, known])


MORE_SEEDS = [slow_case(seed) for seed in range(len(QUICK_SEEDS), 80)]


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *MORE_SEEDS])
def test_no_shortcut_changes_a_decision(seed):
    cluster = Cluster(TwinCheck, NO_BACKOFF)

    play(cluster, seed)

    assert cluster.decisions


def play_quick_seeds():
    for seed in QUICK_SEEDS:
        play(Cluster(TwinCheck, NO_BACKOFF), seed)


def test_the_twin_notices_a_bound_that_is_too_high(monkeypatch):
    true_bounds = LowerBounds.costs_on

    def tripled(*arguments):
        return {job: 3 * cost for job, cost in true_bounds(*arguments).items()}

    monkeypatch.setattr(LowerBounds, "costs_on", tripled)

    with pytest.raises(AssertionError, match="a shortcut changed"):
        play_quick_seeds()


@pytest.mark.long
def test_the_twin_notices_a_missed_wake_up(monkeypatch):
    note_change = State.note_change

    def only_when_freed(state, *, freed=False):
        if freed:
            note_change(state, freed=True)

    monkeypatch.setattr(State, "note_change", only_when_freed)

    with pytest.raises(AssertionError, match="a missed wake-up"):
        play_quick_seeds()


def test_random_stories_give_the_pinned_decisions():
    """A replay has no elastic jobs, slices or affinities, so its run log cannot pin those."""
    digest = hashlib.sha256()
    for seed in range(100, 112):
        cluster = Cluster(lambda engine: engine)
        play(cluster, seed)
        for decision in cluster.decisions:
            as_stored = [ACTIONS[type(decision)], *msgspec.structs.astuple(decision)]
            digest.update(msgspec.json.encode(as_stored))

    assert digest.hexdigest()[:32] == "49b6464313d9142f013df65606b6196d"
