"""What is declared for another scheduler is honoured, refused or warned of, and never dropped."""

import msgspec
import pytest

from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects import pod_groups
from giveway._kube.objects.core import Pod
from giveway._kube.translate.gpu_request import topology_of
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.workloads import find
from giveway._policy.schema import Policy

MEMBERSHIP = {
    pod_groups.KAI: ({"pod-group-name": "g"}, {}),
    pod_groups.VOLCANO: ({"scheduling.k8s.io/group-name": "g"}, {}),
    pod_groups.NATIVE: ({}, {"schedulingGroup": {"podGroupName": "g"}}),
}
IN_A_ZONE = {"topologyConstraint": {"requiredTopologyLevel": "zone"}}
NUMBERED = {"networkTopology": {"highestTierAllowed": 1}}
SUBGROUP = "kai.scheduler/subgroup-name"
SLICES = "kueue.x-k8s.io/podset-slice-required-topology"
GPU = "nvidia.com/gpu"


def workload(kind, spec, keys=None):
    cache = InformerCache(None, find.KINDS)
    group = {"metadata": {"name": "g", "namespace": "a"}, "spec": spec}
    cache.store(kind, msgspec.convert(group, kind.type), gone=False)
    labels, pod_spec = MEMBERSHIP[kind]
    metadata = {"name": "p", "namespace": "a", "labels": labels | (keys or {})}
    pod_spec = pod_spec | {"containers": [{"name": "c", "resources": {"requests": {GPU: "2"}}}]}
    pod = msgspec.convert({"metadata": metadata, "spec": pod_spec}, Pod)
    found = find.workload_of(pod, Lister(cache))
    return found, topology_of(found.keys | pod.metadata.keys, Policy())


def test_native_pod_groups_topology_is_required():
    spec = {
        "schedulingPolicy": {"gang": {"minCount": 2}},
        "schedulingConstraints": {"topology": [{"key": "zone"}]},
    }

    found, topology = workload(pod_groups.NATIVE, spec)

    assert (found.gang.size, topology.required, found.warnings) == (2, "zone", ())


def test_volcanos_soft_topology_is_only_preferred():
    spec = {"minMember": 2, "networkTopology": {"mode": "soft", "highestTierName": "zone"}}

    _, topology = workload(pod_groups.VOLCANO, spec)

    assert (topology.required, topology.preferred) == (None, ("zone",))


@pytest.mark.parametrize(
    ("kind", "spec", "keys", "saying"),
    [
        (pod_groups.VOLCANO, NUMBERED, {}, "a number and no name"),
        (pod_groups.VOLCANO, {}, {"volcano.sh/network-topology-highest-tier": "1"}, "a number"),
        (pod_groups.VOLCANO, {"subGroupPolicy": [NUMBERED]}, {}, "a part of a gang"),
        (pod_groups.KAI, {"subGroups": [{"name": "s", **IN_A_ZONE}]}, {}, "a part of a gang"),
        (pod_groups.KAI, {}, {SLICES: "x"}, "a part"),
        (pod_groups.KAI, {}, {f"{SLICES}-constraints": '[{"topology": "x"}]'}, "a part"),
        (pod_groups.KAI, IN_A_ZONE, {"kai.scheduler/topology-required-placement": "x"}, "second"),
    ],
)
def test_requirement_that_cannot_be_kept_is_refused_until_the_user_chooses(
    kind, spec, keys, saying
):
    spec = {"minMember": 2} | spec
    with pytest.raises(NotSchedulable, match=saying):
        workload(kind, spec, keys)

    found, topology = workload(kind, spec, keys | {"giveway.dev/topology-required": "hall"})

    assert topology.required == "hall"
    assert any(saying in warning for warning in found.warnings)


def test_topology_of_pods_that_are_no_gang_is_warned_of():
    found, _ = workload(pod_groups.KAI, {"minMember": 1} | IN_A_ZONE)

    assert "is in no gang" in found.warnings[0]


