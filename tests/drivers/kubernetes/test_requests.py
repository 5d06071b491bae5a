"""Translation that the differential test cannot reach without a kubelet or a newer server."""

from collections import Counter

import msgspec
import pytest

from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.resources import node_of, requests_of
from giveway._model.constraints import Op, Requirement, Taint, Toleration
from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.drivers.kubernetes.harness.manifests import container


def requests(status=None, **spec):
    return dict(requests_of(msgspec.convert({"spec": spec, "status": status or {}}, Pod)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("100m", 100),
        ("1.5", 1500),
        (2, 2000),
        ("1n", 1),
        ("1Ki", 1_024_000),
        ("1e3", 10**6),
        ("1E", 10**21),
    ],
)
def test_quantities(text, expected):
    assert thousandths(text) == expected


def test_sidecars_count_beside_the_init_containers_after_them():
    def cpus(amount, **fields):
        return container(asks={"cpu": amount}, **fields)

    sidecar = cpus(2, restartPolicy="Always")

    assert requests(containers=[cpus(1)], initContainers=[cpus(4), sidecar]) == {"cpu": 4000}
    assert requests(containers=[cpus(1)], initContainers=[sidecar, cpus(4)]) == {"cpu": 6000}


def test_pod_level_requests_replace_cpu_but_never_gpus():
    whole = {"requests": {"cpu": "8", GPU: "4"}}

    found = requests(
        containers=[container(gpus=1, asks={"cpu": 1})], resources=whole, overhead={"cpu": "1"}
    )

    assert found == {"cpu": 9000, GPU: 1000}


@pytest.mark.parametrize(
    ("asked", "reason", "held"), [(1, "", 4), (8, "Deferred", 8), (8, "Infeasible", 4)]
)
def test_pod_being_resized_holds_the_larger_unless_that_is_infeasible(asked, reason, held):
    status = {
        "containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "4"}}}],
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
    }

    assert requests(status, containers=[container(asks={"cpu": asked})]) == {"cpu": held * 1000}


def test_tolerations_may_compare_numbers():
    above = Toleration(Requirement("sla", Op.ABOVE, ("900",)))

    assert [above.covers(Taint("sla", value)) for value in ("950", "900", "high")] == [1, 0, 0]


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
