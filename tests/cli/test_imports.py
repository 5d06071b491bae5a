"""A command imports only what it uses, since imports are most of the time that it takes."""

import os
import subprocess
import sys

import pytest

from tests.support import giveway

TRACE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}

# Each of these would add milliseconds to a start that takes a few dozen.
SLOW_TO_IMPORT = {
    "asyncio",
    "dataclasses",
    "email",
    "http",
    "inspect",
    "logging",
    "shutil",
    "subprocess",
}
PARTS_OF_A_CLIENT = {"giveway._cli", "giveway._backends", "giveway._protocol"}
PARTS_OF_A_SCHEDULER = {"giveway._engine", "giveway._drivers", "giveway._service", "giveway._store"}


def imported_by(done):
    """Return the modules that a traced process imported."""
    assert done.returncode == 0, done
    lines = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip() for line in lines[1:]}


@pytest.mark.parametrize("options", [[], ["-d"]], ids=["attached", "detached"])
def test_run_imports_no_library_and_nothing_slow(machine, options):
    machine.serve()
    bare_python = subprocess.run(
        [sys.executable, "-c", ""], env=os.environ | TRACE_IMPORTS, capture_output=True, text=True
    )

    done = machine.attempt("run", *options, "true", environment=TRACE_IMPORTS)

    modules = imported_by(done) - imported_by(bare_python)
    packages = {module.partition(".")[0] for module in modules}
    assert packages - sys.stdlib_module_names == {"giveway"}
    assert not packages & SLOW_TO_IMPORT
    assert "-d" not in options or "pathlib" not in packages
    parts = {
        module for module in modules if module.startswith("giveway.") and module.count(".") == 1
    }
    assert parts == PARTS_OF_A_CLIENT


def test_why_on_kubernetes_imports_no_engine(cluster):
    cluster.add_nodes(1)
    pod = cluster.submit("train")

    done = giveway(
        "why", pod.id, "--kubeconfig", cluster.plane.kubeconfig, env=os.environ | TRACE_IMPORTS
    )

    modules = imported_by(done)
    assert "is waiting" in done.stdout
    assert "giveway._backends.kubernetes" in modules
    assert not modules & (PARTS_OF_A_SCHEDULER | {"sqlalchemy", "alembic"})
