"""The tests' own checks of claims pass kube-scheduler's work, and catch what is wrong."""

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.devices import MIG_CLASS, request
from tests.support import eventually

OTHER = {"schedulerName": "default-scheduler"}


def test_a_device_given_twice_a_leak_and_an_early_bind_are_caught(dra):
    dra.add_nodes(1, gpus=2)
    allocations = dra.allocations
    holder = dra.submit("holder", named=[dra.claim("held")], **OTHER)
    dra.allocate("held", "n0", "gpu-0", pods=[holder])
    dra.check()
    assert allocations.leaks() == []

    dra.allocate(dra.claim("second"), "n0", "gpu-0")
    early = dra.submit("early", named=["second"], **OTHER)
    binding = {"metadata": {"name": "early"}, "target": {"name": "n0"}}
    dra.api.call("POST", f"{early.path}/binding", binding)
    early.runs()

    eventually(allocations.is_current)
    assert allocations.given_twice() == ["gpu.nvidia.com/n0/gpu-0 was given to held, second"]
    assert allocations.bound_without_devices(dra.cluster.kubelets.history) == [
        "early was bound to n0, but second was not reserved for it"
    ]
    dra.allocate(dra.claim("leaked"), "n0", "gpu-1")
    assert "leaked" in allocations.leaks()
    dra.expects_double_allocation = True
    dra.cluster.kubelets.history.clear()


@pytest.mark.slow
def test_partitions_shares_and_extended_resources_by_kube_scheduler_pass(alpha_dra):
    dra = alpha_dra
    dra.add_partitionable_node().add_nodes(1, 1, card=devices.shareable_gpu).add_nodes(1, 1)
    half = request(of=MIG_CLASS, where="device.attributes['gpu.nvidia.com'].profile == '3g.40gb'")
    share = request(
        where="device.allowMultipleAllocations", capacity={"requests": {"memory": "40Gi"}}
    )
    dra.cluster.plane.start_kube_scheduler()
    try:
        for number, each in enumerate([half, half, share, share]):
            dra.submit(f"p{number}", each, **OTHER).runs()
        plain = dra.cluster.submit("plain", 1, **OTHER).runs()
    finally:
        dra.cluster.plane.end("kube-scheduler")
    assert dra.devices_of(plain) == ["gpu.nvidia.com/n2/gpu-0"]
    dra.check()
    dra.leaks_nothing()

    dra.allocate(dra.claim("whole"), "n0", "gpu-0")

    dra.expects_double_allocation = True
    eventually(dra.allocations.is_current)
    assert any("memory-slice-0 was given to" in each for each in dra.allocations.given_twice())