def test_nested_subgroups_make_one_gang_for_each_replica_beyond_the_minimum():
    subgroups = []
    for replica in ("r1", "r2", "r3"):
        subgroups += [
            {"name": replica},
            {"name": f"{replica}-leader", "parent": replica, "minMember": 1},
            {"name": f"{replica}-workers", "parent": replica, "minMember": 3},
        ]

    def gang(subgroup, **spec):
        spec["subGroups"] = subgroups
        found = workload(pod_groups.KAI, spec, {SUBGROUP: subgroup})[0].gang
        return found.id, found.size

    assert gang("r2-leader", minSubGroup=2) == ("a/podgroup/g", 8)
    assert gang("r3-workers", minSubGroup=2) == ("a/podgroup/g/r3", 4)
    assert gang("r3-workers") == ("a/podgroup/g", 12)
    with pytest.raises(NotSchedulable, match="no subgroups of its own"):
        gang("r1")


def test_subgroups_that_are_no_tree_are_refused():
    looped = [{"name": "s"}, {"name": "s", "parent": "s"}]

    with pytest.raises(NotSchedulable, match="distinct names"):
        workload(pod_groups.KAI, {"subGroups": looped}, {SUBGROUP: "s"})


@pytest.mark.parametrize(
    ("spec", "keys", "saying"),
    [
        ({"minResources": {GPU: "5"}}, {}, "minResources is not read, so room is found only for"),
        ({"minMember": 1, "minResources": {GPU: 4}}, {}, "only for the one pod"),
        ({"minResources": {"cpu": "lots"}}, {}, "minResources is not read"),
        ({"minTaskMember": {"ps": 1}}, {}, "minTaskMember is not read"),
        ({"priorityClassName": "high"}, {}, "class 'high' is not read"),
        ({"preemptibility": "non-preemptible"}, {}, "preemptibility is not read"),
        ({}, {"kai.scheduler/preemptibility": "non-preemptible"}, "Set giveway.dev/tier"),
        ({}, {"priorityClassName": "build"}, "Set giveway.dev/tier"),
        ({}, {"volcano.sh/preemptable": "False"}, "Set giveway.dev/tier"),
        ({}, {"kai.scheduler/node-pool": "east"}, "nodeSelector"),
        ({}, {"kueue.x-k8s.io/max-exec-time-seconds": "60"}, "Set giveway.dev/time-limit"),
        ({}, {"kueue.x-k8s.io/job-min-parallelism": "2"}, "Set giveway.dev/gang-size"),
    ],
)
def test_what_is_not_read_is_warned_of(spec, keys, saying):
    found, _ = workload(pod_groups.VOLCANO, {"minMember": 2} | spec, keys)

    [warning] = found.warnings
    assert saying in warning


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        ({"minResources": {GPU: "4", f"requests.{GPU}": "4", "pods": "2", "count/pods": "2"}}, {}),
        ({}, {"volcano.sh/preemptable": "true", "kai.scheduler/preemptibility": "preemptible"}),
        ({"priorityClassName": "high"}, {"priorityClassName": "x", "giveway.dev/tier": "critical"}),
    ],
)
def test_what_holds_anyway_or_has_been_replaced_is_not_warned_of(spec, keys):
    assert workload(pod_groups.VOLCANO, {"minMember": 2} | spec, keys)[0].warnings == ()


@pytest.mark.parametrize(
    "key", ["scheduling.volcano.sh/group-min-member", "kai.scheduler/batch-min-member"]
)
def test_minimum_of_no_pods_is_no_gang(key):
    assert workload(pod_groups.VOLCANO, {}, {key: "0"})[0].gang is None


def test_volcanos_mode_is_read_in_any_case():
    keys = {"network-topology-highest-tier": "1", "network-topology-mode": "Soft"}
    keys = {f"volcano.sh/{key}": value for key, value in keys.items()}

    found, _ = workload(pod_groups.VOLCANO, {"minMember": 2}, keys)

    assert "It is ignored" in found.warnings[0]
