"""The local backend talks to this machine's server, over the Unix socket in its state folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from giveway._backends.command_advice import command_warnings
from giveway._protocol.client import (
    ANSWER_WITHIN,
    PUT_BACK_EVERY,
    NoAnswer,
    NoServer,
    Reply,
    ask,
    is_locked,
)
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.home import Home
from giveway._protocol.output_log import OutputReader
from giveway._protocol.run_files import RunFiles, read_json
from giveway._protocol.units import show_memory

if TYPE_CHECKING:
    from giveway._backends.job_spec import JobSpec
    from giveway._backends.protocol import (
        AttemptOutput,
        Remark,
        SnoozeResult,
        StopResult,
        UsageQuery,
    )
    from giveway._protocol.status import (
        DryRunStatus,
        GpuStatus,
        JobStatus,
        JobStory,
        SchedulerStatus,
    )

_SERVER_START_TRIES = 3
_LONG_POLL = 30.0
_OUTPUT_POLL = 0.1
_REPORT_WITHIN = 600.0
_POLL_EXIT_EVERY = 0.01
_RECONNECT_EVERY = 0.2
_RESTART_CRASHED_SERVER_AFTER = 10.0

# The exit codes that shells give.
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class LocalBackend:
    """This is the Backend for the server that keeps its state in `home`."""

    how_to_submit = "Submit one with: giveway run -- COMMAND"

    def __init__(self, home: Home, remark: Remark) -> None:
        self._home = home
        self._remark = remark
        self._warned_of: set[str] = set()

    def submit(self, spec: JobSpec) -> JobStatus:
        return cast("JobStatus", self._submit(spec, dry_run=False)["job"])

    def dry_run(self, spec: JobSpec) -> DryRunStatus:
        return cast("DryRunStatus", self._submit(spec, dry_run=True))

    def status(self, *, all_jobs: bool = False) -> SchedulerStatus:
        return cast("SchedulerStatus", ask(self._home, "status", all=all_jobs))

    def why(self, job_id: str) -> JobStory:
        return cast("JobStory", ask(self._home, "why", job=job_id))

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        """Once the job is known, this outlasts a restart of the server."""
        job = known
        revision = ""
        lost_at = None
        is_silent = False
        if job:
            yield job
        while job is None or job["ended_at"] is None:
            may_print = for_output and job is not None and job["state"] != "waiting"
            try:
                reply = ask(
                    self._home,
                    "watch",
                    job=job_id,
                    revision=revision,
                    within=_OUTPUT_POLL if may_print else _LONG_POLL,
                    for_output=for_output,
                )
            except NoServer as no_server:
                if job is None:
                    raise
                lost_at = self._wait_for_server(no_server, lost_at)
            except NoAnswer as no_answer:
                if job is None:
                    raise
                if not is_silent:
                    self._remark(f"still waiting for job {job_id}, but {no_answer}")
                is_silent = True
            else:
                is_silent = False
                self._pass_on_warnings(reply)
                job = cast("JobStatus", reply["job"])
                revision = reply["revision"]
                lost_at = None
            yield job

    def open_output(self, job_id: str, attempt: int) -> AttemptOutput:
        return OutputReader(self._run_files(job_id, attempt), self._remark_on_gap)

    def attach(self, job_id: str) -> bool:
        from giveway._backends.terminal import attach

        # An interactive job is never requeued, so it has only one attempt.
        return attach(self._run_files(job_id, 1).terminal)

    def cancel(self, job_id: str) -> JobStatus:
        return cast("JobStatus", self._change("cancel", job=job_id)["job"])

    def update(self, job_id: str, *, tier: str | None, time_limit: float | None) -> JobStatus:
        reply = self._change("update", job=job_id, tier=tier, time_limit=time_limit)
        return cast("JobStatus", reply["job"])

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        job = self._change("snooze", job=job_id, seconds=seconds)["job"]
        subject = f"job {job_id}"
        idle = job["idle"]
        if seconds and job["reason"]["kind"] == "reclaimed":
            raise UserError(
                f"{subject} is being reclaimed, and it is too late to keep it.", TRY_AGAIN
            )
        if seconds and idle and idle["stop_at"]:
            raise UserError(
                f"{subject} has been snoozed for as long as the policy allows.", NOT_ALLOWED
            )
        if idle and idle["snoozed_until"]:
            granted = idle["snoozed_until"] - time.time()
            return {"subject": subject, "seconds": granted, "is_confirmed": True}
        return {"subject": subject, "seconds": seconds, "is_confirmed": False}

    def drain(self, gpus: Sequence[int], *, drained: bool) -> list[GpuStatus]:
        reply = ask(self._home, "drain", gpus=list(gpus), drained=drained)
        return [gpu for gpu in reply["gpus"] if gpu["index"] in gpus]

    def stop(self) -> StopResult:
        if self._home.path.is_dir() and not self._home.lock.exists():
            time.sleep(3 * PUT_BACK_EVERY)  # Without its files, a live server looks like none.
        reply = ask(self._home, "shutdown")
        deadline = time.monotonic() + ANSWER_WITHIN
        while is_locked(self._home) and _is_alive(reply.get("pid")):
            if time.monotonic() > deadline:
                raise NoAnswer(f"the server was told to stop, but has not. See {self._home.log}.")
            time.sleep(_POLL_EXIT_EVERY)
        if reply.get("unstored"):
            raise UserError(
                f"the server has stopped, but could not write to {self._home.path}, so its latest "
                "changes are lost. Make room there. Then check them with 'giveway status'.",
                os.EX_IOERR,
            )
        return {"running": reply["running"], "waiting": reply["live"] - reply["running"]}

    def dashboard_link(self) -> str:
        return str(ask(self._home, "dashboard")["link"])

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        try:
            report = ask(self._home, "statement", _REPORT_WITHIN, **query)
        except NoServer:
            return None
        self._pass_on_warnings(report)
        return report

    def ledger_address(self) -> str:
        """Return the `--database` that the server last had, or else its own file."""
        with contextlib.suppress(OSError):
            database = (read_json(str(self._home.options)) or {}).get("database")
            if database and isinstance(database, str):
                return database
        return str(self._home.ledger)

    def mig_apply_command(self, node: str, config: str) -> str:
        return f"nvidia-mig-parted apply -f THIS_FILE -c {config}"

    def _change(self, operation: str, **arguments: object) -> Reply:
        """Ask for a change to a job, and pass on the server's warnings."""
        reply = ask(self._home, operation, **arguments)
        self._pass_on_warnings(reply)
        return reply

    def _pass_on_warnings(self, reply: Reply) -> None:
        """Take the warnings out of a reply, and show those that have not been shown."""
        for warning in reply.pop("warnings", ()):
            if warning not in self._warned_of:
                self._warned_of.add(warning)
                self._remark(f"warning: {warning}")

    def _submit(self, spec: JobSpec, *, dry_run: bool) -> Reply:
        """Submit a job, and start a server if there is none."""
        request = _submit_request(spec) | {"dry_run": dry_run}
        for warning in command_warnings(spec.command, str(request["folder"])):
            self._remark(f"warning: {warning}")
        for _ in range(_SERVER_START_TRIES):
            try:
                return self._change("submit", **request)
            except NoServer as no_server:
                self._start_server(no_server)
        return self._change("submit", **request)

    def _start_server(self, no_server: NoServer) -> None:
        from giveway._backends.autostart import start_server

        start_server(self._home, no_server, self._remark)

    def _wait_for_server(self, no_server: NoServer, lost_at: float | None) -> float:
        """Pause before the next try, and return since when the server counts as lost."""
        if lost_at is None:
            self._remark(
                "the server has gone; the job is kept, and this waits for the server to return"
            )
            return time.monotonic()
        if not self._home.path.is_dir():
            raise UserError(f"{self._home.path} has been removed, and the job's record with it.")
        time.sleep(_RECONNECT_EVERY)
        if no_server.crashed and time.monotonic() - lost_at > _RESTART_CRASHED_SERVER_AFTER:
            try:
                self._start_server(no_server)
            except UserError:
                return time.monotonic()
        return lost_at

    def _run_files(self, job_id: str, attempt: int) -> RunFiles:
        return RunFiles(str(self._home.run_folder(job_id, attempt)))

    def _remark_on_gap(self, size: int) -> None:
        # The size includes the log's own framing, so it is only a bound on what was printed.
        is_large = size >= 2**20
        lost = f"about {show_memory(round(size / 2**20))}" if is_large else f"up to {size:,} bytes"
        self._remark(
            f"{lost} of output is left out here, because of the policy's retention.output, "
            "or because its file was removed"
        )


