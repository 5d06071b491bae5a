"""Following a job to its end, through restarts of the job and of the server."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from giveway._cli.printing.output import ranges, remark
from giveway._protocol import frames
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.output_log import OutputReader
from giveway._protocol.run_files import RunFiles
from giveway._protocol.units import show_duration, show_memory

JobReport = dict[str, Any]

EXIT_CODES = {"cancelled": 130, "timed-out": 124, "preempted": 75, "reclaimed": 75}
_UNKNOWN_EXIT = 125
_LONGEST_POLL = 30.0
_OUTPUT_POLL = 0.1
_RECONNECT_EVERY = 0.2
_REVIVE_AFTER = 10.0


def watch(
    home: Home, job_id: str, *, for_output: bool = False, known: JobReport | None = None
) -> Iterator[JobReport]:
    """The job at each change, and often while there may be output. `known` was just submitted."""
    revision = ""
    lost_at = None
    while True:
        printing = for_output and known is not None and known["state"] != "waiting"
        within = _OUTPUT_POLL if printing else _LONGEST_POLL
        try:
            reply = ask(
                home, "watch", job=job_id, revision=revision, within=within, for_output=for_output
            )
            known, revision, lost_at = reply["job"], reply["revision"], None
        except NoServer as missing:
            if known is None:
                raise
            lost_at = _await_server(home, missing, lost_at)
        assert known is not None
        yield known
        if known["ended_at"] is not None:
            return


def _await_server(home: Home, missing: NoServer, lost_at: float | None) -> float:
    if lost_at is None:
        remark("the server has gone; the job is kept, and this waits for the server to return")
        return time.monotonic()
    if not home.path.is_dir():
        raise UserError(f"{home.path} has been removed, and the job's record with it.")
    time.sleep(_RECONNECT_EVERY)
    if missing.crashed and time.monotonic() - lost_at > _REVIVE_AFTER:
        from giveway._backends.autostart import start_server

        try:
            start_server(home, missing)
        except UserError:
            return time.monotonic()
    return lost_at


class Output:
    """Copies what a job has printed, attempt after attempt, from where it last left off."""

    def __init__(self, home: Home, job_id: str, *, merged: bool) -> None:
        self._home, self._job_id, self._merged = home, job_id, merged
        self._is_mid_line = False
        self._turn_to(1)

    def copy(self, attempts: int) -> None:
        while self._attempt <= attempts:
            for channel, text in self._reader.read():
                self._write(sys.stderr if channel == frames.STDERR else sys.stdout, text)
            if self._attempt == attempts:
                return
            if self._merged and self._is_mid_line:
                self._write(sys.stdout, b"\n")  # It was stopped in the middle of a line.
            self._turn_to(self._attempt + 1)

    def _turn_to(self, attempt: int) -> None:
        files = RunFiles(str(self._home.run_folder(self._job_id, attempt)))
        self._attempt, self._reader = attempt, OutputReader(files, _remark_on_gap)

    def _write(self, stream: TextIO, text: bytes) -> None:
        buffer = (sys.stdout if self._merged else stream).buffer
        buffer.write(text)
        buffer.flush()
        self._is_mid_line = not text.endswith(b"\n")


def _remark_on_gap(size: int) -> None:
    lost = show_memory(max(1, round(size / 2**20)))
    remark(f"about {lost} of output is left out here, being past the policy's retention.output")


def narrator() -> Callable[[JobReport], None]:
    """Remarks on each change in a job that its owner would wonder about."""
    last: tuple[object, ...] = ()

    def narrate(job: JobReport) -> None:
        nonlocal last
        state, reason = job["state"], job["reason"] or {"kind": "", "text": "just submitted"}
        warned = job["idle"] and job["idle"]["stop_at"] and state == "running"
        now = (state, job["attempts"], reason["kind"], bool(warned))
        if now == last:
            return
        waited, last = bool(last), now
        name = f"job {job['id']}"
        if state == "waiting":
            remark(f"{name} is waiting: {reason['text']}")
        elif warned:
            remark(
                f"{name} is idle: {job['idle']['text']}. To keep it: giveway snooze {job['id']} 8h"
            )
        elif state == "running" and (waited or job["virtual"]):
            again = f" again (attempt {job['attempts']})" if job["attempts"] > 1 else ""
            remark(f"{name} is running{again} on {where(job)}")
        elif state == "stopping" and reason["kind"] != "cancelled":
            left = show_duration(job["stop_at"] - time.time())
            remark(f"{name} has {left} to stop: {reason['text']}")

    return narrate


def where(job: JobReport) -> str:
    if not job["cards"]:
        return "no GPU"
    kind = "virtual GPU" if job["virtual"] else "GPU"
    return f"{kind}{'s' if len(job['cards']) > 1 else ''} {ranges(job['cards'])}"


def exit_code_of(job: JobReport) -> int:
    """The job's own exit code, or one that says why it has none."""
    if job["exit_code"] is not None:
        return int(job["exit_code"])
    remark(f"job {job['id']} did not finish ({job['state']}): {job['reason']['text']}")
    return EXIT_CODES.get(job["state"], _UNKNOWN_EXIT)
