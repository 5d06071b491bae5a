"""These helpers build other schedulers' queues, and convert them to a policy."""

from ruamel.yaml import YAML

from giveway import whatif

GPU = "nvidia.com/gpu"
KUEUE = "kueue.x-k8s.io/v1beta2"


def thing(version, kind, name, namespace=None, **spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def groups(**by_flavor):
    flavors = [
        {"name": name, "resources": [{"name": GPU, **own}, {"name": "cpu", "nominalQuota": 9}]}
        for name, own in by_flavor.items()
    ]
    return [{"flavors": flavors}]


def cluster_queue(name, quotas, borrowing=None, **spec):
    resources = [
        {"name": resource, "nominalQuota": amount, "borrowingLimit": borrowing}
        for resource, amount in quotas.items()
    ]
    flavors = [{"name": "any", "resources": resources}]
    return thing(KUEUE, "ClusterQueue", name, resourceGroups=[{"flavors": flavors}], **spec)


def priority_class(name, value):
    return thing(KUEUE, "WorkloadPriorityClass", name) | {"value": value}


def converted(*files, **options):
    text = whatif.policy_from(files, **options)
    comments = " ".join(line[2:] for line in text.splitlines() if line.startswith("#"))
    return YAML(typ="safe").load(text), comments


def kueue():
    big = {"nominalQuota": 8, "borrowingLimit": "4", "lendingLimit": 2}
    small = {"nominalQuota": "4"}
    return [
        thing(
            KUEUE,
            "ClusterQueue",
            "ads",
            cohortName="all",
            resourceGroups=groups(big=big),
            preemption={"a": 1},
        ),
        thing(
            KUEUE,
            "ClusterQueue",
            "lab",
            cohort="all",
            resourceGroups=groups(big=small, small=small),
            fairSharing={"weight": "500m"},
        ),
        thing(KUEUE, "ClusterQueue", "alone", resourceGroups=groups(small=small)),
        thing(KUEUE, "Cohort", "all", resourceGroups=groups(big=small)),
        thing(KUEUE, "LocalQueue", "main", "ads-prod", clusterQueue="ads"),
    ]
