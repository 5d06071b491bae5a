"""MIG layouts are proposed for the jobs that wait."""

from collections import Counter

import pytest

from giveway._engine.mig_layouts import is_legal, layouts_of
from giveway._engine.mig_plan import (
    MigCard,
    MigNeed,
    MigNode,
    MigState,
    MigStrategy,
    plan_mig_layouts,
)
from giveway._model import mig
from giveway._model.mig_changes import Cut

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
        ("RTX PRO 6000", ["1g.24gb+me.all", "2g.48gb-me"], True),
        ("RTX PRO 6000", ["1g.24gb+me.all", "2g.48gb"], False),
        ("NVIDIA A30", ["2g.12gb+me", "1g.6gb", "1g.6gb"], True),
    ],
)
def test_layouts_are_legal_by_their_memory_ranges(model, names, expected):
    assert legal(model, *names) == expected


@pytest.mark.parametrize("family", mig.FAMILIES, ids=lambda family: family.name)
def test_each_profile_fits_as_often_as_nvidia_says(family):
    most = [max(layout.count(p) for layout in layouts_of(family)) for p in family.profiles]

    of_four = {"A30": [4, 1, 2, 1, 1], "RTX PRO 6000": [4, 1, 4, 1, 4, 2, 2, 1, 2, 1, 1]}
    assert most == of_four.get(family.name, [7, 1, 4, 3, 2, 1, 1])
    assert mig.family_of(family.name) is family


@pytest.mark.parametrize(
    ("model", "memory", "expected"),
    [
        ("NVIDIA GH200 480GB", 97871, "1g.12gb 2g.24gb 3g.48gb 7g.96gb"),
        ("NVIDIA-GH200-120GB", 0, "1g.12gb 2g.24gb 3g.48gb 7g.96gb"),
        ("NVIDIA GH200 144G HBM3e", 0, "1g.18gb 2g.36gb 3g.72gb 7g.144gb"),
        ("NVIDIA GB200", 189471, "1g.23gb 2g.47gb 3g.93gb 7g.186gb"),
        ("NVIDIA GB200", 192527, "1g.24gb 2g.47gb 3g.95gb 7g.189gb"),
        ("NVIDIA GB300", 0, "1g.35gb 2g.70gb 3g.139gb 7g.278gb"),
        ("NVIDIA B300 SXM6 AC", 0, "1g.34gb 2g.67gb 3g.135gb 7g.269gb"),
        ("NVIDIA H800 PCIe", 0, "1g.10gb 2g.20gb 3g.40gb 7g.80gb"),
        ("NVIDIA H800 NVL", 0, "1g.12gb 2g.24gb 3g.47gb 7g.94gb"),
        ("NVIDIA A800-SXM4-80GB", 0, "1g.10gb 2g.20gb 3g.40gb 7g.80gb"),
        ("NVIDIA A800 40GB Active", 0, "1g.5gb 2g.10gb 3g.20gb 7g.40gb"),
        ("NVIDIA H20", 0, "1g.12gb 2g.24gb 3g.48gb 7g.96gb"),
        ("NVIDIA H20-3e", 0, "1g.18gb 2g.35gb 3g.71gb 7g.141gb"),
        ("NVIDIA H100 96GB", 0, "1g.12gb 2g.24gb 3g.48gb 7g.96gb"),
        ("NVIDIA H100", 97871, "1g.12gb 2g.24gb 3g.48gb 7g.96gb"),
        ("NVIDIA H100", 95830, "1g.12gb 2g.24gb 3g.47gb 7g.94gb"),
        ("A100-SXM4-80GB-MIG-3g.40gb", 0, "1g.10gb 2g.20gb 3g.40gb 7g.80gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 0, "1g.24gb-me 2g.48gb+gfx 4g.96gb"),
    ],
)
def test_each_model_has_nvidias_names_for_its_profiles(model, memory, expected):
    names = {profile.name for profile in mig.family_of(model, memory).profiles}

    assert names >= set(expected.split())


def test_a_card_that_only_resembles_a_known_one_has_no_profiles():
    assert mig.family_of("NVIDIA RTX 6000 Ada Generation") is None
    assert mig.family_of("NVIDIA H100", 65247) is None
    assert mig.family_of("NVIDIA A100-SXM-64GB") is None


def test_a_card_is_known_by_its_slices_and_is_filled_with_plain_ones():
    partitioned = MigCard("NVIDIA H100", ("3g.48gb",))

    assert planned_for([partitioned], (MigNeed("7g.96gb"), 1)) == ([{"7g.96gb": 1}], 0)
    assert planned_for([MigCard("RTX PRO 6000")], (MigNeed(memory=30 * GIB), 1)) == (
        [{"2g.48gb": 1, "1g.24gb": 2}],
        0,
    )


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


def test_a_busy_card_is_cut_around_its_slices_in_use():
    held = Cut("2g.20gb", 2)
    busy = MigCard(
        "H100",
        ("2g.20gb", "1g.10gb"),
        busy=True,
        running=(MigNeed("2g.20gb"),),
        starts=(2, 5),
        in_use=(held,),
    )
    cards = (MigCard("H100"), busy, MigCard("", slices=()))

    def change_for(profile, cards, **options):
        state = MigState((MigNode("n", cards),), ((MigNeed(profile), 1),))
        [plan], _ = plan_mig_layouts(state, free_parts_too=True, **options)
        [change] = plan.as_change(0, stops_jobs=False).cards
        return change

    around = change_for("3g.40gb", cards)
    assert (around.number, around.kept) == (1, {held})
    assert Cut("3g.40gb", 4) in around.after
    assert change_for("4g.40gb", cards).number == 0
    assert change_for("3g.40gb", (busy,), busy_too=True).kept == {held}
    assert change_for("4g.40gb", (busy,), busy_too=True).kept == set()


def test_slices_that_are_there_meet_a_want_but_not_a_job_that_waits():
    halves = MigCard("H100", ("3g.40gb", "3g.40gb"))
    nodes = (MigNode("cut", (halves,)), MigNode("whole", (MigCard("H100"),)))
    two = ((MigNeed("3g.40gb"), 2),)

    assert plan_mig_layouts(MigState(nodes), two) == ([], Counter())
    for state, wanted in [(MigState(nodes, two), ()), (MigState(nodes), two * 2)]:
        [plan], left = plan_mig_layouts(state, wanted)
        assert (plan.node.name, plan.serves, left) == ("whole", 2, Counter())
