"""The wheel is whole, with no checkout beside it, and systemd accepts the unit."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import partial

import pytest

from tests.drivers.kubernetes.harness.manifests import node
from tests.manual.pages import SCOLDING, Reader, block
from tests.support import ROOT, eventually, lacking


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Build the wheel, install it in a new environment, and return its `giveway` program."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    elsewhere = tmp_path / "elsewhere"
    python = elsewhere / "bin/python"
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", elsewhere], check=True)
    [wheel] = tmp_path.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    # Dependencies are borrowed, so that no network is needed. The source tree stays out of reach.
    [packages] = elsewhere.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return elsewhere / "bin/giveway"


@pytest.fixture
def newcomer(installed, machine):
    """Return a reader of the manual whose `giveway` and `python` are those of the wheel."""
    reader = Reader(machine)
    machine.environment["PATH"] = os.pathsep.join([str(installed.parent), os.defpath])
    machine.environment.pop("PYTHONPATH", None)
    return reader


@pytest.mark.slow
def test_the_first_steps_of_the_readme_need_no_checkout(newcomer, installed):
    package = newcomer.types("python -c 'import giveway; print(giveway.__file__)'")
    assert package.startswith(str(installed.parent.parent))
    first_steps = block("README", "giveway why 1")
    until_it_trains = 'until [ "$(giveway logs 1)" ]; do sleep 0.1; done'

    output = newcomer.types(first_steps.replace("sleep 3", until_it_trains))

    assert not SCOLDING.search(output), output
    for phrase in ("giving way to job 2", "GPU-hours", "http://127.0.0.1:", "Mean delay"):
        assert phrase in output


def test_the_wheel_writes_out_the_examples_the_unit_and_the_starter_policies(newcomer):
    newcomer.types("giveway examples")

    folder = newcomer.file("giveway-examples")
    written = files_in(folder)
    assert written == files_in(ROOT / "examples") | files_in(ROOT / "deploy")
    assert {"systemd/giveway.service", "helm/giveway/templates/_helpers.tpl"} <= set(written)
    for policy in ("policy.yaml", "systemd/policy.yaml"):
        assert "is valid" in newcomer.types(f"giveway check {folder / policy}")
    assert json.loads(newcomer.types("giveway schema"))["properties"]


def files_in(folder):
    """Return the content of each file under a folder, by its relative path."""
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def test_the_wheel_runs_the_demo(installed, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    demo = subprocess.run(
        [installed, "demo"],
        cwd=scratch,
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )

    assert (demo.returncode, demo.stderr) == (0, "")
    saved = re.search(r"saves at step (\d+)", demo.stdout)[1]
    assert f"resumes from step {saved}." in demo.stdout
    assert "repeated 0 steps and skipped 0" in demo.stdout
    assert "no save" not in " ".join(demo.stdout.split())
    assert not list(scratch.iterdir())


def test_the_wheel_runs_a_job_and_writes_its_pages(installed, machine):
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "2"
    giveway = partial(machine.giveway, program=[installed])
    assert giveway("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"
    nodes = {"kind": "List", "items": [node("n0") | {"kind": "Node"}]}
    (machine.work / "cluster.json").write_text(json.dumps(nodes))
    giveway("audit", "cluster.json", "--html=audit.html")
    giveway("simulate", ROOT / "examples/jobs.csv", "--nodes=10x8", "--no-sizing", "--html=if.html")
    assert "8 GPUs" in (machine.work / "audit.html").read_text()
    assert "Mean delay" in (machine.work / "if.html").read_text()


def test_the_helpers_work_with_none_of_the_dependencies(installed, machine):
    [packages] = installed.parent.parent.glob("lib/*/site-packages")
    # With -S, Python does not read the file that lends the dependencies.
    alone = f"PYTHONPATH={packages} {installed.with_name('python')} -S"
    machine.serve(gpus=1)
    assert machine.submit(f"{alone} -c 'import msgspec'").exit_code() == 1

    script = f"exec env {alone} -u {ROOT / 'examples/train_loop.py'} 100000"
    job = machine.submit(script, "--checkpoint on-notice")
    eventually(job.standard_output)
    assert machine.submit("true", "--tier critical").exit_code() == 0

    assert job["at_notice"] == "saved"


@pytest.mark.parametrize("name", ["giveway.service", "giveway-slurm.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    analyze = shutil.which("systemd-analyze") or lacking("systemd-analyze")
    text = (ROOT / "deploy/systemd" / name).read_text()
    unit = tmp_path / name
    unit.write_text(text.replace("/opt/giveway/bin", sysconfig.get_path("scripts")))

    done = subprocess.run([analyze, "verify", "--man=no", unit], capture_output=True, text=True)

    assert done.returncode == 0
    assert "giveway" not in done.stdout + done.stderr
