"""Claims are bound before their pods, by the real volume controller and a mock provisioner."""

import json
from urllib.request import Request, urlopen

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import HOSTNAME, ZONE, claim, gang, mounting, volume
from tests.support import eventually

SELECTED_NODE = "volume.kubernetes.io/selected-node"
NO_PROVISIONER = "kubernetes.io/no-provisioner"


def storage_class(cluster, provisioner="test.giveway.dev", **fields):
    body = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", **fields}
    cluster.create("storageclasses", {"metadata": {"name": cluster.namespace()}} | body, team=None)
    return cluster.namespace()


def selected_node(cluster, name):
    path = path_of("persistentvolumeclaims", cluster.namespace(), name)
    return eventually(
        lambda: cluster.api.get(path)["metadata"].get("annotations", {}).get(SELECTED_NODE)
    )


def add_volume(cluster, name, **fields):
    cluster.create(
        "persistentvolumes", volume(f"{cluster.namespace()}-{name}", **fields), team=None
    )


@pytest.mark.slow
def test_pod_waits_for_its_claim_and_runs_where_the_volume_is(cluster):
    cluster.add_nodes(2).add_nodes(1, labels={ZONE: "z"}).serve()
    pod = cluster.submit("reader", **mounting("data")).waits("WaitingForVolume", "does not exist")
    cluster.create("persistentvolumeclaims", claim("data"))
    pod.waits("WaitingForVolume", "is not bound yet")

    add_volume(cluster, "disk", reach={ZONE: "z"}, kept_for=(cluster.namespace(), "data"))

    pod.runs(on="n2")


def test_volume_is_provisioned_for_the_chosen_node_before_the_bind(cluster):
    cluster.add_nodes(1, labels={ZONE: "barred"}).add_nodes(1, labels={ZONE: "z"}).serve()
    topology = {"matchLabelExpressions": [{"key": ZONE, "values": ["z"]}]}
    kind = storage_class(cluster, allowedTopologies=[topology])
    cluster.create("persistentvolumeclaims", claim("data", kind))

    pod = cluster.submit("writer", 8, **mounting("data"))

    assert selected_node(cluster, "data") == "n1"
    cluster.submit("thief", 8, nodeSelector={ZONE: "z"}).waits("Unschedulable")
    assert pod.node is None
    add_volume(cluster, "new", kind=kind, reach={ZONE: "z"}, kept_for=(cluster.namespace(), "data"))
    pod.runs(on="n1")


@pytest.mark.slow
def test_pod_whose_volume_is_being_provisioned_is_said_to_wait_for_that(cluster):
    cluster.add_nodes(1).serve()
    kind = storage_class(cluster)
    pod = cluster.submit("writer", **mounting("data")).waits("WaitingForVolume", "does not exist")

    cluster.create("persistentvolumeclaims", claim("data", kind))

    saying = "a volume is provisioned for data"
    pod.waits("WaitingForVolume", saying)
    eventually(lambda: saying in cluster.job(pod.id).get("reason", {}).get("text", ""))
    assert cluster.job(pod.id)["state"] == "waiting"
    assert cluster.status()["job_counts"] == {"running": 0, "stopping": 0, "waiting": 1}
    assert f"is waiting: node n0 is kept for it, while {saying}" in cluster.giveway("why", pod.id)
    address, token = cluster.dashboard_link().split("/?token=")
    request = Request(f"{address}/scene.json", headers={"Authorization": f"Bearer {token}"})
    with urlopen(request) as scene:
        assert saying in json.load(scene)["jobs"][0]["note"]
    add_volume(cluster, "new", kind=kind, kept_for=(cluster.namespace(), "data"))
    assert pod.runs().condition()["status"] == "True"
    eventually(lambda: cluster.job(pod.id)["state"] == "running")


@pytest.mark.slow
def test_pod_tries_another_node_when_provisioning_fails(cluster):
    cluster.add_nodes(2).serve()
    kind = storage_class(cluster)
    cluster.create("persistentvolumeclaims", claim("data", kind))
    pod = cluster.submit("writer", **mounting("data"))
    first = selected_node(cluster, "data")
    cluster.settle()

    path = path_of("persistentvolumeclaims", cluster.namespace(), "data")
    cluster.api.patch(path, {"metadata": {"annotations": {SELECTED_NODE: None}}})

    pod.is_told("FailedScheduling", "could not be provisioned")
    assert selected_node(cluster, "data") != first


@pytest.mark.slow
def test_node_is_chosen_where_the_driver_has_capacity(cluster):
    cluster.add_nodes(3).serve()
    driver = {"metadata": {"name": "sized.giveway.dev"}, "spec": {"storageCapacity": True}}
    cluster.create("csidrivers", driver, team=None)
    kind = storage_class(cluster, "sized.giveway.dev")
    for node, size in (("n0", "10Mi"), ("n2", "1Ti")):
        pool = {"storageClassName": kind, "nodeTopology": {"matchLabels": {HOSTNAME: node}}}
        cluster.create(
            "csistoragecapacities", pool | {"metadata": {"name": node}, "capacity": size}
        )
    cluster.create("persistentvolumeclaims", claim("data", kind))
    cluster.settle()

    cluster.submit("writer", **mounting("data"))

    assert selected_node(cluster, "data") == "n2"


@pytest.mark.slow
def test_gang_members_each_get_a_local_volume_of_their_own(cluster):
    cluster.add_nodes(3).serve()
    kind = storage_class(cluster, NO_PROVISIONER)
    for n in (1, 2):
        add_volume(cluster, f"local-{n}", kind=kind, reach={HOSTNAME: f"n{n}"})
        cluster.create("persistentvolumeclaims", claim(f"data-{n}", kind))

    pods = [cluster.submit(f"m{n}", labels=gang("g", 2), **mounting(f"data-{n}")) for n in (1, 2)]

    assert {pod.runs().node for pod in pods} == {"n1", "n2"}


@pytest.mark.slow
def test_attachment_limit_and_single_pod_claim_are_kept(cluster):
    cluster.add_nodes(1).serve()
    driver = {"name": "test.giveway.dev", "nodeID": "n0", "allocatable": {"count": 1}}
    cluster.create(
        "csinodes", {"metadata": {"name": "n0"}, "spec": {"drivers": [driver]}}, team=None
    )
    for name in ("one", "two"):
        add_volume(cluster, name, mode="ReadWriteOncePod", kept_for=(cluster.namespace(), name))
        cluster.create("persistentvolumeclaims", claim(name, mode="ReadWriteOncePod"))
    first = cluster.submit("first", **mounting("one")).runs()

    second = cluster.submit("second", **mounting("two")).waits("Unschedulable", "attachments of")
    cluster.add_nodes(1)
    second.runs(on="n1")
    same = cluster.submit("same", **mounting("one")).waits("Unschedulable", "in use by another pod")
    first.delete()
    same.runs()
