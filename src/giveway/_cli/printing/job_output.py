"""This module prints what a job has printed: all of it, its last lines, or what is new."""

from __future__ import annotations

import sys
from collections import deque
from typing import TYPE_CHECKING

from giveway._cli.printing.output import plain, remark
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._backends.protocol import AttemptOutput, Backend
    from giveway._protocol.status import RunStatus

_STDERR = 2


class OutputCopier:
    """This copies what a job has printed, attempt after attempt, from where it last left off."""

    def __init__(self, backend: Backend, job_id: str, *, merged: bool) -> None:
        """With `merged`, all goes to standard output, and a remark divides the attempts."""
        self._backend = backend
        self._job_id = job_id
        self._merged = merged
        self._is_mid_line = False
        self._attempt = 1
        self._reader = backend.open_output(job_id, self._attempt)
        self._ended_runs: dict[int, RunStatus] = {}

    def copy_up_to(self, last_attempt: int) -> None:
        while self._attempt <= last_attempt:
            for stream, data in self._reader.read():
                self._write(data, is_error=stream == _STDERR)
            if self._attempt == last_attempt:
                return
            if self._merged:
                self._divide_attempts(self._attempt)
            self._attempt += 1
            self._reader = self._backend.open_output(self._job_id, self._attempt)

    def copy_tail(self, last_attempt: int, count: int) -> None:
        """Copy only the last lines so far. `copy_up_to` can go on from there."""
        if not last_attempt:
            return
        self._attempt = attempt = last_attempt
        self._reader = self._backend.open_output(self._job_id, attempt)
        tails = {attempt: last_lines(self._reader, count)}
        while (count := count - len(tails[attempt])) and attempt > 1:
            attempt -= 1
            tails[attempt] = last_lines(self._backend.open_output(self._job_id, attempt), count)
        for attempt, lines in sorted(tails.items()):
            if lines:
                self._write(b"".join(lines))
            if attempt < last_attempt:
                self._divide_attempts(attempt)

    def end_line(self) -> None:
        """Finish a line in the middle of which the job was stopped."""
        if self._is_mid_line:
            self._write(b"\n")

    def _divide_attempts(self, attempt: int) -> None:
        self.end_line()
        if attempt not in self._ended_runs:
            try:
                runs = self._backend.why(self._job_id).get("runs", [])
            except UserError:
                runs = []  # The server has gone. That must not cost the job's output.
            self._ended_runs = {run["attempt"]: run for run in runs if run["ended_at"]}
        run = self._ended_runs.get(attempt)
        reason = run.get("reason") if run else None
        why = f": {reason['text']}" if reason else ""
        remark(plain(f"attempt {attempt} of job {self._job_id} ended{why}. The next follows."))

    def _write(self, data: bytes, *, is_error: bool = False) -> None:
        stream = sys.stderr if is_error and not self._merged else sys.stdout
        stream.buffer.write(data)
        stream.buffer.flush()
        self._is_mid_line = not data.endswith(b"\n")


def last_lines(output: AttemptOutput, count: int) -> list[bytes]:
    """Read an attempt's output to its end, and return its last lines with their line ends."""
    lines: deque[bytes] = deque(maxlen=count)
    unfinished = bytearray()
    for _, data in output.read():
        whole, line_end, rest = data.rpartition(b"\n")
        if line_end:
            lines.extend(line + b"\n" for line in (bytes(unfinished) + whole).rsplit(b"\n", count))
            unfinished.clear()
        unfinished += rest
    if unfinished:
        lines.append(bytes(unfinished))
    return list(lines)
