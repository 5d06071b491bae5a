"""Root serves the machine. Accounts that every Linux has play its users."""

import grp
import json
import pwd
import subprocess

import pytest

from giveway._backends import autostart
from giveway._protocol import home
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from tests.support import assert_refused, eventually

ANALYST = "daemon"
STUDENT = "nobody"
STUDENTS_GROUP = grp.getgrgid(pwd.getpwnam(STUDENT).pw_gid).gr_name
POLICY = f"""
tiers: {{critical: {{teams: [fraud]}}}}
teams:
  fraud: {{users: [{ANALYST}], protected: 1}}
  research: {{users: [{STUDENT}]}}
"""


@pytest.fixture
def shared(machine, as_root):
    return machine.serve(policy=POLICY)


def shell_as(user, script):
    account = pwd.getpwnam(user)
    identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd="/", **identity)


def test_job_runs_as_its_submitter_in_their_team(shared):
    script = (
        'id -un; id -G; grep CapEff /proc/self/status; touch "$GIVEWAY_CHECKPOINT_DIR/a" '
        '"$GIVEWAY_SAVED_FILE"; echo own > /dev/stdout; echo $(ls /proc/$$/fd)'
    )

    done = shared.giveway("run", "sh", "-ec", script, user=STUDENT, environment={"USER": "root"})

    name, groups, rights, own, descriptors = done.stdout.splitlines()
    assert (name, groups, own) == (STUDENT, str(pwd.getpwnam(STUDENT).pw_gid), "own")
    assert int(rights.split()[1], 16) == 0
    assert set(descriptors.split()) <= {"0", "1", "2", "3"}
    [job] = shared.status()["jobs"]
    assert (job["user"], job["team"]) == (STUDENT, "research")


def test_rights_are_dropped_before_the_folder_is_entered(shared):
    closed = shared.folder / "closed"
    (closed / "inner").mkdir(parents=True)
    closed.chmod(0o700)

    done = shared.attempt("run", "/bin/true", user=STUDENT, cwd=closed / "inner")

    assert done.returncode == 126
    assert "cannot enter" in done.stderr


def test_submitters_environment_reaches_nothing_that_runs_as_root(shared):
    job = shared.submit("echo $PPID > parent; sleep 1000", user=STUDENT, environment={"MARK": "1"})

    with open(f"/proc/{shared.pid_in('parent')}/environ") as file:
        assert "MARK" not in file.read()
    assert job["state"] == "running"


def test_everyone_sees_the_queue_but_not_anothers_secrets(shared):
    secret = {"TOKEN": "secret-token"}
    job = shared.submit("echo secret-output; sleep 1000", user=ANALYST, environment=secret)
    job.prints("secret-output")

    [seen] = shared.status(user=STUDENT)["jobs"]
    why = shared.giveway("why", "--json", job.id, user=STUDENT).stdout

    assert (seen["user"], seen["state"], seen["command"]) == (ANALYST, "running", None)
    assert "secret" not in json.dumps(seen) + why
    assert_refused(shared.attempt("logs", job.id, user=STUDENT), "Only they", exit_code=77)
    assert "secret-output" in shared.giveway("logs", job.id, user=ANALYST).stdout
    holding = [
        path
        for path in shared.home.path.rglob("*")
        if path.is_file() and b"secret-" in path.read_bytes()
    ]
    assert len(holding) >= 2
    for path in [*holding, shared.home.checkpoint_folder(job.id) / "."]:
        assert shell_as(STUDENT, f"test -r {path}").returncode == 1


@pytest.mark.parametrize("words", ["cancel 1", "update 1 --tier experiment", "drain 0", "stop"])
def test_nobody_meddles_with_anothers_job_or_the_server(shared, words):
    job = shared.hold(user=ANALYST)

    assert_refused(shared.attempt(*words.split(), user=STUDENT), "root", exit_code=77)

    assert (job["state"], job["tier"]) == ("running", "standard")


def test_nobody_uses_a_tier_or_team_that_is_not_theirs(shared):
    own = shared.hold(user=STUDENT)

    for words in ("run --tier critical true", f"update {own.id} --tier critical"):
        assert_refused(
            shared.attempt(*words.split(), user=STUDENT), "may not use tier", exit_code=77
        )
    other_team = shared.attempt("run", "--team", "fraud", "true", user=STUDENT)

    assert_refused(other_team, "you are not in team 'fraud'", exit_code=77)
    assert shared.hold("--tier critical", user=ANALYST)["standing"] == "protected"
    beyond_cap = shared.giveway("run", "--tier", "critical", "true", user=ANALYST)
    assert "runs unprotected" in beyond_cap.stderr


def test_a_job_that_waits_beyond_the_cap_says_so(shared):
    shared.hold("--tier critical", user=ANALYST)
    waiting = shared.hold(f"--gpus {len(shared.status()['gpus'])}", user=ANALYST)

    raised = shared.giveway("update", waiting.id, "--tier", "critical", user=ANALYST)

    assert "beyond team fraud's cap" in raised.stderr
    assert "beyond its team's cap" in shared.giveway("why", waiting.id).stdout
    assert "unprotected: beyond the cap" in " ".join(shared.giveway("status").stdout.split())


def test_root_may_cancel_any_job(shared):
    job = shared.hold(user=STUDENT)

    shared.giveway("cancel", job.id)

    assert job.reaches("cancelled")["reason"]["text"] == "cancelled by root"


def test_user_starts_no_server_when_the_shared_one_is_down(shared):
    shared.kill_server()

    done = shared.attempt("run", "true", user=STUDENT)

    assert_refused(done, "shared server is not running", exit_code=69)


