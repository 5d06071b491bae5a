from tests.support import assert_refused, eventually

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


def reserving(*counts, start="2127-01-14T14:00Z"):
    entry = f"start: {start}, duration: 1h"
    entries = (f"r{n}: {{team: t{n}, gpus: {gpus}, {entry}}}" for n, gpus in enumerate(counts))
    return f"reservations: {{{', '.join(entries)}}}\n"


def test_a_first_server_does_not_start_with_reservations_that_it_cannot_meet(machine):
    def serve(policy):
        machine.policy.write_text(policy)
        return machine.attempt("serve", "--virtual-gpus", "4", "--policy", str(machine.policy))

    assert_refused(serve(reserving(3, 2)), "'r0' and 'r1' clash", "5 GPUs, and the fleet has 4")
    assert_refused(serve(reserving(1, start=3600)), "only a replay can use")


def test_reservations_that_clash_are_refused_at_a_reload_and_at_a_restart(machine):
    def problems():
        return " ".join(machine.status()["problems"])

    machine.serve(policy=reserving(3))

    machine.policy.write_text(reserving(3, 2))

    assert "'r0' and 'r1' clash, first at Tue 2127-01-14 14:00 UTC" in eventually(problems)
    machine.kill_server()
    machine.start_again()
    assert "the old one stays" in problems()
    machine.policy.write_text(reserving(3, 1))
    eventually(lambda: not problems())


def test_a_machine_that_has_lost_gpus_still_starts_and_takes_other_changes(machine):
    machine.serve(policy=reserving(4)).kill_server()

    machine.serve(gpus=2, policy=reserving(4) + "currency: EUR\n")
    machine.policy.write_text(reserving(4) + "teams: {late: }\n")

    eventually(lambda: "applied the changed policy" in machine.log())
    assert "'r0' asks for 4 GPUs, and the fleet has 2" in machine.log()
    assert "refused" not in machine.log()


def test_check_counts_reservations_against_the_visible_cards(machine, set_cards):
    set_cards("1 ok 0", "2 ok 0", "3 ok 0")
    machine.policy.write_text(reserving(2, 1))

    fits = machine.giveway("check", str(machine.policy))
    clashes = machine.attempt(
        "check", str(machine.policy), environment={"CUDA_VISIBLE_DEVICES": "0,2"}
    )

    assert "checked against this machine's 3 GPUs" in fits.stdout
    assert_refused(clashes, "3 GPUs, and the fleet has 2")
