"""`giveway use` sets where the commands act, and `--local` is the way back to this machine."""

import json

import pytest

from giveway._backends.choice import Choice
from giveway._cli.commands import COMMANDS
from giveway._cli.main import main, parser_of
from giveway._cli.options.backend import choice_of
from giveway._protocol.errors import UserError
from giveway.jobs._scheduler import Scheduler
from tests.support import assert_refused


@pytest.fixture
def lab(tmp_path, monkeypatch, file, capsys):
    """Make a cluster the default, and return that choice. Nothing here connects to it."""
    monkeypatch.delenv("GIVEWAY_BACKEND")
    monkeypatch.delenv("GIVEWAY_JOB_ID", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    kubeconfig = {
        "contexts": [{"name": "lab", "context": {"cluster": "c", "namespace": "vision"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://cluster.invalid"}}],
    }
    path = file(json.dumps(kubeconfig), "config")
    assert main(["use", "--kubeconfig", "config", "--context", "lab", "--namespace", "gw"]) == 0
    assert "https://cluster.invalid, namespace vision" in capsys.readouterr().out
    return Choice("kubernetes", path, "lab", "gw")


def chosen(*words):
    return choice_of(parser_of(words[0]).parse_args(words[1:]))


def test_options_come_before_the_environment_and_that_before_the_default(lab, monkeypatch):
    assert chosen("status") == chosen("run", "true") == chosen("status", "--kubernetes") == lab
    assert chosen("status", "--namespace", "other") == lab._replace(namespace="other")
    assert chosen("status", "--context", "other") == Choice("kubernetes", context="other")
    assert chosen("status", "--local") == chosen("serve") == chosen("stop") == Choice()
    assert Scheduler({}).where["context"] == "lab"
    assert Scheduler({"kubernetes": False}).shares_files

    monkeypatch.setenv("GIVEWAY_JOB_ID", "7")
    assert chosen("status") == Choice()
    monkeypatch.setenv("GIVEWAY_BACKEND", "kubernetes")
    assert chosen("status") == lab
    monkeypatch.setenv("GIVEWAY_BACKEND", "local")
    assert (chosen("status"), chosen("status", "--kubernetes")) == (Choice(), lab)
    monkeypatch.setenv("GIVEWAY_BACKEND", "kubernets")
    with pytest.raises(UserError, match="Did you mean 'kubernetes'"):
        chosen("status")


def test_every_command_that_takes_a_cluster_has_a_way_back():
    options = {name: parser_of(name)._option_string_actions for name in COMMANDS}

    without = {
        name for name, its in options.items() if "--kubernetes" in its and "--local" not in its
    }

    assert without == {"serve"}


def test_a_wrong_default_is_not_stored_and_a_damaged_one_is_not_passed_over(lab, tmp_path, capsys):
    assert main(["use", "--kubeconfig", "config", "--context", "lba"]) == 2
    assert chosen("status") == lab

    (tmp_path / "giveway" / "default-backend.json").write_text("{")
    with pytest.raises(UserError, match="Set it with 'giveway use'"):
        chosen("status")
    assert main(["use", "--local"]) == main(["use"]) == 0
    assert capsys.readouterr().out == "Commands use this machine.\n" * 2


def test_this_machine_refuses_a_pods_options_and_takes_env(lab, machine, tmp_path):
    machine.environment["XDG_CONFIG_HOME"] = str(tmp_path)
    machine.serve()

    done = machine.attempt("run", "--local", "--env", "A={id} $B", "--", "printenv", "A")

    assert done.stdout == "{id} $B\n"
    for words in (["--image", "i"], ["--volume", "v"], ["--nodes", "2"], ["--manifest"]):
        refused = machine.attempt("run", "--local", *words, "--", "true")
        assert_refused(refused, f"{words[0]} does not work on this machine")
