"""This fixture gives each story a cluster."""

import pytest

from tests.engine.harness import Cluster


@pytest.fixture
def cluster():
    """After the story ends, time runs on, to catch loops."""
    cluster = Cluster()
    yield cluster
    cluster.settle()
