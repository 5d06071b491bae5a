"""Random stories. The harness checks the invariants at every step, and that evictions end.

The seed is fixed. Set GIVEWAY_TEST_SEED and GIVEWAY_TEST_STORIES to search further.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from giveway._model import events
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.resources import DeviceState
from tests.engine.constraints import in_zone
from tests.engine.devices import GIB
from tests.engine.harness import Cluster
from tests.engine.random_stories import (
    DEADLINE_TRAITS,
    GATE_ACTIONS,
    GATED_TRAITS,
    PARTITIONED,
    TEAM_LIMITS,
    TEAMS,
    UNUSUAL_TRAITS,
    USER_LIMITS,
    act_on_a_gate,
    awaitable,
    reserve_at_random,
)

STORIES = int(os.environ.get("GIVEWAY_TEST_STORIES", "50"))
TIERS = st.sampled_from(["standard", "standard", "experiment", "experiment", "critical"])
SPANS = st.sampled_from([1, 29, 120, 301, 1800, 3600, 7 * 3600])

by_model = st.fixed_dictionaries({"A": st.integers(0, 4), "B": st.integers(0, 4)})
nodes = st.fixed_dictionaries(
    {
        "gpus": st.sampled_from([2, 2, 4, 4, 4, 4, PARTITIONED]),
        "gpu_memory": st.just(80 * GIB),
        "model": st.sampled_from(["A", "A", "B", ["A", "B", "B"]]),
        "cpus": st.sampled_from([None, 8]),
        "memory": st.sampled_from([None, 8]),
        "extended": st.sampled_from([(), (("nic", 2),)]),
        "labels": st.sampled_from([(), in_zone("p"), in_zone("p"), in_zone("q")]),
    }
)
team_rules = st.fixed_dictionaries(
    {},
    optional={
        "guarantee": st.integers(0, 5) | by_model,
        "weight": st.sampled_from([0.5, 3, {"A": 2, "B": 1}]),
        "protected": st.integers(0, 4),
    },
)
ceilings = st.sampled_from(
    [{}] * 6 + [{"limit": 8}, {"limit": {"A": 4}}, {"lending_limit": 0}, {"lending_limit": 2}]
)
user_limits = st.sampled_from([{}] * 4 + USER_LIMITS)
timings = st.fixed_dictionaries(
    {},
    optional={
        "min_runtime": st.just(0),
        "patience": st.sampled_from([0, 60]),
        "max_overtake": st.sampled_from([0, 600]),
        "grace": st.sampled_from([0, 10]),
    },
)
jobs = st.fixed_dictionaries(
    {
        "team": st.sampled_from(TEAMS),
        "gpus": st.sampled_from([1, 1, 1, 2, 2, 3, 4, 0]),
        "tasks": st.sampled_from([1, 1, 1, 1, 2, 3]),
        "tier": TIERS,
        "checkpoint": st.sampled_from(["on-notice", "on-notice", "10m", "never"]),
        "user": st.sampled_from(["u", "v"]),
    },
    optional={
        "models": st.sampled_from([["A"], ["B"], ["A", "B"]]),
        "duration": SPANS,
        "cpus": st.sampled_from([0, 0, 1, 5]),
        "memory": st.sampled_from([0, 0, 1, 5]),
    },
)
oddities = st.sampled_from([{}] * 16 + UNUSUAL_TRAITS)


@st.composite
def team_trees(draw):
    teams = {name: draw(team_rules) | draw(ceilings) for name in ["top", "dept", *"xyzw"]}
    teams[draw(st.sampled_from(sorted(teams)))] |= draw(st.sampled_from(TEAM_LIMITS))
    for name, parents in [("dept", ["top"]), *((name, ["dept", "top"]) for name in "xyzw")]:
        if parent := draw(st.sampled_from([None, *parents])):
            teams[name]["parent"] = parent
    return teams


class Stories(RuleBasedStateMachine):
    """Hypothesis makes up stories out of these rules, and the auditor checks each step."""

    def __init__(self):
        super().__init__()
        self.cluster = Cluster()

    def live(self):
        return [story for story in self.cluster.jobs.values() if story.view]

    def held(self):
        return [story for story in self.live() if story.placement]

    @initialize(
        fleet=st.lists(nodes, min_size=1, max_size=3),
        teams=team_trees(),
        timing=timings,
        limits=user_limits,
    )
    def build(self, fleet, teams, timing, limits):
        for node in fleet:
            self.cluster.add_nodes(1, **node)
        self.cluster.policy(teams=teams, preemption=timing, user_defaults=limits)

    @rule(batch=st.lists(st.tuples(jobs, oddities, st.integers(1, 3)), min_size=1, max_size=3))
    def submit(self, batch):
        made = [self.cluster.make(**job | odd) for job, odd, n in batch for _ in range(n)]
        self.cluster.send(*(events.Submitted(story.job) for story in made))

    @rule(job=jobs, span=SPANS)
    def submit_and_wait(self, job, span):
        self.cluster.submit(**job)
        self.cluster.advance(span)

    @rule(data=st.data(), job=jobs, odd=oddities, gated=st.sampled_from([{}, *GATED_TRAITS]))
    def submit_behind_a_gate(self, data, job, odd, gated):
        ids = awaitable(self.cluster)
        some = st.lists(st.sampled_from(ids), max_size=2, unique=True) if ids else st.just(())
        self.cluster.submit(**job | odd | gated, after=data.draw(some), after_any=data.draw(some))

    @precondition(live)
    @rule(data=st.data(), what=st.sampled_from(GATE_ACTIONS))
    def act_on_a_gate(self, data, what):
        act_on_a_gate(self.cluster, data.draw(st.sampled_from(self.live())), what)

    @rule(job=jobs, odd=oddities, due=st.sampled_from(DEADLINE_TRAITS))
    def submit_with_a_deadline(self, job, odd, due):
        self.cluster.submit(**job | odd | due)

    @rule(chance=st.randoms(use_true_random=True), date_ahead=st.sampled_from([0, 0, -4000, 1500]))
    def change_the_calendar(self, chance, date_ahead):
        reserve_at_random(self.cluster, chance)
        self.cluster.set_date(date_ahead)

    @rule(span=SPANS)
    def wait(self, span):
        self.cluster.advance(span)

    @precondition(held)
    @rule(data=st.data(), what=st.sampled_from(["finish", "finish", "save"]))
    def hear_from_a_job(self, data, what):
        story = data.draw(st.sampled_from(self.held()))
        if what == "finish":
            self.cluster.finish(story)
        else:
            took = data.draw(st.sampled_from([None, 1, 200, 5000]))
            self.cluster.report_saves(
                story, took=took, at_notice=data.draw(st.sampled_from(NoticeOutcome))
            )
            self.cluster.send(events.Saved(story.id, self.cluster.now, story.interrupted))

    @precondition(live)
    @rule(data=st.data(), tier=st.none() | TIERS)
    def cancel_or_change_tier(self, data, tier):
        story = data.draw(st.sampled_from(self.live()))
        if tier:
            self.cluster.update(story, tier)
        else:
            self.cluster.cancel(story)

    @rule(
        data=st.data(), what=st.sampled_from([*DeviceState, "outside", "policy", "budget", "gone"])
    )
    def disturb(self, data, what):
        node = data.draw(st.sampled_from(sorted(self.cluster.nodes)))
        card = data.draw(st.integers(0, 1))
        if what == "policy":
            self.cluster.policy(teams=data.draw(team_trees()), users={"u": data.draw(user_limits)})
        elif what == "budget":
            self.cluster.send(events.DisruptionBudgetChanged("b", card))
        elif what == "gone":
            if len(self.cluster.nodes) > 1:
                self.cluster.remove_node(node)
        elif what == "outside":
            self.cluster.external(data.draw(st.sampled_from(TEAMS)), node, [card])
        else:
            self.cluster.set_cards(node, {card}, what)

    def teardown(self):
        self.cluster.settle()


@pytest.mark.long
@pytest.mark.timeout(600 + 5 * STORIES)
def test_invariants_hold_and_evictions_come_to_an_end():
    run_state_machine_as_test(
        seed(int(os.environ.get("GIVEWAY_TEST_SEED", "1")))(Stories),
        settings=settings(
            max_examples=STORIES,
            stateful_step_count=40,
            deadline=None,
            database=None,
            # Shrinking a long story takes many minutes.
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
