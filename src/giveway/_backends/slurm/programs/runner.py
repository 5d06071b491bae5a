"""This program is a job's batch script. It does for one job what a machine's server does for all.

It starts the command on each node, turns Slurm's signal into notice, and has the job queued again
after a preemption or for a retry. A waiting job outlasts an upgrade, so its name must not change.
"""

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from giveway._backends.exit_codes import NOT_EXECUTABLE, NOT_FOUND
from giveway._backends.slurm import variables
from giveway._backends.slurm.programs import node
from giveway._backends.slurm.records import OUTPUT_FILES, Record
from giveway._protocol import run_files
from giveway._protocol.errors import TRY_AGAIN
from giveway._protocol.save_report import read_save_report
from giveway._slurm import marks, notice
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError, UnreachableError
from giveway._slurm.jobs import Job

_UNKNOWN = 125
_TIMED_OUT = 124
_MOST_TURNS = 100
_SIGNAL_EARLY_BY = 65
"""Slurm may send its signal up to a minute before the time that was asked for."""
_TIME_TO_REQUEUE = 2 * run_files.KILL_AFTER
_LOOK_FOR_SAVES_EVERY = 0.2
_TRY_TO_REQUEUE_FOR = 300
_TRY_TO_REQUEUE_EVERY = 10
_SIGNAL_FOLLOWS_MARK_WITHIN = 60

_STOPS = {
    "preempted": "Slurm preempted it",
    "time-limit": "it reached its time limit",
    "requeued": "it was asked to stop and queue again",
}


