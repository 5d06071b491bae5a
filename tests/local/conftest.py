import tempfile
from pathlib import Path

import pytest

from tests.local.harness import Machine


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
