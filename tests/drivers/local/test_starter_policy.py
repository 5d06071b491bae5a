"""The policy that is shipped for a shared machine, on a real server."""

from giveway._protocol.errors import NOT_ALLOWED
from tests.drivers.local.harness import until
from tests.support import ROOT

STARTER = (ROOT / "deploy/systemd/policy.yaml").read_text()
# Only the waits before a preemption are taken out. A test that waited out the grace would fail.
IMPATIENT = STARTER.replace(
    "preemption:\n", "preemption:\n  min_runtime: 0\n  patience: 0\n  grace: 5m\n"
)
WITH_AN_OWNER = IMPATIENT + "  owner: {guarantee: 1}\n"


def test_it_closes_the_critical_tier_and_limits_time(machine):
    machine.serve(policy=STARTER)

    assert "warning" not in machine.giveway("check", str(machine.policy)).stderr.lower()
    assert machine.attempt("run", "--tier=critical", "true").returncode == NOT_ALLOWED
    assert "14d or less" in machine.attempt("run", "--time-limit=99d", "true").stderr
    for tier in ("standard", "experiment"):
        assert machine.submit("true", f"--tier {tier}")["time_limit"] == 86400


def test_a_job_that_cannot_save_is_spared_by_its_equals_until_its_time_limit(machine):
    machine.serve(gpus=1, policy=WITH_AN_OWNER)
    borrower = machine.hold("--team guest").prints("holding")

    waiting = machine.submit("true", "--team owner")

    assert waiting["reason"]["kind"] == "victims-cannot-save"
    assert waiting["outlook"]["start_at"] == borrower["started_at"] + 86400 + 300
    assert borrower["state"] == "running"


def test_a_job_that_can_save_gives_way_to_its_equals(machine):
    machine.serve(gpus=1, policy=WITH_AN_OWNER)
    borrower = machine.hold("--team guest --checkpoint on-notice").prints("holding")

    assert machine.submit("true", "--team owner").exit_code() == 0
    assert borrower["preemptions"] == 1


def test_only_a_victim_that_has_looked_for_notice_gets_its_grace(machine):
    machine.serve(gpus=2, policy=IMPATIENT)
    deaf = machine.hold("--tier experiment").prints("holding")
    watching = machine.submit(
        f'touch "$GIVEWAY_WATCHING_FILE"; echo watching; {until("done")}', "--tier experiment"
    ).prints("watching")

    claimant = machine.submit("true", "--gpus 2")

    deaf.reaches("waiting")
    assert watching["state"] == "stopping"
    assert watching["stop_at"] > watching["now"] + 60
    machine.release("done")
    assert claimant.exit_code() == 0


def test_why_says_when_preemption_is_off(machine):
    machine.serve(gpus=1, policy="preemption: {enabled: false}")
    low = machine.hold("--tier experiment")

    urgent = machine.submit("true", "--tier critical")

    assert "preemption is turned off in the policy" in machine.giveway("why", urgent.id).stdout
    assert low["state"] == "running"
