"""This is the program that a function's job runs, where it shares the files of its caller."""

import os
import sys
from functools import partial
from pathlib import Path

from giveway.jobs._call_files import read_call
from giveway.jobs._call_folder import CallFolder, write_private
from giveway.jobs._calling import make_call


def main() -> int:
    folder = CallFolder(Path(sys.argv[1]))
    job_id = os.environ["GIVEWAY_JOB_ID"]
    attempt = int(os.environ["GIVEWAY_ATTEMPT"])
    outcome = folder.outcome(job_id, attempt)
    if not folder.call.exists():
        # An executor removes a call once it has returned. A rerun must not cost that result.
        earlier = folder.outcome(job_id, attempt - 1)
        if earlier.exists():
            os.link(earlier, outcome)
            print("giveway: this call has returned before, and keeps its result.", file=sys.stderr)
            return 0
        sys.exit(f"giveway: {folder.call} has been removed. Submit the call again from Python.")

    return make_call(partial(read_call, folder), partial(write_private, outcome))


if __name__ == "__main__":
    sys.exit(main())
