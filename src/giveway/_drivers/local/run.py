"""One run of one job, as the server sees it: from its launch or adoption to its ending."""

import asyncio
import contextlib
import logging
import os
import subprocess
from typing import NamedTuple

from giveway._drivers.local.gpu_environment import gpu_environment
from giveway._drivers.local.machine import Machine
from giveway._drivers.local.orphans import end_orphans
from giveway._drivers.local.spawn import files_of, spawn
from giveway._model.checkpoints import NoticeOutcome
from giveway._protocol import run_files
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json, write_json
from giveway._protocol.save_report import read_save_report
from giveway._store.records import JobRecord, RunRecord

log = logging.getLogger(__name__)

_TRY_LAUNCH_EVERY = 1.0


class Ending(NamedTuple):
    exit_code: int | None
    interrupted: bool
    at_notice: NoticeOutcome | None = None


class Save(NamedTuple):
    """`at` is by the wall clock."""

    at: float
    took: float | None
    since_notice: bool


class Run:
    def __init__(self, home: Home, machine: Machine, record: JobRecord, stored: RunRecord) -> None:
        self._home, self._machine, self._record = home, machine, record
        self.devices, self.part = stored.devices, stored.placement[0].task
        self.files = files_of(home, record)
        self.problem: str | None = None
        self.noticed = False
        self._called_off = False
        self._child: subprocess.Popen[bytes] | None = None
        self._last_report: Save | None = None
        try:
            self._control: int | None = os.open(self.files.control, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            self._control = None

    @property
    def supervisor_pid(self) -> int | None:
        pid = self._child.pid if self._child else (read_json(self.files.started) or {}).get("pid")
        return pid if isinstance(pid, int) else None

    def recorded_ending(self) -> Ending | None:
        match ended := read_json(self.files.ended) or {}:
            case {"exit_code": int(code), "interrupted": bool(interrupted)}:
                did = next((each for each in NoticeOutcome if each == ended.get("at_notice")), None)
                return Ending(code, interrupted, did)
        return None

    async def ending(self, most_output: int) -> Ending:
        """Launch the job unless that has been done, and wait until nothing of it is left."""
        launched_before = False
        while True:
            if self._control is not None:
                await self._supervisor_gone(self._control)
            if ending := self.recorded_ending():
                return ending
            if os.path.exists(self.files.started):
                return await self._ending_unrecorded()
            if launched_before:
                self.problem = self.problem or f"see {self.files.folder}/supervisor.log"
                await asyncio.sleep(_TRY_LAUNCH_EVERY)
            of_gpus = gpu_environment(self._machine, self.devices, self.part)
            if self._called_off or of_gpus is None:
                return Ending(None, interrupted=True)
            launched_before = True
            try:
                self._child, self._control = spawn(self._home, self._record, of_gpus, most_output)
                self.problem = None
            except OSError as error:
                if not self.problem:
                    log.error("cannot launch job %s: %s", self._record.id, error)
                self.problem = str(error)

    async def _supervisor_gone(self, control: int) -> None:
        """A pipe's writing end becomes ready for reading only when its last reader has closed."""
        loop, gone = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(control, gone.set)
        try:
            await gone.wait()
        finally:
            loop.remove_reader(control)
            self.close()
        while self._child and self._child.poll() is None:
            await asyncio.sleep(0.001)

    async def _ending_unrecorded(self) -> Ending:
        """The job is queued again only if it is known not to have finished."""
        restarted = (read_json(self.files.started) or {}).get("boot") != run_files.boot_id()
        log.warning("job %s lost its supervisor", self._record.id)
        cut_off = restarted or await end_orphans(self.files, self._record.uid)
        return Ending(None, cut_off or self._called_off)

    def close(self) -> None:
        if self._control is not None:
            os.close(self._control)
            self._control = None

    def give_notice(self, deadline: float, message: str) -> None:
        self.noticed = True
        notice = {"deadline": deadline, "message": message}
        try:
            write_json(self.files.pending_notice, notice, mode=0o644)
        except OSError as error:
            log.error("cannot write the notice for job %s: %s", self._record.id, error)
        self._send(run_files.NOTICE)

    def remark(self, message: str) -> None:
        """For whoever is at its terminal."""
        if self._control is not None:
            with contextlib.suppress(OSError):
                write_json(self.files.remark, {"message": message})
                self._send(run_files.REMARK)

    def withdraw_notice(self) -> None:
        self.noticed = False
        if self._control is None:
            self._called_off = False
        else:
            self._send(run_files.WITHDRAW)

    def stop(self) -> None:
        self._send(run_files.STOP)

    def _send(self, command: bytes) -> None:
        if self._control is None or command == run_files.STOP:
            self._called_off = True
        if self._control is not None:
            with contextlib.suppress(OSError):
                os.write(self._control, command)

    @property
    def is_watching(self) -> bool:
        return os.path.lexists(self.files.watching)

    def new_checkpoint(self) -> Save | None:
        # In this order: the supervisor clears `saved` before the notice appears.
        noticed = self.noticed and os.path.exists(self.files.notice)
        if (found := read_save_report(self.files.saved)) is None:
            return None
        at, report = found
        save = Save(at, report.seconds, since_notice=noticed and not report.continues)
        is_new, self._last_report = save != self._last_report, save
        return save if is_new else None
