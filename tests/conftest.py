"""This module lists the plugins that order the tests, and give them their fixtures."""

import signal

pytest_plugins = [
    "tests.ordering",
    "tests.fixtures",
    "tests.drivers.local.fixtures",
    "tests.drivers.kubernetes.fixtures",
]

# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
