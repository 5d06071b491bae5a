"""These tests convert Slurm's accounts and QOS."""

import pytest
from ruamel.yaml import YAML

from giveway import whatif
from giveway._protocol.errors import UserError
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
        "cpu_limit": 100,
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


DUMP = """\
# To edit this file start with a cluster line for the new cluster
# User - 'lipari':MaxTRESPerJob=node=2:FairShare=1
Cluster - 'lab':Fairshare=1:QOS='low,normal'
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'ads':Description='ads: all':Organization='ads':DefaultQOS='low':Fairshare=2147483647
Account - 'ml':DefaultQOS='low':Fairshare=3:GrpTRES=gres/gpu:a100=4,mem=8G:QOS='+top'
Parent - 'ml'
Account - 'cv':Fairshare=1:GrpTRES=gres/gpu:1g.10gb=7,gres/gpu:tesla=2:GrpJobs=3
Parent - 'cv'
User - 'ann':DefaultAccount='cv':Fairshare=1:GrpTRES=gres/gpu=2:GrpJobs=5
"""
# Later releases put the QOS in the dump too.
DUMPED_QOS = """\
QOS - 'normal':Description='Normal QOS default'
QOS - 'low':Description='giveway tier':GraceTime=90:MaxWallDurationPerJob=1500:Priority=1000
QOS - 'top':Description='giveway protected tier':MaxTRESPerAccount=gres/gpu=8:Preempt='low':\
Priority=2000
"""
RESERVATIONS = """\
ReservationName=class StartTime=2027-01-12T14:00:00+0100 EndTime=2027-01-12T16:00:00+0100
   Nodes=n[1-2] NodeCnt=2 CoreCnt=2 Features=(null) PartitionName=gpu Flags=WEEKLY,MAGNETIC
     NodeName=n1 CoreIDs=0
   TRES=cpu=2,gres/gpu:a100=4,gres/gpu=4
   Users=(null) Groups=(null) Accounts=cv Licenses=(null) State=INACTIVE BurstBuffer=(null)
   Comment=ask for Nodes=n9

ReservationName=fix StartTime=2027-01-13T08:00:00+0100 EndTime=2027-01-13T08:30:00+0100 \
Nodes=n[1-2] Flags=MAINT,SPEC_NODES Users=root Accounts=(null)
ReservationName=mine StartTime=2027-01-14T08:00:00+0100 EndTime=2027-01-14T09:00:00+0100 \
Nodes=n1 Flags=SPEC_NODES Users=ann Accounts=(null)
"""


def test_a_dump_of_exported_tiers_is_read_with_what_its_accounts_inherit(file):
    policy, said = converted(file(DUMPED_QOS + DUMP + "PriorityDecayHalfLife   = 7-00:00:00\n"))

    assert policy == {
        "tiers": {
            "top": {"protected": True, "teams": ["ml"]},
            "low": {"protected": False, "max_time_limit": "25h"},
        },
        "default_tier": "low",
        "preemption": {"grace": "90s", "min_runtime": "0s"},
        "fair_share": {"half_life": "168h"},
        "teams": {
            "ads": {},
            "ml": {"limit": {"a100": 4}, "memory_limit": "8G", "weight": 3},
            "cv": {
                "parent": "ml",
                "limit": {"tesla": 2},
                "mig_limit": {"1g.10gb": 7},
                "users": ["ann"],
                "protected": 8,
            },
        },
        "users": {"ann": {"limit": 2, "job_limit": 5}},
    }
    assert said.partition("Not carried over: ")[2] == (
        "- Descr (ads) - a share of 'parent' (ads) - GrpJobs (cv) "
        "- a QOS that is not among the exported tiers (normal)"
    )


def test_a_tier_that_an_admin_has_made_preemptible_is_not_protected(file):
    changed = DUMPED_QOS.replace("GraceTime=90", "Preempt='top'").replace("Preempt='low':", "")

    policy, said = converted(file(changed + DUMP))

    assert not policy["tiers"]["top"]["protected"]
    assert "the protection of a tier that can be preempted" in said


def test_reservations_are_read_in_both_of_scontrols_forms(file):
    policy, said = converted(file(DUMP + RESERVATIONS))

    assert policy["reservations"] == {
        "class": {
            "team": "cv",
            "gpus": {"a100": 4},
            "start": "2027-01-12T14:00:00+01:00",
            "duration": "2h",
            "repeat": "weekly",
            "lend": False,
        },
        "fix": {"nodes": ["n1", "n2"], "start": "2027-01-13T08:00:00+01:00", "duration": "30m"},
    }
    assert "not for just one account (mine)" in said
    assert "Comment (class)" in said


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (RESERVATIONS.replace("+0100", ""), "not a date with a zone.*SLURM_TIME_FORMAT"),
        (RESERVATIONS[:150], "'class' is cut short"),
        (DUMP + "Account - 'x':Description='cut", "line 12: this line of 'sacctmgr dump'"),
        (DUMP + "Acount - 'x'", "line 12"),
        ("\x1b[1m" + DUMP, "line 1: this is neither"),
    ],
    ids=range(5),
)
def test_slurms_damaged_settings_are_refused(file, text, said):
    with pytest.raises(UserError, match=said):
        converted(file(text))
