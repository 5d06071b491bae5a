"""A command says so when it takes something otherwise than may have been meant, or cannot print."""

import json
import os
import subprocess

import pytest

from giveway._cli.main import main, parser_of
from tests.processes import GIVEWAY
from tests.support import assert_refused


@pytest.mark.parametrize(
    "line",
    [
        "run --time-limit {} true",
        "run --grace {} true",
        "update 1 --time-limit {}",
        "snooze 1 {}",
        "audit --window {}",
        "simulate --window {}",
        "simulate --checkpoints {}=50",
    ],
)
def test_a_duration_with_no_unit_is_said_to_be_seconds(line, capsys):
    command, *words = line.split()
    said = {}
    for duration in ("30", "30s", "0:30:00"):
        parser_of(command).parse_args([word.format(duration) for word in words])
        said[duration] = capsys.readouterr().err

    assert "'30' has no unit, so it is read as seconds" in said.pop("30")
    assert not any(said.values())


def test_a_bare_number_still_means_seconds(machine):
    done = machine.serve().giveway("run", "-d", "--time-limit", "30", "--checkpoint", "5", "true")

    assert "30m for minutes" in done.stderr
    assert "5m for minutes" in done.stderr
    [job] = machine.status()["jobs"]
    assert (job["time_limit"], job["checkpoint"]) == (30, "5s")


def test_check_names_each_duration_of_a_policy_that_has_no_unit(tmp_path, capsys):
    text = "tiers: {standard: {max_time_limit: 30}}\npreemption: {grace: 30s, min_runtime: 0}"
    (tmp_path / "policy.yaml").write_text(text)

    assert main(["check", "--json", str(tmp_path / "policy.yaml")]) == 0

    [warning] = [each for each in json.loads(capsys.readouterr().out)["warnings"] if "unit" in each]
    assert warning.startswith("tiers.standard.max_time_limit: '30' has no unit")


MEMBERS = "teams: {a: {users: [root, no-such-user], groups: [root, no-such-group]}}"


def test_check_warns_of_accounts_that_this_machine_lacks(tmp_path, capsys):
    (tmp_path / "policy.yaml").write_text(MEMBERS)

    assert main(["check", "--json", str(tmp_path / "policy.yaml")]) == 0

    warning = json.loads(capsys.readouterr().out)["warnings"][-1]
    assert ": user 'no-such-user' (team a), group 'no-such-group' (team a)." in warning
    assert "another machine" in warning


def test_check_warns_of_an_empty_file(tmp_path, capsys):
    (tmp_path / "policy.yaml").touch()

    assert main(["check", str(tmp_path / "policy.yaml")]) == 0

    assert "it sets nothing" in capsys.readouterr().out


def test_status_warns_of_accounts_that_the_machine_lacks(machine):
    [problem] = machine.serve(policy=MEMBERS).status()["problems"]

    assert "user 'no-such-user'" in problem


def test_output_to_a_full_disk_is_an_error_that_names_a_submitted_job(machine):
    machine.serve()

    with open("/dev/full", "w") as full:
        status = machine.attempt("status", stdout=full)
        detached = machine.attempt("run", "-d", "true", stdout=full)
        followed = machine.attempt("run", "echo", "result", stdout=full)

    assert_refused(status, "No space left", exit_code=os.EX_IOERR)
    assert detached.returncode == followed.returncode == os.EX_IOERR
    assert "job 1 was submitted" in detached.stderr
    assert "giveway cancel 2" in followed.stderr


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ">&-"])
def test_an_error_keeps_its_exit_code_and_stays_out_of_the_results(redirection):
    script = f'"$@" no-such-command {redirection}'

    done = subprocess.run(["sh", "-c", script, "sh", *GIVEWAY], capture_output=True)

    assert (done.returncode, done.stdout) == (2, b"")
