"""This module is the server's side of one run, from its launch or adoption to its end."""

import asyncio
import contextlib
import logging
import os
from typing import NamedTuple

import psutil

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.cgroups import Limits
from giveway._drivers.local.runs.environment import GpuEnvironment, gpu_environment, within_limits
from giveway._drivers.local.runs.fork_server import ForkServer
from giveway._drivers.local.runs.orphans import kill_orphans
from giveway._drivers.local.runs.spawn import mark_not_started, spawn_supervisor, supervisor_log
from giveway._drivers.local.runs.survivors import Survivor
from giveway._model.checkpoints import NoticeOutcome
from giveway._protocol import run_files
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles, read_json, write_json
from giveway._protocol.save_report import read_save_report
from giveway._store.records import WholeJob

log = logging.getLogger(__name__)

_RETRY_LAUNCH_EVERY = 1.0


class RunResult(NamedTuple):
    """This says how a run ended."""

    exit_code: int | None
    """It is None if the job never started, or if its supervisor did not live to record it."""
    interrupted: bool
    """Whether the job was cut short, and so has work left to do."""
    notice_outcome: NoticeOutcome | None = None
    signal: int | None = None
    """The signal that killed the job's first process."""
    peak_memory: int | None = None
    """The most MiB that it used at one time."""
    memory_limit: int | None = None
    """Its limit in MiB, if it was killed for going past that."""


class ReportedSave(NamedTuple):
    """This is a checkpoint that a running job has reported."""

    at: float
    """When it was finished, by the wall clock."""
    took: float | None
    since_notice: bool
    """Whether it answers a notice, so that the job can be stopped."""


