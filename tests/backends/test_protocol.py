"""The backends have one interface, and what they return is of the types that it states."""

import ast
import inspect
from pathlib import Path

import msgspec
import pytest

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes import KubernetesBackend
from giveway._backends.local import LocalBackend
from giveway._cli import commands
from giveway._protocol.errors import UserError
from giveway._protocol.status import DryRunStatus, JobStatus, JobStory, SchedulerStatus
from tests.support import eventually


def assert_is(shape, value):
    """Conversion checks the types and drops unknown keys, so nothing may be lost in it."""
    assert msgspec.convert(value, shape) == value


def test_only_serve_doctor_check_and_use_ask_where_they_run():
    """One starts a driver, two examine this machine, and one chooses. The rest have a backend."""
    telltales = {"names_a_cluster", "kubernetes", "kubeconfig", "ask", "find_home"}
    askers = set()
    for path in Path(inspect.getfile(commands)).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if getattr(node, "id", None) in telltales or getattr(node, "attr", None) in telltales:
                askers.add(path.stem)

    assert askers == {"serve", "doctor", "check", "use"}


def test_a_job_runs_through_the_local_backend(machine):
    machine.serve()
    backend = LocalBackend(machine.home, pytest.fail)
    spec = JobSpec(
        ["sh", "-c", "echo $GREETING $CUDA_VISIBLE_DEVICES; exit 3"],
        folder=str(machine.work),
        environment={"GREETING": "hello", "PATH": machine.environment["PATH"]},
        gpus=2,
    )

    dry_run = backend.dry_run(spec)
    submitted = backend.submit(spec)
    *_, ended = backend.watch(submitted["id"], known=submitted)

    assert dry_run["cards"] == submitted["cards"] == [0, 1]
    assert (ended["state"], ended["exit_code"]) == ("failed", 3)
    assert list(backend.open_output(ended["id"], 1).read()) == [(1, b"hello 0,1\n")]
    assert_is(DryRunStatus, dry_run)
    assert_is(JobStatus, submitted)
    assert_is(JobStatus, ended)
    assert_is(JobStory, backend.why(ended["id"]))
    assert_is(SchedulerStatus, backend.status())


def test_the_kubernetes_backend_returns_the_same_types(cluster):
    cluster.add_nodes(1).set_policy({"a": {}}).serve()
    running = cluster.submit("first", 8)
    backend = KubernetesBackend(cluster.plane.kubeconfig, None, None, pytest.fail)
    eventually(lambda: backend.why(running.id)["state"] == "running")
    waiting = cluster.submit("second", 8).waits("Unschedulable")
    eventually(lambda: len((cluster.status() or {}).get("jobs", ())) == 2)

    assert_is(SchedulerStatus, backend.status())
    assert_is(JobStory, backend.why(running.id))
    assert_is(JobStory, backend.why(waiting.id))


def test_what_a_backend_cannot_do_is_refused_with_advice():
    backend = KubernetesBackend(None, None, None, pytest.fail)

    with pytest.raises(
        UserError, match=r"cannot attach to a job on Kubernetes\. Use 'kubectl attach'"
    ):
        backend.attach("train")
