"""Pods get time-slices and MIG slices, on nodes labelled as NVIDIA's GPU Operator does it."""

import json

import pytest

from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.support import eventually

SHARING = {"giveway.dev/shared-gpus": "true"}
H100 = "NVIDIA-H100-80GB-HBM3"


def described(strategy="single", **gpu):
    return {f"{GPU}.{key}": str(value) for key, value in gpu.items()} | {
        "nvidia.com/mig.strategy": strategy
    }


def isolated(memory):
    return {"giveway.dev/isolated": "true", "giveway.dev/gpu-memory": memory}


def test_time_slices_go_only_to_those_that_ask_and_count_as_their_share(cluster):
    sliced = described(product="Tesla-T4-SHARED", count=2, replicas=4)
    cluster.add_nodes(1, 8, labels=sliced).add_nodes(1, 2, labels=described(product="Tesla-T4"))
    tiers = {"experiment": {"share": 0.25}}
    cluster.set_policy(teams={"b": {"limit": {"Tesla-T4": 0.75}}}, tiers=tiers).serve()

    cluster.submit("whole", 2).runs(on="n1")
    cluster.submit("another", 1).waits("Unschedulable")
    cluster.submit("by-label", team="b", labels=SHARING).runs(on="n0")
    cluster.submit("by-policy", 1, "experiment", team="b").runs(on="n0")
    selector = {f"{GPU}.product": "Tesla-T4-SHARED"}
    cluster.submit("by-selector", team="b", nodeSelector=selector).runs(on="n0")
    cluster.restart()

    cluster.submit("over", 1, "experiment", team="b").waits("HeldByPolicy", "0.75 of its limit")
    assert [m["gpus"] for m in eventually(cluster.status)["models"]] == [2, 2]
    assert "4 GPUs on 2 nodes" in cluster.giveway("status")


@pytest.mark.slow
def test_renamed_replicas_and_other_schedulers_pods_are_charged_alike(cluster):
    replica = {f"{GPU}.shared": "1"}
    labels = described(product="Tesla-T4", count=1, replicas=2)
    cluster.add_nodes(1, 0, labels=labels, has={f"{GPU}.shared": "2"})
    cluster.set_policy(teams={"a": {}}).serve()
    cluster.submit("foreign", 0, asks=replica, schedulerName="other", nodeName="n0").runs()
    low = cluster.submit("low", 0, "experiment", asks=replica).runs()
    eventually(lambda: cluster.team("a").get("used") == 1)

    cluster.submit("plain", 1, labels=SHARING).waits("Unschedulable")
    cluster.submit("urgent", 0, "critical", asks=replica).runs()

    low.goes()


@pytest.mark.slow
def test_isolation_gets_the_smallest_slice_under_the_single_strategy(cluster):
    for profile, memory in (("3g.40gb", 40320), ("1g.10gb", 9984), ("2g.20gb", 20096)):
        cluster.add_nodes(1, 1, labels=described(product=f"{H100}-MIG-{profile}", memory=memory))
    cluster.serve()

    cluster.submit("plain").waits("Unschedulable", "needs")
    cluster.submit("medium", labels=isolated("10Gi")).runs(on="n2")
    cluster.submit("named", labels={"giveway.dev/mig": "1g.10gb"}).runs(on="n1")
    cluster.submit("huge", labels=isolated("60Gi")).waits("Unschedulable", "there is none")
    cluster.submit("typo", labels=isolated("lots")).waits("InvalidRequest", "gpu-memory")


def test_mixed_slices_are_charged_and_the_planner_cuts_an_idle_node(cluster):
    labels = described("mixed", product=H100, count=2)
    cluster.add_nodes(1, 1, labels=labels, has={"nvidia.com/mig-3g.40gb": "2"})
    cluster.add_nodes(1, 2, labels=labels, taints=[{"key": "other", "effect": "NoSchedule"}])
    cluster.add_nodes(1, 2, labels=labels)
    cluster.set_policy(teams={"a": {}}).serve()

    cluster.submit("fits", 0, asks={"nvidia.com/mig-3g.40gb": "1"}).runs(on="n0")
    cluster.submit("absent", 0, asks={"nvidia.com/mig-2g.20gb": "2"}).waits(
        "Unschedulable", "needs a MIG slice 2g.20gb, and there is none"
    )

    eventually(
        lambda: cluster.team("a").get("used") == 0.428 and cluster.status()["mig"]["waiting"]
    )
    report = json.loads(cluster.giveway("mig-plan", "--json"))
    [change] = report["nodes"]
    assert (change["node"], change["serves"], change["busy"]) == ("n2", 2, False)
    assert report["config"]["mig-configs"][change["config"]] == [
        {
            "devices": [0],
            "mig-enabled": True,
            "mig-devices": {"2g.20gb": 2, "1g.20gb": 1, "1g.10gb": 2},
        },
        {"devices": [1], "mig-enabled": False},
    ]


@pytest.mark.slow
def test_a_pod_can_name_its_models(cluster):
    cluster.add_nodes(1, labels=described(product="NVIDIA-L4"))
    cluster.add_nodes(1, labels=described(product=H100)).serve()

    cluster.submit("new", annotations={"giveway.dev/gpu-model": "H100,B200"}).runs(on="n1")
    cluster.submit("old", labels={"giveway.dev/gpu-model": "V100"}).waits("Unschedulable", "V100")


def test_under_mps_a_pod_gets_one_replica_at_most(cluster):
    labels = described(product="L4-SHARED", count=1, replicas=4, **{"sharing-strategy": "mps"})
    cluster.add_nodes(1, 4, labels=labels).serve()

    cluster.submit("two", 2, labels=SHARING).waits("Unschedulable")
    cluster.submit("one", 1, labels=SHARING).runs()


@pytest.mark.slow
def test_node_that_rejects_several_replicas_gets_no_more_such_pods_but_still_others(cluster):
    cluster.add_nodes(1, 8, labels=described(product="L4-SHARED", count=1, replicas=8))
    cluster.kubelets.rejecting.add("n0")
    greedy = [cluster.submit(f"two-{n}", 2, labels=SHARING) for n in range(3)]
    cluster.serve()

    eventually(lambda: all(pod.read()["status"]["phase"] == "Failed" for pod in greedy))
    cluster.warns("n0 rejected a pod that asked for several replicas")
    cluster.kubelets.rejecting.clear()

    again = cluster.submit("again", 2, labels=SHARING).waits("Unschedulable")
    again.is_told("Advice", "some device plugins reject a pod that asks for more than one")
    cluster.submit("one", 1, labels=SHARING).runs()


@pytest.mark.slow
def test_under_gkes_time_sharing_a_pod_gets_one_replica_at_most(cluster):
    labels = {
        "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing",
        "cloud.google.com/gke-max-shared-clients-per-gpu": "4",
    }
    cluster.add_nodes(1, 4, labels=labels).serve()

    cluster.submit("two", 2, labels=SHARING).waits("Unschedulable")
    cluster.submit("one", 1, labels=SHARING).runs()
