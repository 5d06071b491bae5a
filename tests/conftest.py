"""This module lists the fixtures that any test may use."""

pytest_plugins = [
    "tests.fixtures",
    "tests.drivers.local.fixtures",
    "tests.drivers.kubernetes.fixtures",
]
