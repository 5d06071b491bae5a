"""What a user installs: the wheel, and the systemd unit."""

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
from tests.drivers.local.harness import Machine
from tests.support import ROOT, lacking


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The command, from a wheel."""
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


def test_the_wheel_runs_the_demo_and_a_job_an_audit_and_a_replay(installed, tmp_path):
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

    machine = Machine(tmp_path)
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "2"
    giveway = partial(machine.giveway, program=[installed])
    try:
        assert giveway("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"
    finally:
        machine.clear_away()
    nodes = {"kind": "List", "items": [node("n0") | {"kind": "Node"}]}
    (machine.work / "cluster.json").write_text(json.dumps(nodes))
    giveway("audit", "cluster.json", "--html=audit.html")
    giveway("simulate", ROOT / "examples/jobs.csv", "--nodes=10x8", "--no-sizing", "--html=if.html")
    assert "8 GPUs" in (machine.work / "audit.html").read_text()
    assert "Mean delay" in (machine.work / "if.html").read_text()


def test_systemd_accepts_the_unit(tmp_path):
    analyze = shutil.which("systemd-analyze") or lacking("systemd-analyze")
    text = (ROOT / "deploy/systemd/giveway.service").read_text()
    unit = tmp_path / "giveway.service"
    unit.write_text(text.replace("/opt/giveway/bin", sysconfig.get_path("scripts")))

    done = subprocess.run([analyze, "verify", "--man=no", unit], capture_output=True, text=True)

    assert done.returncode == 0
    assert "giveway" not in done.stdout + done.stderr
