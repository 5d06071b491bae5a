"""These tests check the waste that is found among running jobs."""

import pytest

from tests.audit.dumps import found_in
from tests.drivers.kubernetes.harness.manifests import gang


def test_a_gang_with_one_rank_at_zero_is_not_idle(dump):
    dump.node("a-1").pod("r0", 1, "a-1", [0], labels=gang("g", 2))
    dump.pod("r1", 1, "a-1", [90], labels=gang("g", 2))

    assert found_in(dump.audit()) == {"a/gang/g": ("unused-cards", 1)}


def test_a_card_without_mig_is_offered_a_time_slice(dump):
    dump.node("a-1", 2, {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"})
    dump.pod("light", 1, "a-1", [10], memory=2000).pod("large", 1, "a-1", [10], memory=9000)

    assert found_in(dump.audit()) == {"a/light": ("sliceable", 0.75)}


@pytest.mark.parametrize(("busy", "age"), [([98], 9), ([], 0.001)])
def test_a_gang_that_works_or_has_just_come_is_not_half_placed(dump, busy, age):
    dump.node("a-1", 1).pod("w0", 1, "a-1", busy, age=age, labels=gang("g", 2))
    dump.pod("w1", 1, age=age, labels=gang("g", 2))

    assert dump.audit()["findings"] == []
