"""This module shows a sweep's progress to someone who follows it."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from giveway._cli.printing.output import remark
from giveway._cli.printing.phrases import describe_tasks, subject

if TYPE_CHECKING:
    from giveway._protocol.status import JobStatus

_SLOWS_DOWN_BY = 20
"""A line is due once a twentieth of the time so far has passed, so a long sweep prints few."""


class SweepProgress:
    """This remarks on a sweep's counts when they have changed."""

    def __init__(self) -> None:
        self._shown = ""
        self._began_at = self._shown_at = time.monotonic()

    def show(self, job: JobStatus) -> None:
        text = describe_tasks(job)
        now = time.monotonic()
        pause = 0 if sys.stderr.isatty() else (now - self._began_at) / _SLOWS_DOWN_BY
        if text != self._shown and job["ended_at"] is None and now - self._shown_at >= pause:
            remark(f"{subject(job)} has {text}")
            self._shown = text
            self._shown_at = now
