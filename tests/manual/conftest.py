import pytest

from tests.kubernetes.conftest import cluster, own_cluster, plane, programs  # noqa: F401
from tests.local.conftest import machine  # noqa: F401
from tests.manual.pages import Reader


@pytest.fixture
def reader(machine):  # noqa: F811
    return Reader(machine)