def _is_alive(pid: int | None) -> bool:
    """The next server may take the lock at once. A server of version 0.1.0 tells no pid."""
    return pid is None or os.path.exists(f"/proc/{pid}")


def _submit_request(spec: JobSpec) -> dict[str, object]:
    """Return the server's request for a job that is to run as a child of this process would."""
    folder = spec.folder or _current_folder()
    if spec.folder is None and spec.environment is None:
        _check_runnable(spec.command[0])
    request = spec._asdict()
    request["most_gpus"] = request.pop("max_gpus")
    return request | {
        # The token makes it safe to ask again, if the server dies before it can answer.
        "token": os.urandom(16).hex(),
        "folder": folder,
        "environment": dict(os.environ if spec.environment is None else spec.environment),
        "umask": _current_umask(),
    }


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UserError("the current folder no longer exists. Change to one that does.") from None


def _current_umask() -> int:
    umask = os.umask(0o077)  # The only way to read it is to set it.
    os.umask(umask)
    return umask


def _is_runnable(name: str) -> bool:
    """This does what `shutil.which` does, without the milliseconds of importing shutil."""
    paths = [name] if "/" in name else [os.path.join(each, name) for each in os.get_exec_path()]
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths)


def _check_runnable(name: str) -> None:
    """Refuse a misspelt command now, and not after hours in the queue."""
    if _is_runnable(name):
        return
    if "/" in name and os.path.exists(name):
        raise UserError(
            f"cannot run {name}: it is not an executable file. Try chmod +x.", NOT_EXECUTABLE
        )
    if os.path.isfile(name):
        advice = f"Write ./{name}, or put its interpreter before it."
    elif " " in name:
        advice = "Leave out the quotes, or write: -- sh -c '...'"
    else:
        advice = "Check its spelling and your PATH."
    raise UserError(f"command not found: {name}. {advice}", NOT_FOUND)
