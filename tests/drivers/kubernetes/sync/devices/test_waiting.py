"""A pod whose claims cannot be met yet is told what it waits for, and starts when that comes."""

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import ControlPlane
from tests.drivers.kubernetes.harness.manifests import container
from tests.drivers.kubernetes.sync.devices.test_holdings import cards, uses
from tests.support import eventually


def test_each_thing_that_is_missing_is_named(dra):
    cluster = dra.add_nodes(1).cluster
    cluster.serve()
    no_claim = dra.submit("no-claim", named=["later"])
    no_template = cluster.submit("no-template", **devices.claiming("nowhere"))
    no_class = dra.submit("no-class", devices.request(of="rare"))
    both_ways = cluster.submit("both-ways", **devices.claiming(dra.template(1), gpus=1))
    erring = dra.submit("erring", devices.request(where="device.attributes['x.io'].absent == 1"))

    no_claim.waits("WaitingForClaim", "ResourceClaim later does not exist")
    no_template.waits("WaitingForClaim", "ResourceClaimTemplate nowhere, but it does not exist")
    no_class.waits("WaitingForClaim", "rare")
    both_ways.waits("Unsupported", "both in its containers' resources and through resourceClaims")
    erring.waits("InvalidRequest", "absent")

    dra.claim("later")
    dra.add_class(devices.device_class("rare"))
    assert cards(dra, no_claim.runs()) != cards(dra, no_class.runs())


@pytest.mark.slow
def test_claim_of_another_pod_is_not_taken_for_a_pods_own(dra):
    cluster = dra.add_nodes(1).cluster
    cluster.serve()
    pod = cluster.submit("pod", **devices.claiming("nowhere"))
    made = [{"name": "c0", "resourceClaimName": dra.claim("foreign")}]

    dra.api.patch(f"{pod.path}/status", {"status": {"resourceClaimStatuses": made}})

    pod.waits("InvalidRequest", "ResourceClaim foreign was not made for this pod")


@pytest.mark.slow
def test_admin_access_takes_nothing_and_needs_nothing_free(dra):
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.namespace("ops", **{"resource.kubernetes.io/admin-access": "true"})
    cluster.set_policy({"a": {}, "ops": {"limit": 0}}).serve()
    first = dra.submit("first", 1).runs()

    monitor = dra.submit("monitor", devices.request("All", adminAccess=True), team="ops").runs()

    assert cards(dra, monitor) == ["gpu-0", "gpu-1"]
    assert cards(dra, dra.submit("second", 1).runs()) != cards(dra, first)
    uses(cluster, "a", 2)
    assert cluster.team("ops")["used"] == 0


@pytest.mark.slow
def test_extended_resources_get_a_claim_beside_nodes_with_a_plugin(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, gpus=3).add_nodes(1, gpus=0, plugin_gpus=2).cluster
    dra.publish("n0", [devices.device("nic-0")], driver="net.example.com")
    is_nic = "device.driver == 'net.example.com'"
    dra.add_class(devices.device_class("nic", is_nic, extendedResourceName="vendor.io/nic"))
    cluster.set_policy({"a": {}}).serve()

    both = cluster.submit("both", containers=[container(gpus=2, asks={"vendor.io/nic": "1"})])
    assert [name[:3] for name in cards(dra, both.runs(on="n0"))] == ["gpu", "gpu", "nic"]
    assert cards(dra, cluster.submit("by-plugin", 2).runs(on="n1")) == []
    cluster.restart()
    by_claim = dra.submit("by-claim", 1).runs(on="n0")
    assert set(cards(dra, by_claim)).isdisjoint(cards(dra, both))
    uses(cluster, "a", 5)

    urgent = cluster.submit("urgent", 3, "critical", team="b").runs(on="n0")
    assert cards(dra, urgent) == ["gpu-0", "gpu-1", "gpu-2"]


@pytest.mark.slow
def test_partitions_and_shares_are_charged_as_parts_of_a_card_across_a_restart(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_partitionable_node().add_nodes(1, 1, devices.shareable_gpu).cluster
    cluster.set_policy({"a": {}, "b": {}}).serve()
    large = "device.attributes['gpu.nvidia.com'].profile == '3g.40gb'"
    partition = devices.request(of=devices.MIG_CLASS, where=large)
    share = devices.request(capacity={"requests": {"memory": "20Gi"}})
    on_n1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}, "team": "b"}
    first = dra.submit("partition-0", partition).runs(on="n0")
    for number in range(3):
        dra.submit(f"share-{number}", share, **on_n1).runs()
    uses(cluster, "b", 0.75)

    cluster.restart()

    assert cards(dra, dra.submit("partition-1", partition).runs()) != cards(dra, first)
    dra.submit("partition-2", partition).waits("Unschedulable")
    dra.submit("share-3", share, **on_n1).runs()
    dra.submit("share-4", share, **on_n1).waits("Unschedulable")
    uses(cluster, "b", 1)


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["rights", "api"])
def test_without_dra_all_else_works_and_a_claim_is_told_why(programs, tmp_path, lacking):
    flags = ["--runtime-config=resource.k8s.io/v1=false"] if lacking == "api" else []
    gates = {"DynamicResourceAllocation": False} if lacking == "api" else None
    with ControlPlane(tmp_path, api_flags=flags, gates=gates) as plane:
        cluster = Cluster(plane, tmp_path).add_nodes(1)
        path = path_of("clusterroles", name="giveway")
        rules = cluster.api.get(path)["rules"]
        if lacking == "rights":
            older = [rule for rule in rules if "resource.k8s.io" not in rule["apiGroups"]]
            cluster.api.patch(path, {"rules": older})
        try:
            scheduler = cluster.serve()
            cluster.submit("plain", 8).runs()
            eventually(lambda: cluster.job(f"{cluster.namespace()}/plain"))
            assert cluster.status()["problems"] == []
            if lacking == "rights":
                pod = cluster.submit("claiming", **devices.claiming(named=["gpu"]))
                pod.waits("Unsupported", "Upgrade its chart")
                cluster.warns("cannot read resourceclaims")
                cluster.api.patch(path, {"rules": rules})
                cluster.submit("another", **devices.claiming(named=["gpu"]))
                pod.waits("WaitingForClaim", "does not exist")
        finally:
            cluster.clear_away()
        assert "Traceback" not in scheduler.log
