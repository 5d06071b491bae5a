"""This is the program that a function's job runs in a pod. It prints the outcome to its log."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from giveway.jobs._call_files import load_packed_call
from giveway.jobs._call_lines import VARIABLE, write_lines
from giveway.jobs._calling import make_call


def main() -> int:
    mark = sys.argv.pop()
    call = os.environ.pop(VARIABLE)  # The function's own children have no use for it.
    # The function may redirect its output, and the outcome still has to reach the log.
    with open(os.dup(1), "wb", buffering=0) as log:

        @contextlib.contextmanager
        def outcome() -> Iterator[BinaryIO]:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            with write_lines(log, mark) as file:
                yield file

        return make_call(lambda: load_packed_call(call), outcome)


if __name__ == "__main__":
    sys.exit(main())
