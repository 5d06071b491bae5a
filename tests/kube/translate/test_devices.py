"""These tests check how a node's labels and resources become devices."""

from collections import Counter

import msgspec
import pytest

from giveway._kube.objects.core import KubeNode
from giveway._kube.translate.resources import node_of
from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.kubelets import GPU

MIG = "nvidia.com/mig-3g.40gb"


@pytest.mark.parametrize(
    ("labels", "has", "expected"),
    [
        (
            {"product": "H100", "replicas": "1", "memory": "81559"},
            {},
            {("H100", "", 1000, 81559): 8},
        ),
        (
            {"product": "T4-SHARED", "replicas": "4", "memory": str(15 << 30)},
            {},
            {("T4", "1 of 4 time-slices", 250, 3840): 8},
        ),
        ({"product": "T4-SHARED", "count": "2"}, {}, {("T4", "1 of 4 time-slices", 250, 0): 8}),
        (
            {"product": "T4", "replicas": "4"},
            {GPU: "1", f"{GPU}.shared": "4"},
            {("T4", "", 1000, 0): 1, ("T4", "1 of 4 time-slices", 250, 0): 4},
        ),
        (
            {"product": "A30-MIG-1g.6gb", "memory": "5952"},
            {},
            {("A30", "MIG 1g.6gb", 250, 5952): 8},
        ),
        (
            {"product": "A100-MIG-1g.5gb-SHARED", "replicas": "2"},
            {},
            {("A100", "MIG 1g.5gb, 1 of 2 time-slices", 71, 2432): 8},
        ),
        (
            {"product": "H100", "replicas": "0"},
            {GPU: "0", MIG: "1", "nvidia.com/mig-1g.10gb.me": "1"},
            {("H100", "MIG 3g.40gb", 428, 40192): 1, ("H100", "MIG 1g.10gb+me", 142, 9728): 1},
        ),
        ({"product": "A100-MIG-INVALID", "count": "0"}, {GPU: "0"}, {}),
        ({}, {GPU: "0", "amd.com/gpu": "4"}, {("", "", 1000, 0): 4}),
    ],
)
def test_a_nodes_devices_are_read_from_its_labels(labels, has, expected):
    labels = {f"{GPU}.{key}": value for key, value in labels.items()}
    node = msgspec.convert(manifests.node("n", labels=labels, has=has), KubeNode)

    cards = node_of(node, {}).devices

    assert Counter((c.model, str(c.slice), c.slice.size, c.memory) for c in cards) == expected
