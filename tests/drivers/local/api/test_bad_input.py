import json
import shlex

import pytest

from giveway._protocol import sockets
from tests.support import assert_refused

MISTAKES = [
    ("run --gpus 5 true", 2, "set --gpus to 4 or fewer"),
    ("run --gpus 3 true", 2, "is limited to 2 GPUs"),
    ("run --gpus 1.5 true", 2, "for a share of each of two, 2x0.25"),
    ("run --gpus 0.0001 true", 2, "from 0.001 up"),
    ("run --gpus 1-2 true", 2, "--checkpoint on-notice"),
    ("run --gpus 2-1 --checkpoint on-notice true", 2, "at least 1, and below the maximum"),
    ("run --gpus 0.5 --gpu-memory 1G true", 2, "Drop one"),
    ("run --gpus 0 --isolated true", 2, "asks for no GPU"),
    ("run --gpu-memory 81G true", 2, "Lower --gpu-memory"),
    ("run --dry-run --gpus 5 true", 2, "set --gpus to 4 or fewer"),
    ("mig-plan --model A100", 2, "Write A100-40GB or A100-80GB"),
    ("mig-plan", 2, "no card is of a model"),
    ("mig-plan --model H100 --want 9", 2, "is not an amount of memory"),
    ("run --gpus two true", 2, "--gpus: 'two' is not a whole number"),
    ("run --cpus 99999 true", 2, "lower --cpus"),
    ("run --memory 16 true", 2, "like 512M or 16G"),
    ("run --tier critcal true", 2, "Did you mean 'critical'?"),
    ("run --checkpoint often true", 2, "Write on-notice, never, or an interval"),
    ("run --time-limit 0 true", 2, "longer than 0"),
    ("run --signal USR1 true", 2, "Add --checkpoint on-notice"),
    ("run --checkpoint on-notice --signal KILL true", 2, "not a signal that a job can catch"),
    ("run --name '\x1b[2J' true", 2, "not a usable name"),
    ("run -d -it sh", 2, "cannot go together"),
    ("run", 2, "no command to run"),
    ("run pyhton", 127, "command not found: pyhton"),
    ("run 'echo hello'", 127, "Leave out the quotes"),
    ("run /etc/passwd", 126, "chmod +x"),
    ("why 9", 2, "there is no job '9'"),
    ("logs ../..", 2, "there is no job"),
    ("cancel 9", 2, "there is no job '9'"),
    ("update 1", 2, "nothing to change"),
    ("update 1 --tier gold", 2, "Choose from: critical, standard, experiment"),
    ("drain 4", 2, "there is no GPU 4"),
    ("stauts", 2, "Did you mean 'status'?"),
]


def test_each_mistake_gets_one_message_and_changes_nothing(machine):
    job = machine.serve(policy="team_defaults: {limit: 2}").hold()

    for line, exit_code, phrase in MISTAKES:
        assert_refused(machine.attempt(*shlex.split(line)), phrase, exit_code=exit_code)

    assert [(j["id"], j["state"]) for j in machine.status()["jobs"]] == [(job.id, "running")]


def test_command_that_vanishes_in_the_queue_fails_with_the_cause(machine):
    machine.serve(gpus=1).hold()
    script = machine.work / "train"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    job_id = machine.giveway("run", "-d", "./train").stdout.strip()

    script.unlink()
    machine.release()

    assert machine.attempt("wait", job_id).returncode == 127
    assert "command not found: ./train" in machine.giveway("logs", job_id).stdout


@pytest.mark.parametrize("command", ["status", "why 1", "logs 1", "wait 1", "cancel 1"])
def test_commands_say_when_there_is_no_server(machine, command):
    assert_refused(machine.attempt(*command.split()), "server", exit_code=69)


def test_server_does_not_start_on_a_bad_policy(machine):
    machine.policy.write_text("teams:\n  fraud: {garantee: 4}\n")

    done = machine.attempt("serve", "--virtual-gpus", "4", "--policy", str(machine.policy))

    assert_refused(done, "policy.yaml, line 2", "Did you mean 'guarantee'?")


def test_server_leaves_a_broken_database_as_it_is(machine):
    machine.home.path.mkdir()
    machine.home.database.write_bytes(b"not a database" * 100)

    assert_refused(machine.attempt("serve", "--virtual-gpus", "4"), "left as it is")

    assert machine.home.database.read_bytes() == b"not a database" * 100


def test_server_answers_nonsense_and_serves_on(machine):
    machine.serve()
    submit = {"operation": "submit", "token": "t", "folder": "/", "environment": {}}
    requests = [b"", b"\xff", b"[]", b'{"operation": "dance"}', b"[" * 100_000]
    requests += [
        json.dumps(submit | {"command": ["true"]} | wrong).encode()
        for wrong in ({"command": []}, {"gpus": -1}, {"gpus": 10**30}, {"uid": 0})
    ]

    for request in requests:
        with sockets.connect(str(machine.home.socket)) as connection:
            connection.sendall(request + b"\n")
            assert json.loads(connection.recv(1 << 16))["exit_code"] == 2

    assert machine.submit("true").exit_code() == 0
