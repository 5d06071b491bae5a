import json

import pytest
from ruamel.yaml import YAML

from giveway import whatif
from tests.audit.test_input import as_yaml
from tests.sources.test_slurm import SLURM
from tests.support import giveway

GPU, KUEUE = "nvidia.com/gpu", "kueue.x-k8s.io/v1beta2"


def thing(version, kind, name, namespace=None, **spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def groups(**by_flavor):
    flavors = [
        {"name": name, "resources": [{"name": GPU, **own}, {"name": "cpu", "nominalQuota": 9}]}
        for name, own in by_flavor.items()
    ]
    return [{"flavors": flavors}]


def converted(*files, **options):
    text = whatif.policy_from(files, **options)
    comments = " ".join(line[2:] for line in text.splitlines() if line.startswith("#"))
    return YAML(typ="safe").load(text), comments


def kueue():
    big, small = (
        {"nominalQuota": 8, "borrowingLimit": "4", "lendingLimit": 2},
        {"nominalQuota": "4"},
    )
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


def test_kueue(file):
    policy, said = converted(file(as_yaml(*kueue())))

    assert policy["teams"] == {
        "all": {"guarantee": 20, "limit": 20, "lending_limit": 0},
        "ads": {
            "parent": "all",
            "guarantee": 8,
            "limit": 12,
            "lending_limit": 2,
            "namespaces": ["ads-prod"],
        },
        "lab": {"parent": "all", "guarantee": 8, "weight": 0.5},
        "alone": {"guarantee": 4, "limit": 4, "lending_limit": 0},
    }
    for lost in ("quota of cpu, of ads", "spec.preemption, of ads", "by flavor", "who may use it"):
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


def test_volcano(file):
    def queue(name, **spec):
        return thing("scheduling.volcano.sh/v1beta1", "Queue", name, **spec)

    amounts = {
        "deserved": {GPU: "8", "cpu": 4},
        "capability": {GPU: 16},
        "guarantee": {"resource": {GPU: 2}},
    }
    queues = [
        queue("root"),
        queue("ml", parent="root", **amounts),
        queue("x", parent="ml", weight=3, reclaimable=False, priority=5),
    ]

    policy, said = converted(file(as_yaml(*queues)))

    assert policy["teams"] == {
        "ml": {"guarantee": 8, "limit": 16, "lending_limit": 6},
        "x": {"parent": "ml", "weight": 3},
    }
    assert all(
        lost in said for lost in ("spec.deserved.cpu", "reclaimable: false", "spec.priority")
    )


def test_kai(file):
    def queue(name, parent, **gpu):
        return thing(
            "scheduling.run.ai/v2", "Queue", name, parentQueue=parent, resources={"gpu": gpu}
        )

    queues = [
        queue("all", None, quota=-1, limit=-1, overQuotaWeight=1),
        queue("a", "all", quota=2.5, limit=8, overQuotaWeight=2),
        queue("b", "absent", quota=4, limit=-1, overQuotaWeight=0),
    ]

    policy, said = converted(file(as_yaml(*queues)))

    assert policy["teams"] == {
        "all": {},
        "a": {"parent": "all", "guarantee": 2.5, "limit": 8, "weight": 2},
        "b": {"guarantee": 4, "limit": 4},
    }
    assert all(lost in said for lost in ("a quota of -1", "the parent absent"))


def test_slurms_accounts_and_qos_make_a_policy_that_replays_its_history(file):
    done = giveway("quotas", SLURM / "assoc.txt", SLURM / "qos.txt")

    policy = YAML(typ="safe").load(done.stdout)
    assert policy["teams"]["ml"] == {"limit": 8, "weight": 30}
    assert policy["teams"]["vision"] == {
        "parent": "ml",
        "limit": {"a100": 4},
        "weight": 2,
        "users": ["root"],
    }
    assert list(policy["tiers"]) == ["high", "normal", "low"]
    assert (policy["tiers"]["high"]["teams"], policy["tiers"]["low"]["max_time_limit"]) == (
        ["vision"],
        "4h",
    )
    for lost in ("GrpTRESMins, of nlp", "MaxTRES, of nobody in nlp", "MaxTRESPU, of QOS high"):
        assert lost in done.stderr
    report = whatif.simulate(
        SLURM / "sacct.txt", nodes=SLURM / "scontrol.txt", policies=file(done.stdout)
    )
    by_tier = report["results"][0]["delay_s_by_tier"]
    assert {tier: each["jobs"] for tier, each in by_tier.items()} == {
        "high": 1,
        "normal": 6,
        "low": 6,
    }


def test_a_restricted_qos_stays_restricted(file):
    accounts = "Account|ParentName|User|QOS\nml|root||high,low\nml||ann|high,low\ncv|ml||low\n"

    policy, said = converted(file(accounts + "Name|Priority\nhigh|9\nlow|0"))

    assert policy["tiers"]["high"]["teams"] == []
    assert "QOS high for an account but not all below it, of ml" in said


def test_sacct_is_a_history_and_not_a_list_of_accounts():
    assert converted(SLURM / "sacct.txt")[0]["teams"].keys() == {"nlp", "vision"}
    assert "a history of 13 jobs" in converted(SLURM / "sacct.txt")[1]


def test_guarantees_from_a_history_cover_usual_use_and_fit_the_fleet(file):
    rows = ["steady,0,1000,6", "steady,0,100,2", "half,0,500,4", "'odd: name',1000,1,8"]
    history = file("\n".join(["team,submit,duration,gpus", *rows]))

    def guarantees(nodes):
        teams = converted(history, nodes=nodes)[0]["teams"]
        return {name: team["guarantee"] for name, team in teams.items()}

    assert guarantees("2x8") == {"steady": 6, "half": 4, "'odd: name'": 0}
    assert guarantees("1x8") == {"steady": 5, "half": 3, "'odd: name'": 0}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (as_yaml(thing("v1", "Service", "s")), "there is no ClusterQueue"),
        (
            as_yaml(
                thing(KUEUE, "ClusterQueue", "q", resourceGroups=groups(a={"nominalQuota": "x"}))
            ),
            "'x' is not a quantity",
        ),
        ("   Cluster    Account   Share GrpTRES\n---------- ---", "sacctmgr -P"),
    ],
    ids=range(3),
)
def test_quotas_that_cannot_be_read(file, content, said):
    with pytest.raises(whatif.InputError, match=said):
        whatif.policy_from(file(content))
