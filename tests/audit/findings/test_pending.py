"""These tests check the waste that pending jobs reveal."""

import pytest

from tests.audit.dumps import TIME_SLICED, found_in, quota
from tests.drivers.kubernetes.harness.manifests import gang, job


def test_gpus_that_lack_cpus_beside_them_are_stranded(dump):
    dump.node("a-1").pod("hog", 0, "a-1", asks={"cpu": "63"}).pod("waits", 2, asks={"cpu": "8"})

    [found] = dump.audit()["findings"]

    assert (found["kind"], found["gpus"], "too little cpu" in found["evidence"]) == (
        "fragmented",
        2,
        True,
    )


def test_nothing_is_fragmented_where_packing_could_not_help(dump):
    dump.node("a-1").node("a-2", 4).node("a-3", 4)
    dump.pod("w0", 8, "?a", labels=gang("g", 2)).pod("w1", 8, "?a", labels=gang("g", 2))
    dump.node("b-1").pod("fills", 8, "b-1", [90] * 8).pod("waits", 8, "?b")
    for name in ("b-2", "b-3"):
        dump.node(name, 4, {"nvidia.com/gpu.product": "Tesla-T4"})
        dump.node(f"{name}-sliced", 4, TIME_SLICED)

    assert dump.audit()["findings"] == []


def test_a_queue_of_kueues_waits_while_another_is_idle(dump):
    dump.node("a-1").pod("held", 6, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    flavors = [
        [{"resources": [{"name": "nvidia.com/gpu", key: n}]}]
        for key, n in (("nominalQuota", 5), ("total", "1"))
    ]
    body = {
        "spec": {"resourceGroups": [{"flavors": flavors[0]}]},
        "status": {"flavorsUsage": flavors[1]},
    }
    dump.add("ClusterQueue", body | {"metadata": {"name": "maps"}}, "kueue.x-k8s.io/v1beta1")

    assert found_in(dump.audit()) == {"a/held": ("idle-quota", 4)}


@pytest.mark.parametrize(("labels", "lent"), [({}, 4), (gang("g", 20), None)])
def test_a_sweep_could_use_idle_quota_that_is_too_little_for_a_gang(dump, labels, lent):
    dump.node("a-1", 4)
    for team, has in (("a", 0), ("b", 4)):
        dump.add("ResourceQuota", quota(team, has, 0))
    sweep = job("sweep", 20, labels=labels)
    sweep["metadata"]["namespace"] = "a"
    dump.add("Job", sweep, "batch/v1")

    assert found_in(dump.audit()) == ({"a/job/sweep": ("idle-quota", lent)} if lent else {})


@pytest.mark.parametrize(
    ("taint", "model", "advice"),
    [
        ("node.kubernetes.io/disk-pressure", "H100", None),
        ("ToBeDeletedByClusterAutoscaler", "H100", None),
        ("launch", "T4", None),
        ("launch", "H100", "Open the pool"),
        ("node.kubernetes.io/unschedulable", "H100", "Uncordon the nodes"),
    ],
)
def test_a_pool_is_reserved_only_if_it_is_well_and_of_the_right_model(dump, taint, model, advice):
    dump.node("a-1", taints=[{"key": taint, "effect": "NoSchedule"}])
    dump.pod("waits", 8, labels={"giveway.dev/gpu-model": model})

    said = [each["mend"].startswith(advice or "") for each in dump.audit()["findings"]]

    assert said == ([True] if advice else [])


@pytest.mark.parametrize(("hog", "is_found"), [("critical", False), ("experiment", True)])
def test_a_job_is_behind_others_only_if_their_going_frees_its_cpus_too(dump, hog, is_found):
    dump.node("a-1").pod("sweep", 4, "a-1", tier="experiment")
    dump.pod("hog", 4, "a-1", tier=hog, asks={"cpu": "60"})
    dump.pod("urgent", 4, tier="critical", asks={"cpu": "32"})

    assert found_in(dump.audit()) == ({"a/urgent": ("inverted", 4)} if is_found else {})
