"""These functions run as jobs. Each job imports this module, so it imports little."""

import os
import time
from pathlib import Path


def hold(name="go", value=None):
    """Say that the call has started, and run until a file of this name appears."""
    Path(f"started-{os.environ['GIVEWAY_JOB_ID']}-{os.environ['GIVEWAY_ATTEMPT']}").touch()
    while not os.path.exists(name):
        time.sleep(0.02)
    return value


def attempt():
    return int(os.environ["GIVEWAY_ATTEMPT"])


def throw(kind, *arguments):
    raise kind(*arguments)


class TwoPartError(Exception):
    """This can be pickled but not unpickled, like many exceptions of libraries."""

    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)
