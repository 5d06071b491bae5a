"""This module gives notice to the test's own process, with files in place of a server."""

import os
import signal

import pytest

from giveway.checkpoint import _discovery as discovery
from giveway.checkpoint import _notice as notice


@pytest.fixture
def give_notice(tmp_path, monkeypatch):
    for name in ("notice", "saved", "watching"):
        monkeypatch.setenv(f"GIVEWAY_{name.upper()}_FILE", str(tmp_path / name))
    monkeypatch.setattr(notice, "_POLL_INTERVAL", 0)
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def as_a_new_process():
        (tmp_path / "notice").unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, handler)
        discovery.find_client.cache_clear()
        notice.watcher.__init__()

    def give_notice(how="file"):
        if how == "file":
            (tmp_path / "notice").write_text("{}")
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    give_notice.clear = as_a_new_process
    as_a_new_process()
    yield give_notice
    as_a_new_process()
