"""Random stories, with failures and restarts, keep the rule's promises."""

import itertools
import os
import random

import pytest

from giveway._engine.mig_layouts import cuts_for
from giveway._model.job import QuotaClass
from giveway._model.mig_changes import MigStep
from tests.engine.devices import GIB, isolated, profile
from tests.engine.repartition.fleet import PROFILES, Fleet, cut_into

STORIES = int(os.environ.get("GIVEWAY_TEST_STORIES", "8"))
SEED = int(os.environ.get("GIVEWAY_TEST_SEED", "0"))
KEEP_FOR = 600
TIERS = ["critical", "standard", "experiment"]


class WatchedFleet(Fleet):
    """This checks each plan at the moment when it is made."""

    def store(self, change):
        if change.step is MigStep.PLANNED:
            asker = self.jobs[change.for_job]
            assert self.now - asker.view.waiting_since >= 120
            assert all(each.has_ended for each in self.records.values())
            for card in change.cards:
                assert card.after == card.before or is_valid(card.after)
            for victim in map(self.jobs.get, change.victims):
                assert_gives_way(self, victim, asker)
        super().store(change)


def is_valid(layout):
    placed = [PROFILES[cut.profile]._replace(starts=(cut.start,)) for cut in layout or ()]
    allowed = all(cut.start in PROFILES[cut.profile].starts for cut in layout or ())
    return allowed and cuts_for(placed) is not None and sum(each.compute for each in placed) <= 7


def assert_gives_way(fleet, victim, asker):
    assert victim.quota_class is not QuotaClass.PROTECTED
    victims_tier, askers_tier = TIERS.index(victim.job.tier), TIERS.index(asker.job.tier)
    is_overdue = fleet.now - asker.view.waiting_since >= 1800
    is_later = victim.job.submitted_at >= asker.job.submitted_at
    by_tier = victims_tier > askers_tier or (
        victims_tier == askers_tier and is_overdue and is_later
    )
    if victim.quota_class is QuotaClass.GUARANTEED:
        assert victim.job.team == asker.job.team
        assert by_tier or askers_tier == 0
    else:
        assert by_tier or askers_tier == 0 or asker.job.team == "g"


def random_fleet(draw):
    strategy = draw.choice([None, None, "mixed", "single"])
    layouts = [None, cut_into(*["1g.10gb"] * 7), cut_into("3g.40gb", "3g.40gb")]
    cards = draw.randint(1, 3)
    nodes = [
        [draw.choice(layouts)] * cards if strategy == "single" else draw.choices(layouts, k=cards)
        for _ in range(draw.randint(1, 3) if strategy else 1)
    ]
    fleet = WatchedFleet(*nodes, strategy=strategy, after="2m", keep_for="10m", timeout="3m")
    fleet.policy(preemption={"max_overtake": "30m", "patience": "10m"})
    return fleet.guarantee(g=1).team("b", limit=2)


def submit_any(fleet, draw, **traits):
    requests = [None, isolated(draw.choice([5, 15, 30]) * GIB), profile(draw.choice([*PROFILES]))]
    return fleet.submit(
        draw.choice("abg"),
        draw.choice([1, 1, 1, 2]),
        tasks=draw.choice([1, 1, 1, 2]),
        device_request=draw.choice(requests),
        tier=draw.choice(TIERS),
        checkpoint=draw.choice(["on-notice", "never"]),
        **traits,
    )


@pytest.mark.parametrize("seed", range(SEED, SEED + STORIES))
def test_no_card_flaps_and_only_those_that_were_planned_to_leave_get_notice(seed):
    draw = random.Random(seed)
    fleet = random_fleet(draw)
    fleet.outcomes = [
        each for _ in range(20) for each in draw.choice([[None]] * 4 + [["no", None]])
    ]
    for _ in range(25):
        submit_any(fleet, draw, duration=draw.choice(["3m", "20m", "20m", "1h", None]))
        if draw.random() < 0.2:
            fleet.restart()
        if draw.random() < 0.2:
            fleet.cancel(draw.choice([*fleet.jobs.values()]))
        fleet.wait(draw.choice(["1m", "3m", "10m"]))

    assert {story.id for story in fleet.cleared()} <= {
        job for change in fleet.planned() for job in change.victims
    }
    for node, cards in fleet.layouts.items():
        for number in range(len(cards)):
            own = [
                each
                for each in fleet.steps
                if each.node == node and any(card.number == number for card in each.cards)
            ]
            for one, following in itertools.pairwise(own):
                if following.step is MigStep.PLANNED:
                    assert one.has_ended
                    assert following.planned_at - one.step_at >= KEEP_FOR


@pytest.mark.parametrize("seed", range(SEED, SEED + STORIES // 2))
def test_with_no_arrivals_and_no_ends_changes_come_to_an_end(seed):
    draw = random.Random(seed)
    fleet = random_fleet(draw)
    for _ in range(8):
        submit_any(fleet, draw)
        fleet.wait("1m")
    # After a day, no loss is too great to wait out.
    fleet.wait("3h").advance("25h")
    changes = len(fleet.wait("5h").steps)
    fleet.restart()

    assert len(fleet.wait("2h").steps) == changes
