"""These fixtures give a test one machine, and a stand-in for its NVIDIA driver."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.drivers.local.harness import Machine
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


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    compiler = shutil.which("cc") or lacking("a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("stand_in_nvml.c")
    subprocess.run(
        [compiler, "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


@pytest.fixture
def set_cards(machine, nvml_library, monkeypatch):
    """Return a function that sets what NVML reports, a line for each card."""
    path = machine.folder / "cards"
    search = os.pathsep.join(filter(None, [str(nvml_library), os.environ.get("LD_LIBRARY_PATH")]))
    for name, value in {"LD_LIBRARY_PATH": search, "STAND_IN_CARDS": str(path)}.items():
        machine.environment[name] = value
        monkeypatch.setenv(name, value)

    def set_cards(*lines):
        path.with_suffix(".new").write_text("\n".join(lines))
        path.with_suffix(".new").replace(path)

    return set_cards
