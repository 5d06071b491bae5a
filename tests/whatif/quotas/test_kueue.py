"""These tests convert Kueue's queues and cohorts."""

import json

from tests.audit.dumps import as_yaml
from tests.whatif.quotas.manifests import (
    KUEUE,
    cluster_queue,
    converted,
    kueue,
    priority_class,
    thing,
)


def test_kueue(file):
    policy, said = converted(file(as_yaml(*kueue())))

    assert policy["teams"] == {
        "all": {"guarantee": 20, "limit": 20, "lending_limit": 0, "cpu_limit": 36},
        "ads": {
            "parent": "all",
            "guarantee": 8,
            "limit": 12,
            "lending_limit": 2,
            "namespaces": ["ads-prod"],
            "queues": ["ads-prod/main"],
        },
        "lab": {"parent": "all", "guarantee": 8, "weight": 0.5},
        "alone": {"guarantee": 4, "limit": 4, "lending_limit": 0, "cpu_limit": 9},
    }
    for lost in ("guarantee of cpu", "spec.preemption (ads)", "by flavor", "who may use a queue"):
        assert lost in said


def test_kueues_flavors_become_models(file):
    flavors = [
        thing(KUEUE, "ResourceFlavor", name, nodeLabels={"nvidia.com/gpu.product": model})
        for name, model in (("big", "H100"), ("small", "T4"))
    ]

    teams = converted(file(json.dumps({"apiVersion": "v1", "items": kueue() + flavors})))[0][
        "teams"
    ]

    assert teams["all"]["guarantee"] == {"H100": 16, "T4": 4}
    assert (teams["ads"]["guarantee"], teams["ads"]["limit"]) == (
        {"H100": 8},
        {"H100": 12, "T4": 0},
    )
    assert teams["alone"]["limit"] == {"H100": 0, "T4": 4}


def test_slices_cpus_and_memory_become_limits(file):
    quotas = {"nvidia.com/mig-1g.5gb": 14, "cpu": "2500m", "memory": "36Gi"}
    queues = [
        cluster_queue("slices", quotas, borrowing=0, cohort="all"),
        cluster_queue("a30", {"nvidia.com/mig-1g.6gb": 8, "cpu": 1, "memory": "1Mi"}, cohort="all"),
        cluster_queue("replicas", {"nvidia.com/gpu.shared": 8}),
    ]

    policy, said = converted(file(as_yaml(*queues)))

    teams = policy["teams"]
    assert teams["slices"] == {
        "parent": "all",
        "guarantee": 1.988,
        "limit": 1.988,
        "mig_limit": {"1g.5gb": 14},
        "cpu_limit": 2.5,
        "memory_limit": "36G",
    }
    assert teams["a30"] == {"parent": "all", "guarantee": 2}
    assert teams["all"]["mig_limit"] == {"1g.5gb": 14, "1g.6gb": 8}
    assert (teams["all"]["cpu_limit"], teams["all"]["memory_limit"]) == (3.5, "36865M")
    assert "limit" not in teams["replicas"]
    assert "gpu.shared, and with it the limit" in said


def test_workload_priority_classes_become_tiers_that_protect_nobody(file):
    values = {"low": -5, "critical": 900, "high": 10, "also-high": 10, "plain": 0}
    classes = [priority_class(*each) for each in values.items()]

    tiers = converted(file(as_yaml(*kueue(), *classes)))[0]["tiers"]

    assert list(tiers.items()) == [
        ("critical", {"teams": [], "serve_past_cap": True}),
        ("kueue-critical", {"priority_classes": ["critical"]}),
        ("also-high", {"priority_classes": ["also-high", "high"]}),
        ("standard", {"priority_classes": ["plain"]}),
        ("low", {"priority_classes": ["low"]}),
    ]


def test_a_local_queue_gives_no_right_that_the_selector_withholds(file):
    by_name = {"matchLabels": {"kubernetes.io/metadata.name": "ads"}}
    by_label = {"matchExpressions": [{"key": "unit", "operator": "In", "values": ["lab"]}]}
    objects = [
        cluster_queue("named", {"nvidia.com/gpu": 8}, namespaceSelector=by_name),
        cluster_queue("labelled", {"nvidia.com/gpu": 8}, namespaceSelector=by_label),
        *(
            thing(KUEUE, "LocalQueue", target, namespace, clusterQueue=target)
            for target in ("named", "labelled")
            for namespace in ("ads", "vision", "unlisted")
        ),
        *(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
            for metadata in ({"name": "ads"}, {"name": "vision", "labels": {"unit": "lab"}})
        ),
    ]

    policy, said = converted(file(as_yaml(*objects)))

    named, labelled = policy["teams"]["named"], policy["teams"]["labelled"]
    assert (named["namespaces"], named["queues"]) == (["ads"], ["ads/named"])
    assert labelled["namespaces"] == ["unlisted", "vision"]
    assert "shuts out (unlisted/named, vision/named, ads/labelled)" in said
    assert "or it is let in (unlisted/labelled)" in said


def test_it_is_said_that_giveway_preempts_where_kueue_did_not(file):
    def said(rule):
        queue = cluster_queue("q", {"nvidia.com/gpu": 8}, preemption={"withinClusterQueue": rule})
        return converted(file(as_yaml(queue)))[1]

    assert "preemption: {enabled: false}" in said("Never")
    assert "preemption: {enabled: false}" not in said("LowerPriority")
