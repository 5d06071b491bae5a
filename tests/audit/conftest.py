import pytest

from tests.audit.dumps import Dump


@pytest.fixture
def dump(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    return Dump(tmp_path)
