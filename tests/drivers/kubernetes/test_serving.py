"""A Deployment's replicas are spread, run past the cap, and give back what they have borrowed."""

from collections import Counter

import pytest

from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.manifests import replicated
from tests.support import eventually

STATUS_TAINT = "status-taint.cluster-autoscaler.kubernetes.io/giveway-kept"


def deploy(cluster, replicas, **fields):
    cluster.create("deployments", replicated("api", replicas, **fields))
    return [pod.runs() for pod in cluster.pods(replicas, app="api")]


def test_replicas_are_spread_and_those_past_the_cap_borrow(cluster):
    tiers = {"critical": {"serve_past_cap": True}}
    cluster.add_nodes(4).set_policy({"a": {"protected": 2}}, tiers=tiers).serve()

    replicas = deploy(cluster, 8, tier="critical")

    assert Counter(pod.node for pod in replicas) == {"n0": 2, "n1": 2, "n2": 2, "n3": 2}
    assert sum(bool(pod.record.get("protected")) for pod in replicas) == 2


@pytest.mark.slow
def test_replicas_are_packed_if_the_policy_says_so(cluster):
    cluster.add_nodes(4).set_policy(kubernetes={"spread_replicas": False}).serve()

    assert len({pod.node for pod in deploy(cluster, 4)}) == 1


def test_borrowing_replicas_give_way_to_a_guarantee_within_their_budget(cluster):
    cluster.add_nodes(1).set_policy({"b": {"guarantee": 8}}, {"grace": 0}).serve()
    replicas = deploy(cluster, 4, gpus=2)
    budget(cluster, 1, app="api")

    cluster.submit("first", 2, team="b").runs()
    second = cluster.submit("second", 2, team="b").waits("Unschedulable", "budget")
    cluster.settle()

    assert not second.node
    assert sum(bool(pod.is_untouched) for pod in replicas) == 3


@pytest.mark.slow
def test_a_kept_node_has_a_status_taint_that_does_not_keep_us_off(cluster):
    cluster.add_nodes(1).serve("--status-taint")
    low = cluster.submit("low", 8, "experiment").runs()
    cluster.submit("rival", 8, schedulerName="other")
    cluster.kubelets.lingering.add("low")

    urgent = cluster.submit("urgent", 8, "critical")
    low.is_terminating()
    assert [taint["key"] for taint in cluster.node("n0")["spec"]["taints"]] == [STATUS_TAINT]

    cluster.kubelets.let_go("low")
    urgent.runs()
    eventually(lambda: not cluster.node("n0")["spec"].get("taints"))
