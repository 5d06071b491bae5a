"""These tests check an audit's totals, and what it says about them."""

import pytest

from tests.audit.dumps import A_MONTH, found_in, quota, wasteful
from tests.support import assert_refused, giveway


def test_each_kind_of_waste_is_found_with_the_right_sum(dump):
    planted = wasteful(dump)

    report = dump.audit()

    assert found_in(report) == planted
    wasted = sum(gpus for kind, gpus in planted.values() if kind != "inverted")
    assert report["wasted"]["monthly_cost"] == pytest.approx(wasted * A_MONTH)
    assert report["misdirected"]["monthly_cost"] == 4 * A_MONTH
    assert (report["fleet"]["gpus"], report["held"]["gpus"], report["use_unknown"]["gpus"]) == (
        52,
        36,
        4,
    )
    assert all(kind["findings"] for kind in report["kinds"])
    assert {each["basis"] for each in report["findings"]} == {"snapshot"}
    assert (report["assumed_price"], report["wasted_by_history"]["gpus"]) == (None, 0)
    assert "1g.10gb" in next(
        each["mend"] for each in report["findings"] if each["kind"] == "sliceable"
    )


def test_nothing_is_found_in_a_clean_cluster(dump):
    dump.node("a-1").node("a-2").node("spare-1", taints=[{"key": "launch", "effect": "NoSchedule"}])
    dump.pod("trains", 8, "a-1", [90] * 8, tier="critical").pod("tunes", 4, "a-2", [70] * 4)
    dump.pod("done", 4, "a-2", status={"phase": "Succeeded"})
    dump.pod("about-to-start", 2, "?a").pod("in-line", 8, "?a", tier="experiment")
    dump.pod("fits-no-node", 9, tier="critical").pod(
        "gated", 8, schedulingGates=[{"name": "later"}]
    )
    dump.add("ResourceQuota", quota("b", 8, 0))

    assert dump.audit()["findings"] == []
    assert (
        "No waste was found among 24 GPUs." in giveway("audit", dump.save(), dump.scrape()).stdout
    )


def test_with_no_telemetry_use_is_unknown_and_a_price_is_marked_as_assumed(dump):
    wasteful(dump)

    said = " ".join(giveway("audit", dump.save()).stdout.split())

    assert "jupyter-forgotten" not in said
    for words in (
        "36 of the 36 GPUs held is unknown",
        "at an assumed price",
        "$1,825*",
        "* The price",
    ):
        assert words in said


def test_no_gpu_is_counted_twice(dump):
    dump.node("a-1").node("b-1").node("b-2").pod("idle", 6, "a-1", [0] * 6, tier="experiment")
    dump.pod("busy", 2, "a-1", [90] * 2, tier="experiment").pod("urgent", 8, "?a", tier="critical")
    dump.pod("one", 4, "b-1", [90] * 4).pod("other", 4, "b-2", [90] * 4)
    dump.pod("first", 8, "?b", age=9).pod("second", 8, "?b", age=8)

    assert found_in(dump.audit()) == {
        "a/idle": ("idle", 6),
        "a/urgent": ("inverted", 2),
        "a/first": ("fragmented", 8),
    }


def test_the_page_is_not_written_over_what_is_read(dump):
    saved = dump.node("a-1").save()
    before = saved.read_bytes()

    assert_refused(giveway("audit", saved, "--html", saved), "would be overwritten")
    assert saved.read_bytes() == before
