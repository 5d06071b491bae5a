"""The commands read a real kubelet's logs, and its word on how a container has ended."""

import sys
from pathlib import Path

import pytest

from tests.backends.kubernetes.test_acting import SAVES_AND_STAYS, Tenant
from tests.drivers.kubernetes.harness import real_node
from tests.processes import finish


@pytest.mark.usefixtures("programs")
@pytest.mark.slow
def test_output_and_exit_codes_of_real_containers(tmp_path):
    real_node.need()
    real_node.run_privately(__name__, tmp_path)


def story(ana):
    def run(*command):
        return ana.attempt("--image", real_node.IMAGE, "--", *command)

    long_line = "x" * 40_000
    done = run("sh", "-c", f"echo {long_line}; echo; sleep 2; printf unended; exit 5")
    assert (done.returncode, done.stdout) == (5, f"{long_line}\n\nunended"), done.stderr
    typo = run("no-such-program")
    assert (typo.returncode, "not found" in typo.stdout) == (127, True), typo

    words = ["--image", real_node.IMAGE, "--name=train", "--", "sh", "-c", SAVES_AND_STAYS]
    train = ana.starts("run", *words)
    assert train.stdout.readline() == "started\n"
    [name] = ana.listed("--name", "train", "--state", "running")
    ana.does("requeue", name)
    lines = [train.stdout.readline() for _ in range(2)]
    assert lines == ["saved\n", "started\n"], lines
    train.terminate()
    done = finish(train)
    assert (done.returncode, done.stdout) == (130, "saved\n"), done


if __name__ == "__main__":
    with real_node.cluster_of_one_node(Path(sys.argv[1]), gpus=1) as cluster:
        cluster.set_policy({"a": {}}).serve()
        story(Tenant(cluster))
