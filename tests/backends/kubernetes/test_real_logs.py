"""The commands read a real kubelet's logs, and its word on how a container has ended."""

import sys
from pathlib import Path

import pytest

from giveway._backends.kubernetes import KubernetesBackend
from tests.backends.kubernetes.test_acting import SAVES_AND_STAYS, Tenant
from tests.drivers.kubernetes.harness import real_node
from tests.processes import finish
from tests.support import eventually


@pytest.mark.usefixtures("programs")
@pytest.mark.slow
def test_output_and_exit_codes_of_real_containers(tmp_path):
    real_node.need("curl")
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
    assert "missing" not in done.stderr, done


def a_container_is_removed_under_its_reader(ana):
    """The kubelet then ends the stream with an error, which is not the job's output."""
    script = SAVES_AND_STAYS.replace("; exit 143", "")
    words = ["--image", real_node.IMAGE, "--name=stays", "--", "sh", "-c", script]
    stays = ana.starts("run", *words)
    assert stays.stdout.readline() == "started\n"
    [name] = ana.listed("--name", "stays", "--state", "running")
    for next_step, next_line in (("requeue", "started\n"), ("cancel", "")):
        pod = ana.live_pods(name)[0].runs()
        command = ana.starts(next_step, name)
        assert stays.stdout.readline() == "saved\n"

        real_node.remove_container(ana.cluster.plane, ana.cluster.api.get(pod.path))

        assert (line := stays.stdout.readline()) == next_line, line
        assert finish(command).returncode == 0
    assert "missing" not in (done := finish(stays)).stderr, done


def a_pod_goes_before_it_is_followed(ana):
    name = ana.run("--image", real_node.IMAGE, "--", "sh", "-c", SAVES_AND_STAYS)
    pod = ana.live_pods(name)[0].runs()
    eventually(lambda: ana.does("logs", name).stdout)
    backend = KubernetesBackend(ana.kubeconfig, None, None, (remarks := []).append)
    output = backend.open_output(name, 1)
    assert list(output.read()) == [(1, b"started\n")]

    backend.cancel(name)
    pod.goes()

    assert list(output.read()) == []
    [remark] = remarks
    assert f"the last lines of pod {ana.namespace}/{pod.name} may be missing" in remark, remark


if __name__ == "__main__":
    with real_node.cluster_of_one_node(Path(sys.argv[1]), gpus=1) as cluster:
        cluster.set_policy({"a": {}}).serve()
        ana = Tenant(cluster)
        story(ana)
        a_container_is_removed_under_its_reader(ana)
        a_pod_goes_before_it_is_followed(ana)
