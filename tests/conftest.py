"""This module lists the plugins that order the tests, and give them their fixtures."""

pytest_plugins = [
    "tests.ordering",
    "tests.fixtures",
    "tests.drivers.local.fixtures",
    "tests.drivers.kubernetes.fixtures",
]
