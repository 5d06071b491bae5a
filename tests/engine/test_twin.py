"""The engine decides as its plain twin does, and as it did when the digest was pinned."""

import hashlib

import msgspec
import pytest

from giveway._engine import Engine, queue
from giveway._engine.admission import wake_ups
from giveway._engine.preemption.bounds import Bounds
from giveway._model.decisions import ACTIONS
from giveway._model.reasons import HELD_BY_POLICY
from tests.engine.harness import Cluster
from tests.engine.random_stories import OLD_RULES, play
from tests.engine.twin import TwinCheck

QUICK_SEEDS = range(12)
MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(QUICK_SEEDS), 120)]
# In this story, a job that starts pushes a larger one out of a guarantee, which then has room.
ROOM_BY_A_START = 247
# In this one, a plan is weeks from paying, and must not be tried again at each victim's save.
FAR_FROM_PAYING = 312
# In this one, a job at its user's limit comes to have enough GPUs of lower ranks to preempt.
SHORT_AND_AT_A_LIMIT = 1194
# In this one, a team's first job takes weight from its parent's, which puts that team ahead.
WEIGHT_SPLIT_ANEW = 17


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, ROOM_BY_A_START, FAR_FROM_PAYING, *MORE_SEEDS])
def test_no_shortcut_changes_a_decision(seed):
    cluster = Cluster(TwinCheck)

    play(cluster, seed, **OLD_RULES if seed % 4 == 3 else {})

    assert cluster.decisions


@pytest.mark.parametrize("seed", [*range(4), *MORE_SEEDS[:30]])
def test_no_shortcut_changes_a_decision_among_gates_and_sweeps(seed):
    cluster = Cluster(TwinCheck)

    play(cluster, seed, gates=True, **OLD_RULES if seed % 4 == 3 else {})

    assert any(job.sweep for job in cluster.jobs.values())


@pytest.mark.parametrize("seed", [0, SHORT_AND_AT_A_LIMIT, *MORE_SEEDS[:30]])
def test_no_shortcut_changes_a_decision_under_limits(seed):
    cluster = Cluster(TwinCheck)

    play(cluster, seed, limits=True, gates=seed % 2, **OLD_RULES if seed % 4 == 3 else {})

    assert any(isinstance(each.reason, HELD_BY_POLICY) for each in cluster.decisions)


@pytest.mark.parametrize("seed", [*range(2), WEIGHT_SPLIT_ANEW, *MORE_SEEDS[6:66]])
def test_no_shortcut_changes_a_decision_under_a_calendar(seed):
    cluster = Cluster(TwinCheck)

    play(cluster, seed, calendar=True, limits=seed % 3 == 2, **OLD_RULES if seed % 4 == 3 else {})

    assert any(job.job.deadline for job in cluster.jobs.values())


@pytest.mark.parametrize("seed", [1, *MORE_SEEDS[:30]])
def test_no_shortcut_changes_a_decision_among_claims(seed):
    cluster = Cluster(TwinCheck)

    play(cluster, seed, claims=True, calendar=seed % 4 == 1, limits=seed % 4 == 2)

    placements = (getattr(each, "placement", ()) for each in cluster.decisions)
    assert any(binding.claimed for placement in placements for binding in placement)


class UnwatchedCheck(TwinCheck):
    """Its twin is an ordinary engine, which is never asked how its jobs stand."""

    def __init__(self, engine):
        self.engine = engine
        self.twin = Engine(engine.policy)
        self.renewed_reasons = 0

    def _on_both(self, call):
        made = call(self.engine)
        assert made == call(self.twin), "a look at the jobs changed a decision"
        self.engine.jobs()
        self.engine.short_of_nodes()
        shown = self.engine._state.shown_reasons.items()
        self.renewed_reasons += sum(reason != each.refusal.reason for each, reason in shown)
        return made


@pytest.mark.parametrize("seed", [0, 13, *MORE_SEEDS[2:6]])
def test_bringing_reasons_up_to_date_changes_no_decision(seed):
    cluster = Cluster(UnwatchedCheck)

    play(cluster, seed, limits=True, calendar=seed % 2)

    assert cluster.auditor.renewed_reasons


def play_quick_seeds():
    for seed in QUICK_SEEDS:
        play(Cluster(TwinCheck), seed)


def test_the_twin_notices_a_bound_that_is_too_high(monkeypatch):
    true_bounds = Bounds.cheapest_nodes

    def tripled(*arguments):
        return ((3 * cost, *rest) for cost, *rest in true_bounds(*arguments))

    monkeypatch.setattr(Bounds, "cheapest_nodes", tripled)

    with pytest.raises(AssertionError, match="a shortcut changed"):
        play_quick_seeds()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [(queue.Queue, "note_change"), (wake_ups, "_activate_if_ranked_better")],
)
def test_the_twin_notices_a_missed_wake_up(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: None)

    with pytest.raises(AssertionError, match="a missed wake-up"):
        play_quick_seeds()


def test_the_twin_notices_a_limit_whose_room_wakes_nobody(monkeypatch):
    monkeypatch.setattr(wake_ups, "limits_differ", lambda *_: False)

    with pytest.raises(AssertionError, match="a missed wake-up"):
        play(Cluster(TwinCheck), 0, limits=True)


def test_random_stories_give_the_pinned_decisions():
    """A replay has no elastic jobs, slices or affinities, so its run log cannot pin those."""
    digest = hashlib.sha256()
    for seed in range(100, 112):
        cluster = Cluster(lambda engine: engine)
        play(cluster, seed)
        for decision in cluster.decisions:
            as_stored = [ACTIONS[type(decision)], *msgspec.structs.astuple(decision)]
            # msgspec omits a default only if it is the same object, which caches make vary.
            digest.update(msgspec.json.encode(as_stored).replace(b',"share":1000', b""))

    assert digest.hexdigest()[:32] == "9c9b12bd41f78a2912d7924b017b56de"