def test_private_server_serves_its_owner_alone(machine, as_root):
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "1"
    machine.giveway("run", "true")

    assert_refused(machine.attempt("run", "true", user=STUDENT), "private server")
    machine.home.path.chmod(0o755)
    machine.home.socket.chmod(0o666)
    assert_refused(machine.attempt("run", "true", user=STUDENT), "private", exit_code=77)


def test_no_private_server_starts_where_the_unit_is_installed(tmp_path, monkeypatch):
    unit = tmp_path / "giveway.service"
    unit.touch()
    monkeypatch.setattr(home, "SYSTEM_UNITS", (unit,))
    monkeypatch.delenv("GIVEWAY_HOME", raising=False)
    private = home.Home(tmp_path / "private")

    assert str(home.find_home().path) == home.SYSTEM_HOME
    with pytest.raises(UserError, match="no private one is started"):
        autostart.start_server(private, NoServer(private, crashed=False))
    assert not private.path.exists()


def test_only_its_owner_repeats_a_job_or_learns_its_values_and_last_lines(shared):
    options = "--each key=hunter2 --checkpoint-dir hunter2"
    shared.submit("echo {key}; false", options, user=ANALYST).reaches("failed")

    for words in ("why 1.1", "why --json 1.1", "status 1", "status --json 1", "why 1"):
        assert "hunter2" not in shared.giveway(*words.split(), user=STUDENT).stdout
    assert "  hunter2\n" in shared.giveway("why", "1.1", user=ANALYST).stdout
    for command in ("rerun", "resume", "logs"):
        assert_refused(shared.attempt(command, "1", user=STUDENT), "belongs to", exit_code=77)


def test_a_filter_chooses_others_jobs_only_when_it_names_them(shared):
    others = shared.hold(user=ANALYST)
    own = shared.hold(user=STUDENT)

    shared.giveway("cancel", "--state", "running")
    shared.giveway("cancel", "--state", "running", user=STUDENT)

    own.reaches("cancelled")
    assert shared.attempt("cancel", "--team", "fraud", user=STUDENT).returncode == 77
    assert others["state"] == "running"


@pytest.mark.parametrize(
    ("admins", "manages_fraud", "may_drain"),
    [
        (f"admins: [{STUDENT}]\nteams: {{bank: {{}}, %s}}", True, True),
        (f"teams: {{bank: {{admin_groups: [{STUDENTS_GROUP}]}}, %s}}", True, False),
        (f"teams: {{bank: {{}}, other: {{admins: [{STUDENT}]}}, %s}}", False, False),
    ],
    ids=["machine", "parent team", "another team"],
)
def test_delegated_admins_manage_jobs_but_read_nothing(
    machine, as_root, admins, manages_fraud, may_drain
):
    machine.serve(policy=admins % f"fraud: {{parent: bank, users: [{ANALYST}]}}")
    machine.hold(user=ANALYST)

    def is_allowed(words):
        exit_code = machine.attempt(*words.split(), user=STUDENT).returncode
        assert exit_code in (0, 77), words
        return exit_code == 0

    for words in ("hold 1", "release 1", "update 1 --time-limit 1h", "requeue 1", "cancel 1"):
        assert is_allowed(words) == manages_fraud, words
    assert is_allowed("drain 3") == may_drain
    assert not any(map(is_allowed, ["logs 1", "rerun 1", "stop"]))
    assert machine.status(user=STUDENT)["jobs"][0]["command"] is None


def test_an_admins_hold_is_not_its_owners_to_undo_and_the_log_names_who_acted(machine, as_root):
    policy = (
        f"teams: {{bank: {{admins: [{STUDENT}]}}, fraud: {{parent: bank, users: [{ANALYST}]}}}}"
    )
    job = machine.serve(policy=policy).submit("true", "--begin +1h", user=ANALYST)

    machine.giveway("hold", job.id, user=STUDENT)
    machine.giveway("update", job.id, "--tier", "experiment", user=STUDENT)

    assert_refused(machine.attempt("release", job.id, user=ANALYST), STUDENT, exit_code=77)
    assert f"{STUDENT} asked for {{'operation': 'update', 'job': '1'" in machine.log()
    machine.giveway("cancel", "--team", "bank", user=STUDENT)
    assert job["state"] == "cancelled"


def test_a_failing_hook_is_only_its_owners_concern(shared):
    shared.submit("true", "--on-exit false", user=ANALYST)

    eventually(lambda: shared.status(user=ANALYST)["problems"])

    assert shared.status(user=STUDENT)["problems"] == []


def test_a_checkpoint_folder_that_the_user_cannot_write_fails_the_job_at_once(shared):
    done = shared.attempt("run", "--checkpoint-dir", "/", "true", user=STUDENT)

    assert done.returncode == 126
    assert "cannot write in /" in done.stderr


def test_a_report_says_that_the_shared_server_is_down(shared):
    shared.giveway("stop")

    assert_refused(shared.attempt("report", user=STUDENT), "is not running", exit_code=69)


def test_a_shortened_queue_has_the_callers_own_jobs_and_counts_the_rest(shared):
    shared.submit("true", "--begin +1h", user=STUDENT)
    shared.submit("true", "--begin +1h", user=STUDENT)
    own = shared.submit("true", "--begin +1h")

    status = ask(shared.home, "status", most_waiting=2)

    assert [job["id"] for job in status["jobs"]] == [own.id, "1"]
    assert (status["job_counts"], status["waiting_left_out"]) == ({"waiting": 3}, 1)
