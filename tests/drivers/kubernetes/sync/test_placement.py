"""A pod is bound to a node that fits it, or is told why none does."""

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.drivers.kubernetes.harness.manifests import (
    HOSTNAME,
    ZONE,
    container,
    gang,
    required,
    term,
)
from tests.support import eventually

OTHER = {"schedulerName": "default-scheduler"}


def test_pod_is_bound_with_its_decision_on_record(cluster):
    cluster.add_nodes(1).set_policy({"a": {"guarantee": 4}}).serve()

    pod = cluster.submit("train", 2).runs(on="n0")

    assert (pod.record["traits"]["team"], pod.record["traits"]["tier"]) == ("a", "standard")
    assert pod.is_told("Scheduled") == [
        "Bound to n0: within the guarantee of team a. "
        "It has no controller, so it would not come back from a preemption."
    ]


def test_only_our_ungated_pods_are_touched(cluster):
    cluster.add_nodes(1).serve()
    others = cluster.submit("others", **OTHER)
    gated = cluster.submit("gated", schedulingGates=[{"name": "example.com/hold"}])
    cluster.settle()
    assert (others.node, others.condition(), gated.node) == (None, {}, None)

    cluster.api.patch(gated.path, {"spec": {"schedulingGates": []}})

    gated.runs()


def test_containers_add_up_and_an_init_container_does_not(cluster):
    cluster.add_nodes(1).set_policy({"a": {"limit": 1}}).serve()
    two = [container("one", gpus=1), container("two", gpus=1)]

    pod = cluster.submit("pair", containers=two, initContainers=[container("setup")])

    pod.waits("HeldByPolicy", "needs 2 GPUs, and team a is limited to 1 GPU")
    cluster.submit("single", initContainers=[container("setup", gpus=1)]).runs()


def test_other_schedulers_pod_counts_and_is_never_evicted(cluster):
    cluster.add_nodes(2).set_policy({"a": {"limit": 8}}).serve()
    foreign = cluster.submit("foreign", 8, nodeName="n0", **OTHER)

    cluster.submit("same-team", 1).waits("HeldByPolicy", "uses 8 of its limit of 8")
    cluster.submit("first", 8, "critical", team="b").runs(on="n1")
    cluster.submit("second", 8, "critical", team="b").waits("Unschedulable")

    assert foreign.is_untouched


def test_teams_use_follows_its_pods(cluster):
    cluster.add_nodes(1).set_policy({"a": {"limit": 5}}).serve()

    first = cluster.submit("a", 3).runs()
    eventually(lambda: cluster.team("a").get("used") == 3)
    first.ends()
    eventually(lambda: cluster.team("a")["used"] == 0)
    first.delete().goes()
    cluster.submit("a2", 5).runs()

    eventually(lambda: cluster.team("a")["used"] == 5)


def test_pod_that_fits_no_node_says_what_rules_each_out(cluster):
    taint = {"key": "reserved", "effect": "NoSchedule"}
    cluster.add_nodes(2, taints=[taint]).add_nodes(1, unschedulable=True).add_nodes(1, gpus=2)
    cluster.serve()

    pod = cluster.submit("big", 4).waits("Unschedulable", "2 nodes: taint reserved")

    assert "1 node: taint node.kubernetes.io/unschedulable" in pod.condition()["message"]
    assert f"1 node: not enough {GPU}" in pod.condition()["message"]
    cluster.change_node("n2", unschedulable=False)
    pod.runs(on="n2")


@pytest.mark.slow
def test_nodes_come_shrink_and_go(cluster):
    cluster.add_nodes(1, gpus=2).serve()
    first = cluster.submit("first").runs(on="n0")
    cluster.api.patch(path_of("nodes", name="n0/status"), {"status": {"allocatable": {GPU: "1"}}})
    eventually(lambda: cluster.status() and cluster.status()["models"][0]["failed"])
    second = cluster.submit("second").waits("Unschedulable")

    cluster.api.delete(path_of("nodes", name="n0"))
    cluster.add_nodes(1, gpus=1)

    second.runs(on="n1")
    first.delete().goes()
    eventually(lambda: cluster.status()["server"]["nodes"] == 1)


@pytest.mark.slow
def test_preferences_outweigh_packing(cluster):
    cluster.add_nodes(1, taints=[{"key": "going", "effect": "PreferNoSchedule"}])
    cluster.add_nodes(1).add_nodes(1, labels={"disk": "fast"}).serve()
    cluster.submit("resident", nodeName="n0", **OTHER)
    fast = {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}
    apart = {"weight": 1, "podAffinityTerm": term(app="x")}

    def prefer(kind, preference):
        return {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}

    likes_fast = prefer("nodeAffinity", {"weight": 1, "preference": fast})
    cluster.submit("x1", labels={"app": "x"}, affinity=likes_fast).runs(on="n2")
    cluster.submit("x2", affinity=prefer("podAntiAffinity", apart)).runs(on="n1")


@pytest.mark.slow
def test_gang_that_keeps_together_finds_the_zone_that_holds_it(cluster):
    cluster.add_nodes(2, 4, labels={ZONE: "small"}).add_nodes(3, 4, labels={ZONE: "large"}).serve()
    rules = required("podAffinity", term(ZONE, app="x")) | required(
        "podAntiAffinity", term(app="x")
    )
    cluster.submit("lure", 2, nodeName="n0", **OTHER)

    pods = [
        cluster.submit(f"x{n}", 1, labels=gang("x", 3) | {"app": "x"}, affinity=rules)
        for n in range(3)
    ]

    assert sorted(pod.runs().node for pod in pods) == ["n2", "n3", "n4"]


@pytest.mark.slow
def test_burst_of_pods_is_spread(cluster):
    cluster.add_nodes(3)
    rule = term(HOSTNAME, app="x") | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    pods = [
        cluster.submit(f"x{n}", labels={"app": "x"}, topologySpreadConstraints=[rule])
        for n in range(6)
    ]

    cluster.serve()

    assert sorted(pod.runs().node for pod in pods) == ["n0", "n0", "n1", "n1", "n2", "n2"]


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"volumes": [{"name": "d", "gcePersistentDisk": {"pdName": "d"}}]}, "inline disk"),
    ],
)
def test_what_is_not_supported_is_said_and_not_ignored(cluster, fields, saying):
    cluster.add_nodes(1).serve()

    pod = cluster.submit("odd", **fields).waits("Unsupported", saying)

    pod.is_told("FailedScheduling", saying)
