"""Giveway shares a cluster with kube-scheduler, autoscalers and kubelets that reject pods."""

import pytest

from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.devices import claiming
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.support import eventually

OTHER = {"schedulerName": "default-scheduler"}
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
NO_SCALE_DOWN = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


@pytest.mark.slow
@pytest.mark.usefixtures("kube_scheduler")
def test_kube_scheduler_does_not_preempt_what_we_protect(cluster):
    cluster.create("priorityclasses", {"metadata": {"name": "high"}, "value": 100_000}, team=None)
    cluster.add_nodes(1).serve()
    protected = cluster.submit("protected", 4, priorityClassName="giveway-critical").runs()
    ordinary = cluster.submit("ordinary", 4, priorityClassName="giveway-standard").runs()

    cluster.submit("first", 4, priorityClassName="high", **OTHER).runs()
    cluster.submit("second", 4, priorityClassName="high", **OTHER).waits("Unschedulable")

    ordinary.goes()
    assert protected.record["protected"]
    assert protected.is_untouched


@pytest.mark.usefixtures("kube_scheduler")
def test_freed_gpus_are_fenced_off_from_kube_schedulers_waiting_pods(cluster):
    cluster.add_nodes(2).serve()
    low = [cluster.submit(f"low-{n}", 8, "experiment").runs() for n in range(2)]
    rivals = [cluster.submit(f"rival-{n}", 4, **OTHER).waits("Unschedulable") for n in range(4)]

    urgent = cluster.submit("urgent", 8, "critical").runs()

    assert sum(bool(pod.read()) for pod in low) == 1
    assert not any(rival.node for rival in rivals)
    eventually(lambda: not cluster.node(urgent.node)["spec"].get("taints"))


@pytest.mark.slow
@pytest.mark.usefixtures("kube_scheduler")
def test_node_that_kube_scheduler_has_cleared_is_not_refilled(cluster):
    cluster.create("priorityclasses", {"metadata": {"name": "above"}, "value": 1000}, team=None)
    cluster.add_nodes(1).serve()
    quick, slow = (cluster.submit(name, 4, **OTHER).runs() for name in ("quick", "slow"))
    ours = cluster.submit("ours", 4).waits("Unschedulable")
    cluster.kubelets.lingering |= {"quick", "slow"}
    theirs = cluster.submit("theirs", 8, priorityClassName="above", **OTHER)
    eventually(lambda: theirs.read()["status"].get("nominatedNodeName"))

    cluster.kubelets.let_go("quick")
    quick.goes()
    cluster.settle()

    assert ours.node is None
    cluster.kubelets.let_go(slow.name)
    theirs.runs().delete()
    ours.runs()


@pytest.mark.slow
def test_nomination_holds_only_its_own_room_and_only_while_it_stands(cluster):
    cluster.add_nodes(1).serve()
    theirs = cluster.submit("theirs", 6, schedulerName="other")
    cluster.api.patch(f"{theirs.path}/status", {"status": {"nominatedNodeName": "n0"}})

    cluster.submit("small", 2).runs()
    ours = cluster.submit("ours", 2).waits("Unschedulable")
    cluster.api.patch(f"{theirs.path}/status", {"status": {"nominatedNodeName": None}})

    ours.runs()


@pytest.mark.slow
def test_losing_the_freed_gpus_starts_no_eviction_loop(own_cluster):
    cluster = own_cluster.add_nodes(3)
    cluster.plane.install_chart(markNodes=False)
    cluster.plane.start_kube_scheduler()
    scheduler = cluster.serve()
    low = [
        cluster.submit(f"low-{n}-{m}", 4, "experiment").runs() for n in range(3) for m in range(2)
    ]
    for number in range(6):
        cluster.submit(f"rival-{number}", 4, **OTHER).waits("Unschedulable")
    cluster.kubelets.lingering |= {pod.name for pod in low}
    urgent = cluster.submit("urgent", 8, "critical").waits("WaitingForVictims")

    def evicted():
        return [
            p
            for p in low
            if "deletionTimestamp" in (p.read() or {"metadata": ["deletionTimestamp"]})["metadata"]
        ]

    eventually(lambda: len(evicted()) == 2)
    cluster.kubelets.let_go(evicted()[0].name)

    urgent.waits("Unschedulable", "preempts nobody for")
    cluster.settle()
    assert len(evicted()) == 2
    assert "cannot mark node" in scheduler.log
    cluster.expects_refusals = True


