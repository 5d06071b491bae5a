"""A real server applies teams' and users' limits, and says which one is in the way."""

import os
import pwd

from tests.support import assert_refused

ME = pwd.getpwuid(os.getuid()).pw_name


def test_a_job_waits_at_its_users_limit_until_another_ends(machine):
    machine.serve(policy="user_defaults: {job_limit: 1}").hold()

    second = machine.hold(name="never")
    assert second["reason"]["kind"] == "at-user-limit"
    assert f"user {ME} uses 1 of their limit of 1 running job" in machine.giveway("why", "2").stdout

    machine.release()
    second.reaches("running")


def test_a_teams_use_of_cpus_and_memory_is_limited_and_shown(machine):
    machine.serve(policy="team_defaults: {cpu_limit: 1, memory_limit: 1G}")
    machine.hold("--cpus 0.5 --memory 600M")

    second = machine.hold("--cpus 0.5 --memory 600M")

    assert "uses 600 MiB of its limit of 1 GiB of memory" in second["reason"]["text"]
    [team] = machine.status()["teams"]
    assert (team["cpus"], team["cpu_limit"]) == (0.5, 1)
    assert (team["memory_mib"], team["memory_limit_mib"]) == (600, 1024)
    assert "holds 0.5 of its 1 CPU, and 600 MiB of its 1 GiB" in machine.giveway("status").stdout


def test_a_job_that_could_never_fit_or_states_nothing_is_refused(machine):
    machine.serve(policy="team_defaults: {memory_limit: 1G}\nuser_defaults: {limit: 2}")

    def run(*options):
        return machine.attempt("run", "-d", *options, "true")

    assert_refused(run(), "does not state its memory", "as in --memory")
    assert_refused(run("--memory", "2G"), "limited to 1 GiB", f"raise teams.{ME}.memory_limit")
    assert_refused(run("--memory", "1G", "--gpus", "3"), "Lower --gpus", f"users.{ME}.limit")
    assert machine.status()["jobs"] == []
