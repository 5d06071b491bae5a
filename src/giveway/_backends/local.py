"""The local backend talks to this machine's server, over the Unix socket in its state folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from giveway._backends.command_advice import command_warnings
from giveway._backends.local_submission import optional_fields, submit_request
from giveway._backends.option_support import LOCAL, unsupported
from giveway._backends.spec_checks import check_placeholders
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
        DrainSpec,
        DrainTargets,
        JobChanges,
        Remark,
        SnoozeResult,
        StopResult,
        StoredJobs,
        UsageQuery,
    )
    from giveway._model.mig_changes import MigChange
    from giveway._protocol.status import (
        DrainResult,
        DryRunStatus,
        JobFilter,
        JobStatus,
        JobStory,
        RepeatStatus,
        SchedulerStatus,
    )

_SERVER_START_TRIES = 3
_LONG_POLL = 30.0
_OUTPUT_POLL = 0.1
_PROGRESS_POLL = 0.5
_REPORT_WITHIN = 600.0
_POLL_EXIT_EVERY = 0.01
_RECONNECT_EVERY = 0.2
_RESTART_CRASHED_SERVER_AFTER = 10.0


class LocalBackend:
    """This is the Backend for the server that keeps its state in `home`."""

    how_to_submit = "Submit one with: giveway run -- COMMAND"

    def __init__(
        self, home: Home, remark: Remark, open_store: Callable[[Home], StoredJobs] | None = None
    ) -> None:
        """With `open_store`, what the last server left can be read while none is running."""
        self._home = home
        self._open_store = open_store
        self._stored_jobs: StoredJobs | None = None
        self._remark = remark
        self._warned_of: set[str] = set()

    def submit(self, spec: JobSpec) -> JobStatus:
        return cast("JobStatus", self._submit(spec, dry_run=False)["job"])

    def hand_over_terminal(self, spec: JobSpec) -> None:
        return None

    def dry_run(self, spec: JobSpec) -> DryRunStatus:
        return cast("DryRunStatus", self._submit(spec, dry_run=True))

    def manifest(self, spec: JobSpec) -> str:
        raise unsupported(LOCAL, "--manifest", "Add --kubernetes")

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
        most_waiting: int | None = None,
    ) -> SchedulerStatus:
        choice = {"jobs": list(job_ids), "wanted": wanted or {}} if job_ids or wanted else {}
        if most_waiting is not None:
            try:
                reply = self._read("status", all=all_jobs, most_waiting=most_waiting, **choice)
                return cast("SchedulerStatus", reply)
            except UserError as error:
                # A server of version 0.1.0 names the key that it does not know.
                if "most_waiting" not in str(error):
                    raise
        return cast("SchedulerStatus", self._read("status", all=all_jobs, **choice))

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        reply = ask(self._home, "select", jobs=list(job_ids), wanted=wanted)
        return cast("list[str]", reply["jobs"])

    def in_order_of_submission(self, job_ids: Sequence[str]) -> list[str]:
        return sorted(job_ids, key=lambda job_id: [(len(part), part) for part in job_id.split(".")])

    def user_name(self) -> str:
        import pwd

        try:
            return pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            return str(os.geteuid())

    def why(self, job_id: str) -> JobStory:
        return cast("JobStory", self._read("why", job=job_id))

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        """Once a server has reported the job, this outlasts a restart of the server."""
        job = known
        revision = ""
        lost_at = None
        is_silent = False
        was_found_stored = False
        if job:
            yield job
        while job is None or job["ended_at"] is None:
            within = _LONG_POLL
            if job is not None and job["state"] != "waiting":
                if job.get("tasks"):
                    within = _PROGRESS_POLL
                elif for_output:
                    within = _OUTPUT_POLL
            try:
                reply = ask(
                    self._home,
                    "watch",
                    job=job_id,
                    revision=revision,
                    within=within,
                    for_output=for_output,
                )
            except NoServer as no_server:
                if job is None:
                    job = self._read_store(no_server, "watch", job=job_id)["job"]
                    was_found_stored = True
                elif was_found_stored:
                    raise
                else:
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
                was_found_stored = False
            yield job

    def open_output(
        self, job_id: str, attempt: int, *, with_outcome: bool = False
    ) -> AttemptOutput:
        return OutputReader(self._run_files(job_id, attempt), self._remark_on_gap)

    def attach(self, job_id: str) -> bool:
        from giveway._backends.terminal import attach

        # An interactive job is never requeued, so it has only one attempt.
        return attach(self._run_files(job_id, 1).terminal)

    def cancel(self, job_id: str) -> JobStatus:
        return cast("JobStatus", self._change("cancel", job=job_id)["job"])

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        return cast("JobStatus", self._change("hold", job=job_id, held=held)["job"])

    def requeue(self, job_id: str) -> JobStatus:
        return cast("JobStatus", self._change("requeue", job=job_id)["job"])

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        request = {"job": job_id, "only_failed": only_failed, "time_limit": time_limit}
        # A server may be root, and so does not look into a folder that a user has named.
        for folder in self._repeat(**request, from_checkpoint=False, dry_run=True)["folders"]:
            with contextlib.suppress(OSError):
                if os.listdir(folder):
                    raise UserError(
                        f"a rerun would go on from the checkpoint in {folder}. Move that away "
                        f"first. If the job did not finish, you can also: giveway resume {job_id}"
                    )
        return cast("RepeatStatus", self._repeat(**request, from_checkpoint=False))

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        reply = self._repeat(job=job_id, time_limit=time_limit, from_checkpoint=True)
        return cast("RepeatStatus", reply)

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        reply = self._change("update", job=job_id, **changes)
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

    def drain(self, spec: DrainSpec) -> DrainResult:
        details = {
            key: value for key, value in spec.items() if value and key not in ("cards", "nodes")
        }
        return self._drain(**_cards_of(spec), drained=True, **details)

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        return self._drain(**_cards_of(targets), drained=False)

    def undo_drain_named(self, name: str) -> DrainResult:
        return self._drain(gpus=[], drained=False, name=name)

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
        return {
            "running": reply["running"],
            "waiting": reply["live"] - reply["running"],
            "next_period": reply.get("next_period"),
        }

    def dashboard_link(self) -> str:
        return str(ask(self._home, "dashboard")["link"])

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        try:
            report = ask(self._home, "statement", _REPORT_WITHIN, **query)
        except NoServer:
            if self._home.is_shared and not os.access(self._home.ledger, os.R_OK):
                raise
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

    def change_mig_layouts(self, changes: Sequence[MigChange]) -> None:
        import msgspec  # `giveway run` must not import it.

        for change in changes:
            ask(self._home, "change-mig", change=msgspec.to_builtins(change))

    def mig_apply_command(self, node: str, config: str) -> str:
        return f"nvidia-mig-parted apply -f THIS_FILE -c {config}"

    def _read(self, operation: str, **arguments: object) -> Reply:
        """Ask a question, which the job store answers if no server does."""
        try:
            return ask(self._home, operation, **arguments)
        except NoServer as no_server:
            return self._read_store(no_server, operation, **arguments)

    def _read_store(self, no_server: NoServer, operation: str, **arguments: object) -> Reply:
        if self._open_store is None or not os.access(self._home.database, os.R_OK):
            raise no_server
        self._stored_jobs = self._stored_jobs or self._open_store(self._home)
        if not self._stored_jobs.has_any:
            raise no_server
        reply = self._stored_jobs.answer(operation, arguments)
        jobs = reply.get("jobs") or [reply.get("job") or reply]
        if any("id" in job and job["ended_at"] is None for job in jobs):
            warning = "no server is running, so jobs are shown as they were when it stopped."
            self._pass_on_warnings({"warnings": [warning]})
        return reply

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
        request = submit_request(spec) | {"dry_run": dry_run}
        for warning in [
            *check_placeholders(spec),
            *command_warnings(spec.command, str(request["folder"])),
        ]:
            self._remark(f"warning: {warning}")
        try:
            return self._queue("submit", **request, **optional_fields(request))
        except UserError as error:
            # A server of version 0.1.0 may still run after an upgrade, and can do without those.
            if "unknown field" not in str(error):
                raise
        return self._queue("submit", **request)

    def _drain(self, **arguments: object) -> DrainResult:
        # A server of version 0.1.0 has no calendar.
        reply = {"drains": [], "calendar": [], **self._change("drain", **arguments)}
        return cast("DrainResult", reply)

    def _repeat(self, **arguments: object) -> Reply:
        return self._queue("repeat", environment=dict(os.environ), **arguments)

    def _queue(self, operation: str, **arguments: object) -> Reply:
        """Ask for a job to be queued, and start a server if there is none."""
        for _ in range(_SERVER_START_TRIES):
            try:
                return self._change(operation, **arguments)
            except NoServer as no_server:
                self._start_server(no_server)
        return self._change(operation, **arguments)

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


def _cards_of(targets: DrainTargets) -> dict[str, object]:
    if nodes := targets["nodes"]:
        raise UserError(
            f"{nodes[0]!r} is not a GPU's number. For a cluster's node, add --kubernetes."
        )
    return {"gpus": targets["cards"]} if targets["cards"] else {"gpus": [], "everything": True}


def _is_alive(pid: int | None) -> bool:
    """The next server may take the lock at once. A server of version 0.1.0 tells no pid."""
    return pid is None or os.path.exists(f"/proc/{pid}")
