import pytest

from tests.manual.pages import Reader


@pytest.fixture
def reader(machine):
    return Reader(machine)
