"""`giveway serve -d` starts a server in the background."""

import socket

import psutil
import pytest

from giveway._cli.commands.admin import serve
from giveway._cli.main import main
from giveway._protocol import home
from giveway._protocol.client import is_locked
from tests.support import assert_refused, free_port


def test_it_returns_with_a_server_that_has_its_options_and_logs_to_a_file(machine):
    (machine.work / "lab.yaml").write_text("teams: {lab: {users: [nobody-at-all]}}")
    machine.environment["GIVEWAY_DATABASE"] = "usage.db"
    webhook = f"--webhook=http://127.0.0.1:{free_port()}/hush"

    done = machine.giveway("serve", "-d", "--virtual-gpus=3", "--policy=lab.yaml", webhook)

    server = machine.status()["server"]
    assert (server["gpus"], server["policy"]) == (3, str(machine.work / "lab.yaml"))
    assert done.stdout == f"started a server for 3 virtual GPUs, which logs to {machine.home.log}\n"
    assert "nobody-at-all" in done.stderr
    assert "serving 3 virtual GPUs" in machine.home.log.read_text()
    assert "hush" not in " ".join(psutil.Process(server["pid"]).cmdline())
    assert_refused(machine.attempt("serve", "-d", "--virtual-gpus=1"), "already running")
    machine.giveway("stop")
    assert (machine.work / "usage.db").exists()
    bare = machine.giveway("serve", "-d", "--virtual-gpus=3")
    assert f"the last server had --policy {machine.work / 'lab.yaml'}" in bare.stderr


def test_it_takes_over_from_a_server_that_run_started(machine):
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "1"
    job = machine.hold().reaches("running")

    machine.giveway("serve", "-d", "--virtual-gpus=2")

    assert (machine.status()["server"]["gpus"], job["state"]) == (2, "running")


@pytest.mark.slow
def test_an_error_is_shown_whether_or_not_the_log_has_been_opened(machine):
    machine.policy.write_text("teems: {}")
    start = ["serve", "-d", "--virtual-gpus=1"]

    assert_refused(machine.attempt(*start, "--policy", str(machine.policy)), "teems")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(machine.attempt(*start, "--metrics", address), "already in use")
    assert not is_locked(machine.home)


@pytest.mark.parametrize(
    ("words", "said"), [(["--kubernetes"], "Leave -d out"), ([], "systemctl start giveway")]
)
def test_it_is_refused_where_something_else_runs_the_server(
    tmp_path, monkeypatch, capsys, words, said
):
    monkeypatch.setattr(home, "SYSTEM_UNITS", (tmp_path,))
    monkeypatch.setattr(serve, "SYSTEM_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path / "state"))

    assert main(["serve", "-d", *words]) == 2

    assert said in capsys.readouterr().err
    assert not (tmp_path / "state").exists()
