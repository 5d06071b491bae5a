import pytest

from tests.kube.translate.dra.fleet import Fleet


@pytest.fixture
def fleet():
    fleet = Fleet()
    yield fleet
    fleet.offers.close()
