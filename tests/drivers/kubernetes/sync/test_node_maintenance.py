"""Nodes with the same window are one entry of the calendar, however many they are."""

import pytest

from giveway._drivers.kubernetes.sync.node_maintenance import NodeMaintenance
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.translate.maintenance import MAINTENANCE, Window
from giveway._policy.schema import MAX_RESERVATIONS


def annotate(maintenance, name, window, date=0, **others):
    metadata = ObjectMeta(name=name, annotations={MAINTENANCE: str(window), **others})
    maintenance.update(name, KubeNode(metadata), date)


def test_thousands_of_nodes_are_one_entry_which_only_a_change_to_it_changes():
    maintenance = NodeMaintenance()
    for number in range(5000):
        annotate(maintenance, f"n{number}", Window(100, 50))

    assert maintenance.refresh(0)
    assert [len(entry.nodes) for entry in maintenance.entries.values()] == [5000]
    annotate(maintenance, "n7", Window(100, 50), unrelated="yes")
    assert maintenance.refresh_at == 150
    maintenance.update("n7", None, date=0)
    assert maintenance.refresh(0)
    assert [len(entry.nodes) for entry in maintenance.entries.values()] == [4999]


def test_windows_beyond_the_limit_come_into_force_as_others_end():
    maintenance = NodeMaintenance()
    for number in range(MAX_RESERVATIONS + 1):
        annotate(maintenance, f"n{number}", Window(100 * number + 100, 50))

    maintenance.refresh(0)
    assert (len(maintenance.entries), maintenance.left_out) == (MAX_RESERVATIONS, 1)
    assert maintenance.refresh(150)
    assert (len(maintenance.entries), maintenance.left_out) == (MAX_RESERVATIONS, 0)


START = 1925971200
LIVE = "2031-01-12T08:00Z for 1h"
TYPOS = ["2031-01-12T08:00Z for 2", "2031-01-12 08:00-12:00", "2021-01-12T08:00Z"]


def after(maintenance, text, date=START + 60):
    annotate(maintenance, "n0", text, date)
    maintenance.refresh(date)
    return [(each.start, each.duration) for each in maintenance.entries.values()]


@pytest.mark.parametrize("typo", [*TYPOS, "2021-01-12T08:00Z for 2h"])
def test_typo_keeps_the_last_good_window_and_then_closes_the_node(typo):
    maintenance = NodeMaintenance()
    after(maintenance, LIVE)

    assert after(maintenance, typo) == [(START, 3600)]
    assert not maintenance.closed
    assert "stay in force" in maintenance.problems["n0"][0]
    assert after(maintenance, typo, START + 3600) == []
    assert maintenance.closed == {"n0"}


@pytest.mark.parametrize("typo", TYPOS)
def test_new_leader_closes_a_node_with_a_typo_until_it_is_mended(typo):
    maintenance = NodeMaintenance()

    assert after(maintenance, typo) == []
    assert maintenance.closed == {"n0"}
    assert "no new pods" in maintenance.problems["n0"][0]
    assert after(maintenance, LIVE) == [(START, 3600)]
    assert not maintenance.closed
    assert not maintenance.problems


@pytest.mark.parametrize("text", ["", "2031-01-12T08:00Z for 30s"])
def test_window_that_is_blanked_or_cut_short_opens_its_node(text):
    maintenance = NodeMaintenance()
    after(maintenance, LIVE)

    assert after(maintenance, text) == []
    assert not maintenance.closed


def test_what_drain_wrote_long_ago_holds_for_a_new_leader():
    assert after(NodeMaintenance(), Window(START), START + 999 * 86400) == [(START, None)]


def test_node_that_joins_with_an_ended_window_is_open():
    maintenance = NodeMaintenance()
    maintenance.refresh(START)

    assert after(maintenance, LIVE, START + 86400) == []
    assert not maintenance.closed
