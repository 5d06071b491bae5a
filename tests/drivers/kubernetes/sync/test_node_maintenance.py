"""Nodes with the same window are one entry of the calendar, however many they are."""

from giveway._drivers.kubernetes.sync.node_maintenance import NodeMaintenance
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.translate.maintenance import MAINTENANCE, Window
from giveway._policy.schema import MAX_RESERVATIONS


def annotate(maintenance, name, window, **others):
    metadata = ObjectMeta(name=name, annotations={MAINTENANCE: str(window), **others})
    maintenance.update(name, KubeNode(metadata), date=0)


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
