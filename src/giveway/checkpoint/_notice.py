"""Hearing that the job is to stop, and stopping."""

import contextlib
import os
import signal
import sys
import time
from types import FrameType

from giveway._protocol.save_report import SaveReport
from giveway.checkpoint._errors import warn
from giveway.checkpoint._links import find_link
from giveway.checkpoint._ranks import ALONE, Ranks

GAVE_WAY = 75
"""The exit code of a run that stopped on notice. It is not 0, or the run would look finished."""

_LOOK_EVERY = 0.01
_WAIT_IN_STEPS_OF = 0.1
_OWN_NOTICE_COMES_WITHIN = 10.0


class _Lookout:
    """What this process has heard."""

    def __init__(self) -> None:
        self.watching = self.terminated = False
        self.next_look = 0.0
        self.last_save_took: float | None = None
        self._earlier_handler: object = None

    def watch(self, ranks: Ranks) -> None:
        if self.watching:
            return
        self.watching, link = True, find_link()
        if link.scheduled:
            self._earlier_handler = signal.getsignal(signal.SIGTERM)
            self.take_sigterm()
            os.register_at_fork(after_in_child=self._give_sigterm_back)
            if ranks.reports:
                link.watching()

    def take_sigterm(self) -> None:
        if find_link().scheduled:
            with contextlib.suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self.terminated, self.next_look = True, 0.0
        if callable(self._earlier_handler):
            self._earlier_handler(number, frame)

    def _give_sigterm_back(self) -> None:
        """A pool ends its workers with it."""
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            earlier = self._earlier_handler
            signal.signal(signal.SIGTERM, earlier if callable(earlier) else signal.SIG_DFL)


lookout = _Lookout()


def has_notice() -> bool:
    """Whether the job has been asked to save and stop. Cheap enough to call at every step."""
    if (now := time.monotonic()) < lookout.next_look:
        return False
    lookout.watch(ALONE)
    lookout.next_look = now + _LOOK_EVERY
    if noticed := lookout.terminated or find_link().has_notice():
        lookout.next_look = 0.0
    return noticed


def give_way() -> None:
    """Say that all is saved, so that the GPUs go at once, and exit with code 75.

    In a pod it first waits to be evicted, and returns if the notice is withdrawn instead.
    """
    give_way_together(ALONE)


def give_way_together(ranks: Ranks) -> None:
    link = find_link()
    lookout.watch(ranks)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if ranks.reports:
        link.saved(SaveReport(lookout.last_save_took))
        if lookout.terminated:
            link.flush()
    # A launcher kills the other ranks when one exits, so none may before the report is out.
    ranks.any(False)
    if link.in_a_pod and _is_spared(ranks):
        link.take_back()
        if not ranks.rank:
            warn("the notice is withdrawn, and this job runs on.")
        return
    sys.exit(GAVE_WAY)


def _is_spared(ranks: Ranks) -> bool:
    """A pod that exited before its eviction would count as its Job's own failure."""
    try:
        while not lookout.terminated:
            if not ranks.any(has_notice()):
                return True
            time.sleep(_WAIT_IN_STEPS_OF)
    except RuntimeError:
        # Another rank has been evicted. If this one is not to be, its launcher starts it again.
        give_up_at = time.monotonic() + _OWN_NOTICE_COMES_WITHIN
        while not lookout.terminated and (has_notice() or time.monotonic() < give_up_at):
            time.sleep(_WAIT_IN_STEPS_OF)
    return False


def report_save(ranks: Ranks, took: float) -> None:
    """A job that watches will say when it has stopped. Any other is stopped for this save."""
    lookout.last_save_took, link = took, find_link()
    if ranks.reports:
        link.saved(SaveReport(took, continues=lookout.watching or not link.has_notice()))
