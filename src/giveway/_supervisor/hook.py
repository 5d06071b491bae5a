"""This is the parent process of one call of a hook. Like a run's, it outlives the server.

It runs the hook as the job's submitter, ends it at its time limit, and keeps what it printed.
"""

import contextlib
import json
import os
import select
import signal
import sys
import time

from giveway._protocol import frames
from giveway._protocol.run_files import KILL_AFTER, RunFiles
from giveway._protocol.units import show_duration
from giveway._supervisor import cgroup, tree
from giveway._supervisor import launch as launcher
from giveway._supervisor.launch import Launch

_KEPT_OUTPUT = 1 << 16
_LINES_IN_THE_JOBS_LOG = 10
_POLL_INTERVAL = 0.02


class HookLaunch(Launch):
    """A HookLaunch is a Launch, with what only a hook needs."""

    title: str
    """What to call the hook in a message, as in "the --on-exit command of job 7"."""
    run_folder: str
    time_limit: float
    ticket: str | None
    """A file that stands for this call. Whoever removes it makes the call, so only one does."""


def main() -> None:
    """Make one call. Stdin has a HookLaunch. If the hook fails, stdout says how."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    launch = HookLaunch(**json.load(sys.stdin))
    if launch.ticket and not _take(launch.ticket):
        return
    tree.adopt_orphans()
    failure, output = _run(launch)
    if launch.cgroup:
        cgroup.remove(launch.cgroup)
    with contextlib.suppress(OSError):
        _keep(launch, failure, output)
    if failure:
        print(failure)


def _take(ticket: str) -> bool:
    try:
        os.unlink(ticket)
    except FileNotFoundError:
        return False
    folder = os.open(os.path.dirname(ticket), os.O_RDONLY)
    os.fsync(folder)  # It must not come back after a power cut.
    os.close(folder)
    return True


def _run(launch: HookLaunch) -> tuple[str | None, bytes]:
    """Run the hook until nothing of it is left. Return how it failed, and its last output."""
    pipe, child_end = os.pipe()
    os.set_blocking(pipe, False)
    launch.give_to_submitter(child_end)
    main_pid = launcher.start(launch, (os.open(os.devnull, os.O_RDONLY), child_end, child_end))
    deadline = time.monotonic() + launch.time_limit
    statuses: dict[int, int] = {}
    output = b""
    was_stopped = False
    is_alive = True
    while is_alive:
        select.select([pipe], [], [], _POLL_INTERVAL)
        is_alive = _reap(statuses)
        with contextlib.suppress(BlockingIOError):
            output = (output + os.read(pipe, _KEPT_OUTPUT))[-_KEPT_OUTPUT:]
        if is_alive and time.monotonic() > deadline:
            for process in tree.read_tree().descendants():
                process.send(signal.SIGKILL if was_stopped else signal.SIGTERM)
            deadline = time.monotonic() + KILL_AFTER
            was_stopped = True
    if was_stopped:
        return f"was stopped at its time limit of {show_duration(launch.time_limit)}", output
    code = os.waitstatus_to_exitcode(statuses[main_pid])
    if code < 0:
        return f"was killed by signal {-code}", output
    return f"failed with exit code {code}" if code else None, output


def _reap(statuses: dict[int, int]) -> bool:
    """Collect the children that have exited, and return whether any is still alive."""
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            statuses.setdefault(*child)
    except ChildProcessError:
        return False
    return True


def _keep(launch: HookLaunch, failure: str | None, output: bytes) -> None:
    """Add the call to the run's log of hooks, and a failure to the job's own log too."""
    files = RunFiles(launch.run_folder)
    if output and not output.endswith(b"\n"):
        output += b"\n"
    summary = f"giveway: {launch.title} {failure or 'succeeded'}.\n".encode()
    files.restore_folder()
    with open(os.open(files.hooks, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as log:
        launch.give_to_submitter(log.fileno())
        log.write(output + summary)
    if failure:
        last_lines = output.splitlines(keepends=True)[-_LINES_IN_THE_JOBS_LOG:]
        text = b"".join([summary, *(b"  " + line for line in last_lines)])
        # A job that never ran has no log, and none is made.
        with open(os.open(files.output, os.O_WRONLY | os.O_APPEND), "wb") as log:
            log.write(frames.frame(frames.STDERR, text))
