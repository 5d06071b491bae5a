"""The gangs and topologies that are declared for other schedulers hold on a real control plane."""

import pytest

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.operators import LWS, LeaderWorkerSet

RACK = "example.com/rack"
KAI = "scheduling.run.ai/v2alpha2/podgroups"
VOLCANO = "scheduling.volcano.sh/v1beta1/podgroups"


@pytest.mark.slow
def test_pod_groups_of_kai_and_volcano_keep_to_their_required_domain(cluster):
    for rack in "pqrq":
        cluster.add_nodes(1, 4, labels={RACK: rack})
    kai = {"topologyConstraint": {"requiredTopologyLevel": RACK}}
    volcano = {"networkTopology": {"mode": "hard", "highestTierName": "rack"}}
    cluster.custom(KAI, "PodGroup", "kai", {"minMember": 2} | kai)
    cluster.custom(VOLCANO, "PodGroup", "volcano", {"minMember": 2} | volcano)
    cluster.set_policy(kubernetes={"topology": {"rack": RACK}}).serve()

    def pair(key, name):
        return [cluster.submit(f"{name}-{n}", 4, annotations={key: name}) for n in range(2)]

    first = [pod.runs() for pod in pair("pod-group-name", "kai")]
    second = pair("scheduling.k8s.io/group-name", "volcano")

    assert {pod.node for pod in first} == {"n1", "n3"}
    second[0].waits("Unschedulable", "rack")
    [pod.delete() for pod in first]
    assert {pod.runs().node for pod in second} == {"n1", "n3"}


@pytest.mark.slow
def test_kais_subgroups_and_batch_min_member_start_whole(cluster):
    subgroups = [{"name": name, "minMember": 2} for name in ("one", "two")]
    cluster.custom(KAI, "PodGroup", "g", {"minSubGroup": 1, "subGroups": subgroups})
    cluster.add_nodes(1, 3).serve()

    def member(subgroup, index):
        labels = {"kai.scheduler/subgroup-name": subgroup}
        return cluster.submit(
            f"{subgroup}-{index}", labels=labels, annotations={"pod-group-name": "g"}
        )

    first = member("one", 0).waits("WaitingForGang", "all 2 of its pods")
    member("one", 1).runs()
    first.runs().is_told("Advice", "the first so many subgroups")
    for pod in [member("two", index) for index in range(2)]:
        pod.waits("Unschedulable", "needs 2 GPUs")

    body = manifests.job("batch", 3, labels={"app": "batch"})
    body["metadata"]["annotations"] = {"kai.scheduler/batch-min-member": "3"}
    cluster.create("jobs", body)
    for pod in cluster.pods(3, app="batch"):
        pod.waits("Unschedulable", "needs 3 GPUs")


def affinity_for(key, group):
    """This is the affinity that LeaderWorkerSet's webhook gives a leader."""

    def term(*checks):
        expressions = [{"key": f"{LWS}/group-key", **check} for check in checks]
        return {"topologyKey": RACK, "labelSelector": {"matchExpressions": expressions}}

    own = term({"operator": "In", "values": [group]})
    others = term({"operator": "Exists"}, {"operator": "NotIn", "values": [group]})
    apart = manifests.required("podAntiAffinity", others) if key == "exclusive-topology" else {}
    return manifests.required("podAffinity", own) | apart


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "leaders_gpus"),
    [("exclusive-topology", 0), ("exclusive-topology", 4), ("share-topology", 4)],
)
def test_leader_goes_where_its_workers_can_follow(cluster, key, leaders_gpus):
    for rack in "pqrqq":
        cluster.add_nodes(1, 4, labels={RACK: rack})
    served = LeaderWorkerSet(cluster, "llm", size=3, topology={key: RACK}, gpus=4)
    cluster.serve()

    def lead(group):
        affinity = affinity_for(key, f"llm-{group}")
        return served.make("leader", group, gpus=leaders_gpus, affinity=affinity)[0]

    assert lead(0).runs().node in ("n1", "n3", "n4")
    lead(1).waits("Unschedulable")
    for worker in served.make("worker", nodeSelector={RACK: "q"}):
        worker.runs()


@pytest.mark.slow
def test_pod_of_an_unknown_kind_is_warned_that_it_is_in_no_gang(cluster):
    owner = cluster.custom("example.com/v1/trainings", "Training", "t", {})
    cluster.add_nodes(1).serve()

    pod = cluster.submit("worker", owner=owner).runs()

    pod.is_told("Advice", "does not know the kind 'Training'")
