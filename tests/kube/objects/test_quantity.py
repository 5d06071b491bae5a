"""These tests check the parsing of quantities."""

import pytest

from giveway._kube.objects.quantity import thousandths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("100m", 100),
        ("1.5", 1500),
        (2, 2000),
        ("1n", 1),
        ("1Ki", 1_024_000),
        ("1e3", 10**6),
        ("1E", 10**21),
    ],
)
def test_quantities(text, expected):
    assert thousandths(text) == expected
