"""These tests check how a cluster's pods become jobs that hold GPUs."""

import pytest

from tests.audit.dumps import ago, found_in
from tests.drivers.kubernetes.harness.manifests import gang


@pytest.mark.parametrize(
    ("labels", "is_found"),
    [
        ({"jobset.sigs.k8s.io/jobset-name": "j"}, True),
        ({"scheduling.x-k8s.io/pod-group": "j"}, True),
        (gang("elastic", 1), False),
    ],
)
def test_a_gang_is_known_by_its_pods_alone(dump, labels, is_found):
    dump.node("a-1", 1).pod("w0", 1, "a-1", labels=labels).pod("w1", 1, labels=labels)
    if "jobset" in str(labels):
        owner = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": "j-0",
            "uid": "1",
            "controller": True,
        }
        for pod in dump.items[1:]:
            pod["metadata"]["ownerReferences"] = [owner]

    assert [each["kind"] for each in dump.audit()["findings"]] == (
        ["half-placed"] if is_found else []
    )


def test_gpus_count_while_a_pod_holds_them_whatever_became_of_it_or_the_node(dump):
    dump.node("a-1").node("unplugged-1", 0).pod("forgotten", 8, "unplugged-1", [0] * 8)
    for name, due in (("stuck", 24), ("going", 0)):
        dump.pod(name, 4, "a-1").items[-1]["metadata"]["deletionTimestamp"] = ago(due)

    report = dump.audit()

    assert found_in(report) == {"a/stuck": ("idle", 4), "a/forgotten": ("idle", 8)}
    assert (report["fleet"]["gpus"], report["held"]["gpus"]) == (16, 16)
    assert any("unplugged-1" in note for note in report["notes"])
