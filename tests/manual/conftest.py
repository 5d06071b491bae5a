import pytest

from tests.drivers.kubernetes.conftest import cluster, own_cluster, plane, programs  # noqa: F401
from tests.drivers.local.conftest import machine  # noqa: F401
from tests.manual.pages import Reader


@pytest.fixture
def reader(machine):  # noqa: F811
    return Reader(machine)
