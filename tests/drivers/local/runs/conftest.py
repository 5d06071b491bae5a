import os

import pytest

from tests.support import lacking


@pytest.fixture
def as_root():
    if os.geteuid():
        lacking("root")
