from tests.support import eventually

ONE_AT_A_TIME = "team_defaults: {limit: 1}\n"


def test_changed_policy_applies_without_a_restart(machine):
    machine.serve(policy=ONE_AT_A_TIME).hold()
    second = machine.hold()
    assert second["reason"]["kind"] == "at-limit"

    machine.policy.write_text("team_defaults: {limit: 2}\n")

    second.reaches("running")


def test_bad_policy_is_refused_and_the_old_one_stays(machine):
    machine.serve(policy=ONE_AT_A_TIME).hold()

    machine.policy.write_text("\nteam_defaults: {limt: 2}\n")

    [problem] = eventually(lambda: machine.status()["problems"])
    assert "line 2" in problem
    assert "Did you mean 'limit'?" in problem
    assert "the old one stays" in machine.giveway("run", "-d", "true").stderr
    assert machine.hold()["reason"]["kind"] == "at-limit"
    machine.policy.write_text(ONE_AT_A_TIME)
    eventually(lambda: not machine.status()["problems"])


def test_removed_policy_file_changes_nothing(machine):
    machine.serve(policy=ONE_AT_A_TIME).hold()

    machine.policy.unlink()

    eventually(lambda: machine.status()["problems"])
    assert machine.hold()["reason"]["kind"] == "at-limit"


def test_policy_that_drops_a_tier_in_use_waits_until_it_is_not(machine):
    machine.serve().hold("--tier experiment")

    machine.policy.write_text("tiers: {gold: {}, standard: {}}\n")

    [problem] = eventually(lambda: machine.status()["problems"])
    assert "drops tier 'experiment', which job 1 is in" in problem
    machine.release()
    eventually(lambda: not machine.status()["problems"])
    assert machine.submit("true", "--tier gold").exit_code() == 0


def test_refused_policy_does_not_keep_the_next_server_down(machine):
    machine.serve(policy=ONE_AT_A_TIME).hold()
    machine.policy.write_text("team_defaults: {limt: 2}\n")

    machine.kill_server()
    machine.start_again()

    assert "the old one stays" in machine.status()["problems"][0]
    assert machine.hold()["reason"]["kind"] == "at-limit"
