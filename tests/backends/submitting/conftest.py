"""This fixture gives a test a user of its cluster."""

import pytest

from tests.backends.submitting.researcher import Researcher


@pytest.fixture
def ann(cluster):
    researcher = Researcher(cluster)
    yield researcher
    researcher.clear_away()