class Runner:
    """A Runner sees one attempt of a job through."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._plan = record.plan
        job, self._task, number = variables.this_job()
        self._attempt = record.attempt(self._task, number)
        # One task of an array has the array's number, which to scontrol names all of its tasks.
        self._slurm_id = job if self._task is None else f"{job}_{self._task}"
        self._cluster = Cluster()
        self._signals: set[int] = set()
        self._cause: str | None = None
        """Why the job has been given notice, as a key of _STOPS."""
        self._stop_at = math.inf
        # Slurm's signal for a short limit may have come before this process could hear it.
        self._look_at = time.time() + (self._plan.spec.time_limit or math.inf) - self._plan.grace

    def run(self) -> int:
        """Return the exit code by which Slurm is to judge the job."""
        wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for heard in (signal.SIGTERM, signal.Signals[f"SIG{notice.SIGNAL}"]):
            signal.signal(heard, lambda number, _: self._signals.add(number))
        for number in range(self._plan.nodes):
            os.makedirs(self._attempt.files_of(number).folder, exist_ok=True)
        self._attempt.note(started_at=time.time(), nodes=os.environ["SLURM_JOB_NODELIST"])
        pipe = subprocess.PIPE
        with subprocess.Popen(
            self._command(), stdin=pipe, stdout=pipe, bufsize=0, env=self._environment()
        ) as nodes:
            endings = self._follow(nodes, wakeup)
            nodes.wait()  # Their standard input stays open, or they would read its end forever.
        return self._conclude(endings)

    def _command(self) -> list[str]:
        command = [sys.executable, "-P", "-m", node.__name__, str(self._record.path)]
        if self._plan.spec.sbatch:
            output, errors = (os.readlink(f"/proc/self/fd/{number}") for number in (1, 2))
            return [*command, output, "" if errors == output else errors]
        if self._plan.nodes == 1:
            return command
        count, cpus = self._plan.nodes, os.environ.get("SLURM_CPUS_PER_TASK")
        options = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--input=all"]
        options += ["--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--cpu-bind=none"]
        return ["srun", *options, f"--cpus-per-task={cpus}" if cpus else "--whole", *command]

    def _environment(self) -> dict[str, str]:
        """Add where the ranks meet, which is on this node, unless the submitter has chosen."""
        given = {**os.environ, **(self._plan.spec.env or {})}
        with socket.create_server(("", 0)) as probe:
            place = {"MASTER_PORT": str(probe.getsockname()[1])}
        if self._plan.nodes > 1:
            place["MASTER_ADDR"] = socket.gethostname()
        place = {name: given.get(name, value) for name, value in place.items()}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("SLURM_LABELIO", "SLURM_STDOUTMODE")  # They would spoil the endings.
        }
        return {f"PET_{name}": value for name, value in place.items()} | place | inherited

    def _follow(self, nodes: "subprocess.Popen[bytes]", wakeup: int) -> list[dict[str, Any]]:
        """Return how the command ended on each node, the earliest first."""
        assert nodes.stdin
        assert nodes.stdout
        control, reports, lines = nodes.stdin.fileno(), nodes.stdout.fileno(), b""
        while True:
            wait = _LOOK_FOR_SAVES_EVERY if self._cause else min(self._look_at - time.time(), 60)
            readable, _, _ = select.select([wakeup, reports], [], [], max(wait, 0))
            data = os.read(reports, 1 << 16) if reports in readable else None
            lines += data or b""
            # A site's prolog may print lines of its own.
            whole = (line for line in lines.split(b"\n")[:-1] if line.startswith(b'{"exit_code"'))
            endings = list(map(json.loads, whole))
            if data == b"":
                return endings
            is_signalled = wakeup in readable and set(os.read(wakeup, 4096)) != {signal.SIGTERM}
            with contextlib.suppress(BrokenPipeError):
                if not self._cause and (is_signalled or time.time() >= self._look_at):
                    self._look(control, is_signalled=is_signalled)
                is_due = time.time() >= self._stop_at or (self._cause and self._has_saved())
                if is_due or signal.SIGTERM in self._signals or any(map(_has_failed, endings)):
                    os.write(control, run_files.STOP)

    def _look(self, control: int, *, is_signalled: bool) -> None:
        """Find out why Slurm has signalled, which the signal does not say, and give notice."""
        now, grace = time.time(), self._plan.grace
        job = self._ask_slurm()
        end = self._end_of(job)
        is_from_outside = end > now + grace + _SIGNAL_EARLY_BY and not self._is_left_to_server(job)
        self._look_at = math.inf
        if job and job.preempt_time:
            self._give_notice(control, "preempted", end)
        elif is_signalled and (self._attempt.requeue_request.exists() or is_from_outside):
            self._give_notice(control, "requeued", min(end, now + grace))
        elif end > now + grace + 1:
            self._look_at = end - grace
        else:
            self._give_notice(control, "time-limit", end)

    def _ask_slurm(self) -> Job | None:
        with contextlib.suppress(SlurmError):
            jobs = self._cluster.jobs([self._slurm_id])
            return next((job for job in jobs if job.raw_id == os.environ["SLURM_JOB_ID"]), None)
        return None

    def _end_of(self, job: Job | None) -> float:
        """Return when the job's time, or its grace, is up."""
        if job:
            return ((job.time_limit or job.preempt_time) and job.end) or math.inf
        started_at = self._attempt.read().get("started_at", time.time())
        return float(started_at + (self._plan.spec.time_limit or math.inf))

    def _is_left_to_server(self, job: Job | None) -> bool:
        """Say whether this is the notice of a reclaim, and of no use to the command.

        `serve --slurm` stops the job after the grace, unless it withdraws the notice before.
        """
        mark = job and marks.reclaim_in(job.comment)
        if not mark or abs(time.time() - mark.at) > _SIGNAL_FOLLOWS_MARK_WITHIN:
            return False
        is_watching = os.path.lexists(self._attempt.files_of(0).watching)
        return not (is_watching or self._plan.spec.checkpoint == "on-notice")

    def _give_notice(self, control: int, cause: str, deadline: float) -> None:
        self._cause = cause
        if cause == "requeued":
            self._stop_at = deadline
        elif cause == "time-limit" and self._plan.spec.requeue_at_limit:
            self._stop_at = deadline - _TIME_TO_REQUEUE  # Slurm would end the job for good.
        with contextlib.suppress(OSError):  # On a full disk, the signal is still worth having.
            for number in range(self._plan.nodes):
                path = self._attempt.files_of(number).pending_notice
                run_files.write_json(path, {"deadline": deadline, "message": _STOPS[cause]})
            self._attempt.note(stop={"kind": cause, "text": _STOPS[cause]}, stop_at=deadline)
        os.write(control, run_files.NOTICE)

    def _has_saved(self) -> bool:
        """Before a supervisor shows the notice, it removes any earlier report."""
        nodes = map(self._attempt.files_of, range(self._plan.nodes))
        reports = (os.path.exists(each.notice) and read_save_report(each.saved) for each in nodes)
        return all(report and not report[1].continues for report in reports)

    def _conclude(self, endings: list[dict[str, Any]]) -> int:
        spec = self._plan.spec
        failure = next(filter(_has_failed, endings), None)
        is_stopped = not failure and any(ending["interrupted"] for ending in endings)
        is_slurms_stop = signal.SIGTERM in self._signals
        has_finished = len(endings) == self._plan.nodes and not (failure or is_stopped)
        is_explained = has_finished or is_slurms_stop or (self._cause and is_stopped)
        # Slurm's notice may be a SIGTERM to every step, of which the command then dies. Before
        # 24.05, Slurm does not requeue a job that ends within its grace.
        if not is_explained and (job := self._ask_slurm()) and job.preempt_time:
            self._cause, is_stopped = "preempted", True
        facts: dict[str, Any] = {
            "ended_at": time.time(),
            "peak_memory": max((ending.get("peak_memory") or 0 for ending in endings), default=0),
            "at_notice": next(filter(None, (ending.get("at_notice") for ending in endings)), None),
            "stop": None,
        }
        earlier = [attempt.read() for attempt in self._record.attempts(self._task)[:-1]]
        if self._cause and (is_stopped or is_slurms_stop):
            facts["stop"] = {"kind": self._cause, "text": _STOPS[self._cause]}
            code, goes_on = TRY_AGAIN, spec.requeue
            if self._cause == "time-limit":
                turns = sum(each.get("stop") == facts["stop"] for each in earlier)
                code, goes_on = _TIMED_OUT, spec.requeue_at_limit and turns < _MOST_TURNS
        elif is_slurms_stop:
            code, goes_on = 128 + signal.SIGTERM, False
        else:
            last = failure or next((ending for ending in endings if ending["exit_code"]), {})
            is_whole = len(endings) == self._plan.nodes and not is_stopped
            code = last.get("exit_code") or (0 if is_whole else _UNKNOWN)
            facts |= {"exit_code": code, "signal": last.get("signal")}
            goes_on = bool(code) and sum(bool(e.get("exit_code")) for e in earlier) < spec.retries
        with contextlib.suppress(OSError):
            self._attempt.note(**facts)
        if goes_on and not is_slurms_stop:
            self._requeue()
        return int(code)

    def _requeue(self) -> None:
        """Ask until the controller answers. Slurm then stops this process."""
        is_asked = False
        give_up = time.monotonic() + _TRY_TO_REQUEUE_FOR
        while signal.SIGTERM not in self._signals and time.monotonic() < give_up:
            try:
                if not is_asked:
                    self._cluster.commands.run(*notice.requeue_command(self._slurm_id))
                is_asked = True
            except SlurmError as error:
                print(f"giveway: the job could not be queued again: {error}", file=sys.stderr)
                if not isinstance(error, UnreachableError):
                    return
                time.sleep(_TRY_TO_REQUEUE_EVERY)
            time.sleep(_LOOK_FOR_SAVES_EVERY)


def _has_failed(ending: dict[str, Any]) -> bool:
    return bool(ending["exit_code"]) and not ending["interrupted"]


def _become_command(record: Record) -> int:
    """Let the command take this process's place, so that Slurm's signals and files are its own."""
    _, task, _ = variables.this_job()
    command = node.command_of(record, task)
    environment = variables.for_command(record, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.makedirs(environment["GIVEWAY_CHECKPOINT_DIR"], exist_ok=True)
        if record.plan.spec.sbatch:
            record.add_note(OUTPUT_FILES, str(task), os.readlink("/proc/self/fd/1"))
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"giveway: cannot run {command[0]}: {error}.", file=sys.stderr)
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def main(folder: str) -> int:
    record = Record(Path(folder))
    job, task, _ = variables.this_job()
    if record.claim(job) != job:
        print("giveway: this submission was withdrawn, or is another job's.", file=sys.stderr)
        return _UNKNOWN
    record.mark_started(task)
    return Runner(record).run() if record.plan.is_supervised else _become_command(record)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
