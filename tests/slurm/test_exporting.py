"""An exported policy is applied to a real Slurm, as it is printed."""

import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from giveway._policy.load import parse_policy
from tests.slurm.cluster import SlurmCluster
from tests.slurm.exporting import read_back, run_export, settings_in, unlisted_changes
from tests.support import eventually
from tests.whatif.export.policies import EVERY_KEY, EXACT, EXAMPLE, WITHOUT_PREEMPTION

pytestmark = pytest.mark.slow

TRACKED = {"AccountingStorageTRES": "gres/gpu,gres/gpu:a100,gres/gpu:1g.10gb"}


@pytest.fixture
def slurm():
    with SlurmCluster(settings=TRACKED) as slurm:
        # Slurm's commands must get the times in UTC, whatever the admin's own zone is.
        slurm.environment["TZ"] = "America/Denver"
        yield slurm


def sacctmgr(slurm, *commands):
    for command in commands:
        slurm.run("sacctmgr", "--immediate", *command.split())


def refusal(slurm, user, *options):
    """Return why Slurm would refuse a user's job, or "" if it would take it."""
    done = subprocess.run(
        ["sbatch", "--hold", "--wrap=true", *options],
        env=slurm.environment,
        cwd=slurm.folder,
        user=user,
        text=True,
        capture_output=True,
    )
    return done.stderr if done.returncode else ""


@pytest.mark.parametrize(
    "text", [EXAMPLE, EXACT, WITHOUT_PREEMPTION, EVERY_KEY], ids=["example", "exact", "off", "all"]
)
def test_a_policy_is_read_back_but_for_what_was_listed(slurm, text):
    settings = settings_in(run_export(slurm, text, "--gpus-per-node=2"))
    slurm.configure(settings | TRACKED)
    first = read_back(slurm)

    assert unlisted_changes(text, first, gpus_per_node=2) == {}
    assert settings_in(run_export(slurm, text, "--gpus-per-node=2")) == settings
    assert read_back(slurm) == first

    if text is EXACT:
        sacctmgr(
            slurm,
            "modify account vision set GrpTRES=gres/gpu=1",
            "modify account teaching set QOS+=product",
            "modify qos batch set GraceTime=50",
        )
        changed = {"teams.vision.limit", "tiers.product.teams", "preemption.grace"}
        assert unlisted_changes(text, read_back(slurm)).keys() == changed

    # What is listed as only coming near does come near.
    back = parse_policy(first)
    if text is EVERY_KEY:
        fraud = back.team("fraud")
        assert (fraud.limit, fraud.mig_limit) == ({"*": 2000}, {"1g.10gb": 3})
        assert (fraud.protected, fraud.weight, fraud.users) == (2000, {"*": 15}, ("bin", "daemon"))
        assert back.user("nobody") == parse_policy(text).user("nobody")
        assert back.user("sys") == parse_policy(text).user("sys")
        assert {name: (e.team, e.repeat) for name, e in back.reservations.items()} == {
            "class-20920325": ("fraud", None),
            "class-20920401": ("fraud", None),
            "demo": ("search", None),
            "patching": (None, "weekdays"),
        }


def test_slurm_holds_jobs_to_the_policy(slurm):
    slurm.configure(settings_in(run_export(slurm, EXACT)))

    assert "Invalid qos" in refusal(slurm, "nobody", "--qos=product")
    assert "Invalid qos" in refusal(slurm, "nobody", "--qos=normal")
    assert "QOSMaxWall" in refusal(slurm, "nobody", "--qos=scavenger", "--time=91")
    assert "Invalid account" in refusal(slurm, "sys")
    first = slurm.submit("--gpus=2", "--time=5", user="daemon")
    assert (slurm.wait_for(first, "RUNNING").qos, slurm.job(first).account) == ("batch", "vision")
    second = slurm.submit("--gpus=1", "--time=5", user="bin")
    eventually(lambda: slurm.job(second).reason == "AssocGrpGRES", lambda: slurm.job(second))


def test_caps_and_reservations_hold_and_a_later_policy_lifts_a_cap(slurm):
    began = (datetime.now(UTC) - timedelta(hours=1)).isoformat(timespec="seconds")
    policy = f"""
        teams: {{teaching: {{users: [nobody]}}, ads: {{users: [bin], protected: CAP}}}}
        tiers: {{critical: {{teams: [ads]}}}}
        reservations: {{class: {{team: teaching, nodes: [n1], start: {began}, duration: 3h}}}}
    """
    slurm.configure(settings_in(run_export(slurm, policy.replace("CAP", "1"))))

    assert "MaxGRESPerAccount" in refusal(slurm, "bin", "--qos=critical", "--gpus=2")
    ads = [slurm.submit("--gpus=2", "--time=5", user="bin") for _ in range(2)]
    assert slurm.wait_for(ads[0], "RUNNING").nodes == ["n2"]
    lab = slurm.submit("--gpus=2", "--time=5", user="nobody")
    assert slurm.wait_for(lab, "RUNNING").nodes == ["n1"]
    assert slurm.job(ads[1]).state == "PENDING"

    settings_in(run_export(slurm, policy.replace(", protected: CAP", "")))
    eventually(lambda: refusal(slurm, "bin", "--qos=critical", "--gpus=2") == "")