class SupervisedRun:
    """This launches one attempt of a job, sends commands to its supervisor, and awaits its end.

    All that it knows comes from the run's folder, so it works alike for a run that an earlier
    server launched. Such a run `is_adopted`, and its supervisor may be a `survivor`.
    """

    def __init__(
        self,
        home: Home,
        machine: Machine,
        limits: Limits,
        fork_server: ForkServer,
        whole: WholeJob,
        *,
        is_adopted: bool = False,
        survivor: Survivor | None = None,
    ) -> None:
        job = whole.job
        run = whole.runs[-1]
        self._whole = whole
        self._may_have_run = is_adopted
        self._home = home
        self._machine = machine
        self._limits = limits
        self._fork_server = fork_server
        self._group_name = f"job-{job.id}-attempt-{run.attempt}"
        self._job = job
        self.devices = run.devices
        self.task = run.task
        self.files = RunFiles(str(home.run_folder(job.id, run.attempt)))
        self.launch_problem: str | None = None
        """Why the last try at launching failed."""
        self._under_notice = False
        self._stop_requested = False
        """Whether it was stopped, or given notice with no supervisor. It is then not launched."""
        self.supervisor_pid = survivor.process.pid if survivor else None
        self._last_save: ReportedSave | None = None
        self._control: int | None = None
        """The writing end of the control pipe, while there is a supervisor."""
        control = survivor.control if survivor else self.files.control
        with contextlib.suppress(OSError):  # This fails unless a supervisor is reading the pipe.
            self._control = os.open(control, os.O_WRONLY | os.O_NONBLOCK)

    def recorded_result(self) -> RunResult | None:
        """Return the result that the supervisor wrote, if the run has ended."""
        ended = read_json(self.files.ended) or {}
        match ended:
            case {"exit_code": int(exit_code), "interrupted": bool(interrupted)}:
                outcome = _parse_outcome(ended.get("at_notice"))
                numbers = {key: value for key, value in ended.items() if isinstance(value, int)}
                return RunResult(
                    exit_code,
                    interrupted,
                    outcome,
                    numbers.get("signal"),
                    numbers.get("peak_memory"),
                    numbers.get("memory_limit"),
                )
        return None

    async def run_to_end(self, max_output_mib: int) -> RunResult:
        """Launch the job unless that has been done, and wait until nothing of it is left."""
        has_tried = False
        while True:
            if self._control is not None:
                await self._wait_for_supervisor(self._control)
            if result := self.recorded_result():
                return result
            if not self._is_known_not_to_have_run():
                return await self._result_without_supervisor()
            if has_tried:
                self.launch_problem = self.launch_problem or f"see {supervisor_log(self.files)}"
                await asyncio.sleep(_RETRY_LAUNCH_EVERY)
            gpus = gpu_environment(self._machine, self.devices, self.task)
            if self._stop_requested or gpus is None:
                return RunResult(exit_code=None, interrupted=True)
            self._try_to_launch(gpus, max_output_mib)
            has_tried = True

    def _is_known_not_to_have_run(self) -> bool:
        if os.path.exists(self.files.started):
            return False
        return not self._may_have_run or os.path.exists(self.files.not_started)

    def _try_to_launch(self, gpus: GpuEnvironment, max_output_mib: int) -> None:
        task = self.task
        confinement = self._limits.confine(self._group_name, self.devices, task.memory, task.cpu)
        gpus = within_limits(gpus, self._machine, self._job, confinement)
        try:
            mark_not_started(self.files)
            self.supervisor_pid, self._control = spawn_supervisor(
                self._fork_server,
                self._home,
                self._whole,
                self.files,
                gpus,
                confinement,
                max_output_mib,
            )
        except OSError as error:
            if not self.launch_problem:
                log.error("cannot launch job %s: %s", self._job.id, error)
            self.launch_problem = str(error)
        else:
            self.launch_problem = None
            self._may_have_run = True

    async def _wait_for_supervisor(self, control: int) -> None:
        loop = asyncio.get_running_loop()
        exited = asyncio.Event()
        # A pipe's writing end becomes ready for reading only when its last reader has closed.
        loop.add_reader(control, exited.set)
        try:
            await exited.wait()
        finally:
            loop.remove_reader(control)
            self.close()

    async def _result_without_supervisor(self) -> RunResult:
        """Count the run as interrupted only if the job is known not to have finished."""
        log.warning("job %s lost its supervisor", self._job.id)
        started = read_json(self.files.started) or {}
        rebooted = "boot" in started and started["boot"] != run_files.boot_id()
        had_members = await self._limits.kill_members(self._group_name)
        was_cut_short = rebooted or await kill_orphans(self.files, self._job.uid) or had_members
        return RunResult(exit_code=None, interrupted=was_cut_short or self._stop_requested)

    def remove_group(self) -> None:
        """Remove the control group of a run that has ended, in case its supervisor has not."""
        self._limits.release(self._group_name)

    def close(self) -> None:
        """Close the control pipe. The supervisor is not affected."""
        if self._control is not None:
            os.close(self._control)
            self._control = None

    def give_notice(self, deadline: float, message: str) -> None:
        """Tell the job that it will be stopped at `deadline`, which is by the wall clock."""
        self._under_notice = True
        notice = {"deadline": deadline, "message": message}
        try:
            self.files.restore_folder()
            write_json(self.files.pending_notice, notice, mode=0o644)
        except OSError as error:
            log.error("cannot write the notice for job %s: %s", self._job.id, error)
        if self._control is None:
            self._stop_requested = True
        self._send(run_files.NOTICE)

    def withdraw_notice(self) -> None:
        self._under_notice = False
        if self._control is None:
            self._stop_requested = False
        self._send(run_files.WITHDRAW)

    def stop(self) -> None:
        self._stop_requested = True
        self._send(run_files.STOP)

    def show_on_terminal(self, message: str) -> None:
        if self._control is not None:
            with contextlib.suppress(OSError):
                write_json(self.files.remark, {"message": message})
                self._send(run_files.REMARK)

    def _send(self, command: bytes) -> None:
        if self._control is not None:
            with contextlib.suppress(OSError):
                os.write(self._control, command)
            self._resume_supervisor()

    def _resume_supervisor(self) -> None:
        """A supervisor that someone has suspended would never read its command."""
        if self.is_suspended and self.supervisor_pid:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.supervisor_pid).resume()

    @property
    def is_suspended(self) -> bool:
        if self._control is None or self.supervisor_pid is None:
            return False
        try:
            return psutil.Process(self.supervisor_pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    @property
    def has_only_its_gpus(self) -> bool:
        return self._limits.closes_other_gpus(self._group_name)

    @property
    def polls_for_notice(self) -> bool:
        return os.path.lexists(self.files.watching)

    def unrecorded_notice_outcome(self) -> NoticeOutcome | None:
        """Judge a notice that the supervisor did not live to judge. None if nothing had run."""
        if self.supervisor_pid is None:
            return None
        has_saved = self._last_save is not None and self._last_save.since_notice
        return NoticeOutcome.SAVED if has_saved else NoticeOutcome.UNSAVED

    def take_new_save(self) -> ReportedSave | None:
        """Return the job's latest checkpoint, unless the last call returned the same."""
        # The notice is looked for first, because the supervisor clears `saved` before it appears.
        has_notice = self._under_notice and os.path.exists(self.files.notice)
        dated_report = read_save_report(self.files.saved)
        if dated_report is None:
            return None
        at, report = dated_report
        save = ReportedSave(at, report.seconds, since_notice=has_notice and not report.continues)
        if save == self._last_save:
            return None
        self._last_save = save
        return save


def _parse_outcome(value: object) -> NoticeOutcome | None:
    return next((outcome for outcome in NoticeOutcome if outcome == value), None)