@pytest.mark.slow
def test_protected_pods_and_gangs_are_marked_against_scale_down(cluster):
    cluster.add_nodes(1).serve()

    protected = cluster.submit("protected", 1, "critical")
    members = [cluster.submit(f"m{n}", labels=gang("g", 2)) for n in range(2)]
    ordinary = cluster.submit("ordinary")

    for pod in (protected, *members):
        assert pod.runs().annotations[SAFE_TO_EVICT] == "false"
        assert pod.annotations[DO_NOT_DISRUPT] == "true"
    assert SAFE_TO_EVICT not in ordinary.runs().annotations


@pytest.mark.slow
def test_node_is_marked_for_as_long_as_it_is_reserved(cluster):
    cluster.add_nodes(1).serve()
    cluster.api.patch(
        path_of("nodes", name="n0"), {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}
    )
    cluster.submit("low", 8).runs()
    cluster.kubelets.lingering.add("low")

    def marks():
        return cluster.node("n0")["metadata"]["annotations"]

    urgent = cluster.submit("urgent", 8, "critical")
    eventually(lambda: marks().get(NO_SCALE_DOWN) == "true")
    cluster.schedulers[0].kill()
    cluster.kubelets.let_go("low")
    cluster.restart()
    urgent.runs()

    eventually(lambda: NO_SCALE_DOWN not in marks())
    assert marks()[DO_NOT_DISRUPT] == "true"


@pytest.mark.slow
def test_node_whose_kubelet_keeps_rejecting_pods_is_set_aside(cluster):
    cluster.add_nodes(1).serve()
    cluster.kubelets.rejecting.add("n0")

    cluster.create("deployments", replicated("api"))

    eventually(
        lambda: any("n0 is set aside" in p for p in (cluster.status() or {}).get("problems", ()))
    )
    [pod] = cluster.pods(1, app="api")
    pod.waits("Unschedulable", "its kubelet keeps rejecting pods")
    cluster.add_nodes(1)
    pod.runs(on="n1")


def test_admission_policies_require_giveway_where_asked(own_cluster):
    cluster = own_cluster
    cluster.plane.install_chart(requireInNamespaces=[cluster.namespace("strict")])

    def refusal(**fields):
        try:
            cluster.api.delete(cluster.submit("p", **fields).path, gracePeriodSeconds=0)
        except Refused as refused:
            return str(refused)

    assert "needs schedulerName: giveway" in eventually(lambda: refusal(team="strict", **OTHER))
    assert "no nodeName" in refusal(team="strict", nodeName="n0")
    assert "PriorityClass needs" in refusal(priorityClassName="giveway-critical", **OTHER)
    assert "a GPU pod" in refusal(team="strict", gpus=0, annotations={"gpu-memory": "1"}, **OTHER)
    assert refusal(team="strict") is None
    assert refusal(team="strict", gpus=0, **OTHER) is None
    assert refusal(team="free", **OTHER) is None
    for claims in (claiming("template"), claiming(named=["claim"])):
        assert "with resourceClaims" in refusal(team="strict", **claims, **OTHER)
        assert "no nodeName" in refusal(team="strict", nodeName="n0", **claims)
        assert refusal(team="strict", **claims) is None
        assert refusal(team="free", **claims, **OTHER) is None
    by_class = {"deviceclass.resource.kubernetes.io/gpu.nvidia.com": "1"}
    assert "needs schedulerName" in refusal(team="strict", gpus=0, asks=by_class, **OTHER)
