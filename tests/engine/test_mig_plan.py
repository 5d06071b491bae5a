"""MIG layouts are proposed for the jobs that wait."""

from collections import Counter

import pytest

from giveway._engine.mig_plan import (
    MigCard,
    MigNeed,
    MigNode,
    MigState,
    MigStrategy,
    is_legal,
    layouts_of,
    plan_mig_layouts,
)
from giveway._model import mig

GIB = 1024


def legal(model, *names):
    profiles = {profile.name: profile for profile in mig.family_of(model).profiles}
    return is_legal([profiles[name] for name in names])


def planned_for(cards, *waiting, strategy=None, **options):
    plans, left = plan_mig_layouts(
        MigState((MigNode("n", tuple(cards), strategy),), waiting), **options
    )
    return [each and Counter(each) for each in plans[0].slices] if plans else None, left.total()


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", ["4g.40gb", "3g.40gb"], True),
        ("NVIDIA H100 80GB HBM3", ["3g.40gb", "3g.40gb", "1g.10gb"], False),
        ("NVIDIA H100 80GB HBM3", ["1g.10gb+me", "1g.10gb+me"], False),
        ("NVIDIA-A100-SXM4-80GB", ["1g.10gb"] * 7, True),
        ("NVIDIA-A100-SXM4-40GB", ["1g.10gb"] * 5, False),
        ("NVIDIA H200", ["2g.35gb"] * 3 + ["1g.35gb"], True),
        ("NVIDIA B200", ["4g.90gb", "4g.90gb"], False),
        ("NVIDIA A30", ["2g.12gb+me", "1g.6gb", "1g.6gb"], True),
    ],
)
def test_layouts_are_legal_by_their_memory_ranges(model, names, expected):
    assert legal(model, *names) == expected


@pytest.mark.parametrize("family", mig.FAMILIES, ids=lambda family: family.name)
def test_each_profile_fits_as_often_as_nvidia_says(family):
    most = [max(layout.count(p) for layout in layouts_of(family)) for p in family.profiles]

    assert most == ([4, 1, 2, 1, 1] if family.name == "A30" else [7, 1, 4, 3, 2, 1, 1])
    assert mig.family_of(family.name) is family


def test_mixed_demand_is_packed_and_other_cards_stay_whole():
    waiting = (MigNeed("3g.40gb"), 1), (MigNeed(memory=16 * GIB), 1), (MigNeed(memory=GIB), 2)

    assert planned_for([MigCard("H100")] * 2, *waiting) == (
        [{"3g.40gb": 1, "1g.20gb": 1, "1g.10gb": 2}, None],
        0,
    )


def test_a_busy_card_is_left_unless_its_jobs_get_slices_too():
    card = MigCard("H100", ("3g.40gb", "3g.40gb"), busy=True, running=(MigNeed("3g.40gb"),))

    assert planned_for([card], (MigNeed("2g.20gb"), 2)) == (None, 2)
    assert planned_for([card], (MigNeed("2g.20gb"), 2), busy_too=True) == (
        [{"3g.40gb": 1, "2g.20gb": 2}],
        0,
    )
    assert planned_for([card], (MigNeed("7g.80gb"), 1), busy_too=True) == (None, 1)


def test_the_single_strategy_cuts_a_node_all_alike():
    needs = [(MigNeed(memory=gib * GIB, strategy=MigStrategy.SINGLE), 3) for gib in (4, 16)]

    assert planned_for([MigCard("H100")] * 2, *needs, strategy=MigStrategy.SINGLE) == (
        [{"1g.20gb": 4}] * 2,
        0,
    )
    assert planned_for([MigCard("H100")] * 2, *needs, strategy=MigStrategy.MIXED) == (None, 6)


def test_a_profile_that_the_card_lacks_is_left_over():
    assert planned_for([MigCard("A30")], (MigNeed("3g.40gb"), 1)) == (None, 1)
