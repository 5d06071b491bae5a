"""These tests convert Slurm's accounts and QOS."""

from ruamel.yaml import YAML

from giveway import whatif
from tests.sources.test_slurm import SLURM
from tests.support import giveway
from tests.whatif.quotas.manifests import converted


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
    for lost in ("GrpTRESMins (nlp", "MaxTRES (nobody in nlp", "MaxTRESPU (QOS high"):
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
    assert "QOS high for an account but not for all below it (ml)" in said
