"""This module lists the plugins that order the tests, and give them their fixtures."""

import os
import signal

pytest_plugins = [
    "tests.ordering",
    "tests.fixtures",
    "tests.drivers.local.fixtures",
    "tests.drivers.kubernetes.fixtures",
]

# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whoever runs the tests may have made their own cluster the default, and no test may reach that.
os.environ["GIVEWAY_BACKEND"] = "local"
