"""Binding conditions are waited for, and a claim is made for a pod's extended resources."""

from functools import partial

import pytest

from tests.drivers.kubernetes.execute.claims.obstacles import Obstacles
from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.allocations import holders_of, results_of
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.devices import MIG_CLASS, request
from tests.drivers.kubernetes.harness.manifests import container, gang
from tests.drivers.kubernetes.harness.proxy import Proxy
from tests.support import eventually

ATTACHED = "example.com/attached"
FAILED = "example.com/failed"
attachable = partial(
    devices.gpu, bindsToNode=True, bindingConditions=[ATTACHED], bindingFailureConditions=[FAILED]
)


def report(dra, name, condition, message=""):
    """Write a condition of a claim's device, as its driver would."""
    [result] = eventually(lambda: results_of(dra.read(name)))
    true = {"type": condition, "status": "True", "reason": "Test", "message": message}
    device = {key: result[key] for key in ("driver", "pool", "device")}
    device["conditions"] = [true | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]
    dra.api.patch(f"{dra.path(name)}/status", {"status": {"devices": [device]}})


@pytest.mark.slow
def test_a_gang_waits_for_all_its_devices_and_gives_all_back_if_one_fails(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, gpus=2, card=attachable).cluster
    scheduler = cluster.serve()
    members = [dra.submit(n, named=[dra.claim(n)], labels=gang("g", 2)) for n in ("m0", "m1")]
    members[0].waits("WaitingForDevice", f"to report {ATTACHED}")
    assert "allocationTimestamp" in dra.read("m0")["status"]["allocation"]
    report(dra, "m0", ATTACHED)

    report(dra, "m1", FAILED, "the cable is loose")

    scheduler.says(f"reports {FAILED}: the cable is loose.")
    members[1].is_told("DeviceFailed", "the cable is loose")
    eventually(lambda: dra.allocations.was_freed("m0") and dra.allocations.was_freed("m1"))
    assert not any(pod.node for pod in members)
    for name in ("m0", "m1"):
        report(dra, name, ATTACHED)
    for pod in members:
        pod.runs()


def test_a_claim_is_made_for_each_container_s_gpus_and_goes_with_its_pod(alpha_dra):
    dra = alpha_dra
    dra.add_nodes(1, gpus=3).cluster.serve()

    pod = dra.cluster.submit("p", containers=[container("a", 2), container("b", 1)]).runs()

    [claim] = dra.claims_of(pod)
    assert holders_of(claim) == [pod.uid]
    assert claim["metadata"]["ownerReferences"][0]["uid"] == pod.uid
    requests = [result["request"] for result in results_of(claim)]
    mappings = pod.read()["status"]["extendedResourceClaimStatus"]["requestMappings"]
    counts = {each["containerName"]: requests.count(each["requestName"]) for each in mappings}
    assert counts == {"a": 2, "b": 1}
    waiting = dra.submit("by-claim", 3).waits("Unschedulable")
    pod.delete()
    waiting.runs()


@pytest.mark.slow
def test_devices_that_are_never_ready_are_given_back_after_the_timeout(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, gpus=1, card=attachable).cluster
    cluster.set_policy(kubernetes={"device_timeout": "1s"}).serve()

    pod = dra.submit("p", named=[dra.claim("p")])

    pod.is_told("DeviceFailed", f"in vain for device gpu.nvidia.com/n0/gpu-0 to report {ATTACHED}")
    eventually(lambda: dra.allocations.was_freed("p"))
    assert not pod.node


@pytest.mark.slow
@pytest.mark.parametrize("how", ["preempted", "claim deleted", "killed"])
def test_a_wait_for_devices_ends_early(alpha_dra, how):
    dra = alpha_dra
    cluster = dra.add_nodes(1, gpus=1, card=attachable).cluster
    cluster.serve()
    pod = dra.submit("p", named=[dra.claim("p")]).waits("WaitingForDevice")
    eventually(lambda: cluster.job(pod.id).get("state") == "waiting")
    if how == "killed":
        cluster.schedulers[-1].kill()
    if how == "claim deleted":
        dra.api.delete(dra.path("p"))

    rival = dra.submit("r", named=[dra.claim("r")], tier=None if "deleted" in how else "critical")
    if how == "killed":
        cluster.restart()

    report(dra, "r", ATTACHED)
    rival.runs()
    assert not pod.node
    dra.leaks_nothing()


@pytest.mark.slow
def test_a_made_claim_is_deleted_if_its_pod_goes_to_the_device_plugin_after_all(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, gpus=1).cluster

    def lose_the_node():
        cluster.change_node("n0", unschedulable=True)
        cluster.add_nodes(1, gpus=1)
        return 422

    with Proxy(cluster.plane) as proxy:
        obstacles = Obstacles(proxy)
        obstacles.before["made", "create"] = lambda: "lose the answer"
        obstacles.before["made", "bind"] = lose_the_node
        cluster.serve(kubeconfig=proxy.kubeconfig)

        pod = cluster.submit("made", 1).runs(on="n1")

    assert "extendedResourceClaimStatus" not in pod.read()["status"]
    assert dra.api.items("resourceclaims", pod.namespace) == []
    assert sum(change == "ADDED" for change, _ in dra.allocations.history) == 1


@pytest.mark.slow
def test_a_quota_that_refuses_the_made_claim_is_named(alpha_dra):
    cluster = alpha_dra.add_nodes(1).cluster
    hard = {"count/resourceclaims.resource.k8s.io": "0"}
    cluster.create("resourcequotas", {"metadata": {"name": "none"}, "spec": {"hard": hard}})
    path = path_of("resourcequotas", cluster.namespace(), "none")
    eventually(lambda: cluster.api.get(path)["status"].get("used"))
    cluster.expects_refusals = True
    cluster.serve()

    pod = cluster.submit("p", 1).waits("BindRefused", "exceeded quota: none")

    cluster.api.delete(path)
    pod.runs()


@pytest.mark.slow
def test_counters_and_capacities_allocated_past_their_size_are_reported(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_partitionable_node().add_nodes(1, 1, card=devices.shareable_gpu).cluster
    cluster.serve()
    dra.expects_double_allocation = True
    share = request(
        where="device.allowMultipleAllocations", capacity={"requests": {"memory": "40Gi"}}
    )
    slices = [dra.submit(f"slice{n}", request(of=MIG_CLASS)).runs() for n in range(2)]
    shares = [dra.submit(f"share{n}", share).runs() for n in range(2)]
    cluster.settle()
    assert "allocated twice" not in cluster.schedulers[0].log

    dra.allocate(dra.claim("whole"), "n0", "gpu-0")
    path = dra.path(dra.claim("third", share))
    allocation = dra.claims_of(shares[0])[0]["status"]["allocation"]
    allocation["devices"]["results"][0]["shareID"] = "8c1f1b0e-5d0a-4a55-9d39-0c9f0e6f7a11"
    dra.api.patch(f"{path}/status", {"status": {"allocation": allocation}})

    slices[0].is_told("DeviceAllocatedTwice", "gpu.nvidia.com/n0/gpu-0-counter-set")
    shares[1].is_told("DeviceAllocatedTwice", "gpu.nvidia.com/n1/gpu-0")