def test_a_site_keeps_what_it_has_and_is_told_what_changes(slurm):
    sacctmgr(
        slurm,
        "add qos long,critical",
        "add account bank,other",
        "modify account bank set qos=normal,long,critical",
        "add account fraud,search,vision parent=bank",
        "modify account search set GrpTRES=cpu=4,gres/gpu=1",
        "add user daemon account=other",
        "add user bin account=search qos=long,critical defaultqos=long",
        "add user nobody account=vision partition=gpu",
    )
    slurm.wait_for(slurm.submit(script="true", user="sys"), "COMPLETED")
    policy = """
        tiers: {critical: {teams: [fraud]}}
        teams:
          fraud: {users: [daemon]}
          search: {limit: 3}
          research: {}
          vision: {parent: research, users: [nobody]}
    """

    done = run_export(slurm, policy)
    slurm.configure(settings_in(done))

    for said in (
        "The account fraud stays under bank",
        "The account search keeps its limit of cpu=4",
        "The account vision has moved from bank to research",
        "Users of vision may still use the QOS long",
        "daemon keeps the default account other, and needs --account=fraud",
    ):
        assert said in done.stdout
    partitions = slurm.run("sacctmgr", "-nP", "show", "assoc", "user=nobody", "format=partition")
    assert partitions == "gpu\n"
    lines = done.stdout.splitlines()
    assert [line for line in lines if "no longer" in line] == [
        "bin may no longer use the QOS critical in search.",
        "nobody may no longer use the QOS critical in vision.",
    ]
    assert [line.split()[0] for line in lines if "LOCKED OUT" in line] == ["sys"]
    for user, *options in (
        ("daemon",),
        ("daemon", "--qos=experiment"),
        ("daemon", "--account=fraud", "--qos=critical"),
        ("bin",),
        ("bin", "--qos=standard"),
        ("nobody", "--qos=long"),
    ):
        assert refusal(slurm, user, *options) == "", (user, options)
    for user in ("daemon", "bin", "nobody"):
        assert "Invalid qos" in refusal(slurm, user, "--qos=critical")

    # A later policy turns the order of the tiers round, and gives the right to another team.
    later = """
        tiers: {experiment: {}, critical: {protected: false, teams: [search]}, standard: {}, x: {}}
        teams: {fraud: {}, search: {}}
    """
    settings_in(run_export(slurm, later))
    eventually(lambda: refusal(slurm, "bin", "--qos=critical") == "")
    eventually(lambda: refusal(slurm, "daemon", "--account=fraud", "--qos=critical"))
    back = parse_policy(read_back(slurm))
    assert [tier.name for tier in back.tiers] == ["experiment", "critical", "standard", "x"]


def test_the_script_names_what_stops_it(slurm):
    before = slurm.run("sacctmgr", "show", "qos")
    done = run_export(slurm, "teams: {a: {limit: {H100: 1}}}")
    assert done.returncode == 1
    assert "Slurm does not track gres/gpu:h100" in done.stderr
    assert slurm.run("sacctmgr", "show", "qos") == before

    done = run_export(slurm, EXAMPLE, user="nobody")
    assert done.returncode == 1
    assert "permission denied" in done.stderr

    when = "start: 2092-01-01T00:00:00Z, duration: 1h"
    done = run_export(slurm, f"reservations: {{a: {{nodes: [n9], {when}}}, b: {{{when}}}}}")
    assert done.returncode == 1
    assert "Slurm refused these reservations: a." in done.stderr
    assert "ReservationName=b " in slurm.run("scontrol", "show", "reservation")

    if slurm.cluster.config().version < (23, 11):
        in_2093 = "team: t, gpus: 1, start: 2093-01-01T00:00:00Z, duration: 1h"
        done = run_export(
            slurm, f"reservations: {{c: {{{in_2093}}}, d: {{nodes: [n1], {in_2093}}}}}"
        )
        assert "refused these reservations: d c." in done.stderr
        assert "--gpus-per-node" in done.stderr

    sacctmgr(slurm, "add account ads", "add user bin account=ads qos=critical defaultqos=critical")
    done = run_export(slurm, "tiers: {critical: {teams: []}}\nteams: {ads: {}}")
    assert done.returncode == 1
    assert "default qos" in done.stderr
