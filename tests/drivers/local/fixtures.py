"""These fixtures give a test one machine, and a stand-in for its NVIDIA driver."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.drivers.local.harness import TELL, Machine
from tests.support import lacking


@pytest.fixture
def machine():
    # Not pytest's own folder, which other users cannot enter.
    with tempfile.TemporaryDirectory(prefix="giveway-test-", ignore_cleanup_errors=True) as name:
        Path(name).chmod(0o755)
        machine = Machine(Path(name))
        yield machine
        machine.clear_away()
        if machine.server:
            assert "Traceback" not in machine.log(), machine.log()


@pytest.fixture
def as_root():
    if os.geteuid():
        lacking("root")


@pytest.fixture
def standing_hook(machine):
    """Give later jobs a hook, and return a function that lists its calls so far."""
    hook = machine.folder / "hook"
    hook.write_text(f"#!/bin/sh\n{TELL}\n")
    hook.chmod(0o755)
    machine.environment["GIVEWAY_HOOK"] = str(hook)
    calls = machine.work / "calls"
    return lambda: calls.read_text().splitlines() if calls.exists() else []


@pytest.fixture
def set_date(machine):
    """Return a function that sets the server's date so many seconds ahead of everyone else's."""
    ahead = machine.folder / "date-ahead"
    machine.server_patch = (
        "import os, time; real = time.time\n"
        f"time.time = lambda: real() + float(os.readlink({str(ahead)!r}))"
    )

    def set_date(seconds):
        ahead.with_suffix(".new").symlink_to(str(seconds))
        ahead.with_suffix(".new").replace(ahead)

    set_date(0)
    return set_date


def _build(tmp_path_factory, source, library):
    """Compile a stand-in into a folder of its own, and return that folder."""
    compiler = shutil.which("cc") or lacking("a C compiler")
    folder = tmp_path_factory.mktemp("library")
    source = Path(__file__).with_name("stand_ins") / source
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", folder / library], check=True)
    return folder


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return _build(tmp_path_factory, "nvml.c", "libnvidia-ml.so.1")


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    return _build(tmp_path_factory, "cuda.c", "libcuda.so.1")


@pytest.fixture
def set_variables(machine, monkeypatch):
    """Return a function that sets variables, for this process and for the machine's commands."""

    def set_variables(**variables):
        for name, value in variables.items():
            machine.environment[name] = str(value)
            monkeypatch.setenv(name, str(value))

    return set_variables


def _search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))


@pytest.fixture
def set_cards(machine, nvml_library, set_variables, monkeypatch):
    """Return a function that sets what NVML reports. stand_ins/cards.h describes its lines."""
    path = machine.folder / "cards"
    set_variables(LD_LIBRARY_PATH=_search_path(nvml_library), STAND_IN_CARDS=path)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        machine.environment.pop(name, None)
        monkeypatch.delenv(name, raising=False)

    def set_cards(*lines):
        path.with_suffix(".new").write_bytes(os.fsencode("\n".join(lines)))
        path.with_suffix(".new").replace(path)

    return set_cards


@pytest.fixture
def set_cuda_cards(machine, set_cards, cuda_library, set_variables):
    """Return a function like `set_cards`, whose cards CUDA has too, with UUIDs of the real form."""
    use = machine.folder / "use"
    use.mkdir()
    set_variables(LD_LIBRARY_PATH=_search_path(cuda_library), STAND_IN_USE=use)

    def set_cuda_cards(*lines):
        set_cards(*(f"{line} id={int(line.split()[0]):03d}abcde" for line in lines))

    return set_cuda_cards
