"""This module detects that the job has been given notice, and makes it exit."""

import contextlib
import os
import signal
import sys
import time
from types import FrameType

from giveway._protocol.save_report import SaveReport
from giveway.checkpoint._client import Save
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import warn
from giveway.checkpoint._ranks import SINGLE_PROCESS, Ranks

GAVE_WAY = 75
"""The exit code of a run that stopped on notice. It is not 0, or the run would look finished."""

_POLL_INTERVAL = 0.01
_EVICTION_POLL_INTERVAL = 0.1
_OWN_NOTICE_TIMEOUT = 10.0


class _NoticeWatcher:
    """This is what the process knows of notice. It also takes SIGTERM as a notice."""

    def __init__(self) -> None:
        self.watching = False
        """Whether the script has begun to poll for notice."""
        self.terminated = False
        """Whether a SIGTERM has come."""
        self.gave_way = False
        self.next_poll = 0.0
        self.last_save_took: float | None = None
        self._previous_handler: object = None

    def watch(self, ranks: Ranks) -> None:
        """On the first call, handle SIGTERM and tell the scheduler that the job polls."""
        if self.watching:
            return
        self.watching = True
        client = find_client()
        if client.scheduled:
            self._previous_handler = signal.getsignal(signal.SIGTERM)
            self.install_sigterm_handler()
            os.register_at_fork(after_in_child=self._restore_sigterm_handler)
            if ranks.is_reporter:
                client.report_watching()

    def install_sigterm_handler(self) -> None:
        if find_client().scheduled:
            find_client().listen()
            with contextlib.suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, signum: int, frame: FrameType | None) -> None:
        self.terminated = True
        self.next_poll = 0.0
        if callable(self._previous_handler):
            self._previous_handler(signum, frame)

    def _restore_sigterm_handler(self) -> None:
        """Let SIGTERM end a forked child, since that is how a pool ends its workers."""
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            previous = self._previous_handler
            signal.signal(signal.SIGTERM, previous if callable(previous) else signal.SIG_DFL)


watcher = _NoticeWatcher()


def has_notice() -> bool:
    """Return whether the job has been asked to save and stop.

    It is cheap enough to call at every step. It is always false outside Giveway, unless a Slurm job
    has GIVEWAY_SLURM_NOTICE=1. Otherwise the first call makes SIGTERM count as notice.
    """
    now = time.monotonic()
    if now < watcher.next_poll:
        return False
    watcher.watch(SINGLE_PROCESS)
    watcher.next_poll = now + _POLL_INTERVAL
    if watcher.terminated or find_client().has_notice():
        watcher.next_poll = 0.0
        return True
    return False


def give_way() -> None:
    """Report that all is saved, so that the GPUs are freed at once, and exit with code 75.

    Call it after the save that `has_notice()` asked for. In a pod it first waits to be evicted,
    and returns if the notice is withdrawn instead. On Slurm's notice it requeues the job.
    """
    give_way_together(SINGLE_PROCESS)


def give_way_together(ranks: Ranks) -> None:
    client = find_client()
    watcher.watch(ranks)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if ranks.is_reporter:
        client.report_save(SaveReport(watcher.last_save_took))
        if watcher.terminated:
            client.flush()
    client.report_stopped()
    # A launcher kills the other ranks when one exits, so none may before the report is out.
    is_asked = ranks.any(client.is_asked_to_requeue())
    if client.requeues_itself:
        if ranks.is_reporter:
            client.requeue(is_asked=is_asked, is_terminated=lambda: watcher.terminated)
        with contextlib.suppress(RuntimeError):  # Slurm has ended another rank.
            ranks.barrier()
    # A pod that exited before its eviction would count as its Job's own failure.
    if client.in_pod and not _wait_for_eviction(ranks):
        client.retract_report()
        if ranks.rank == 0:
            warn("the notice is withdrawn, and this job runs on.")
        return
    watcher.gave_way = True
    sys.exit(GAVE_WAY)


def _wait_for_eviction(ranks: Ranks) -> bool:
    """Return True when this rank should exit, or False if the notice is withdrawn."""
    try:
        while not watcher.terminated:
            if not ranks.any(has_notice()):
                return False
            time.sleep(_EVICTION_POLL_INTERVAL)
    except RuntimeError:
        # Another rank has been evicted. If this one is not to be, its launcher starts it again.
        give_up_at = time.monotonic() + _OWN_NOTICE_TIMEOUT
        while not watcher.terminated and (has_notice() or time.monotonic() < give_up_at):
            time.sleep(_EVICTION_POLL_INTERVAL)
    return True


def report_save(ranks: Ranks, took: float, save: Save) -> None:
    """Report a checkpoint.

    A job that polls for notice says for itself when it has stopped. Any other job that is under
    notice is stopped because of this save.
    """
    watcher.last_save_took = took
    client = find_client()
    client.last_save = save
    if ranks.is_reporter:
        continues = watcher.watching or not client.has_notice()
        client.report_save(SaveReport(took, continues=continues))
