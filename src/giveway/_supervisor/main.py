"""Watching over one run: start it, pass on notice, end its whole tree, and record how it ended."""

import contextlib
import json
import os
import select
import signal
import sys
import time

from giveway._protocol import run_files
from giveway._protocol.run_files import KILL_AFTER, RunFiles, read_json, write_json
from giveway._protocol.save_report import read_save_report
from giveway._supervisor import launch as launcher
from giveway._supervisor import tree
from giveway._supervisor.launch import Launch
from giveway._supervisor.streams import Pipes, Terminal

_KILL_AGAIN_EVERY = 0.1


class Supervisor:
    def __init__(self, files: RunFiles, launch: Launch, control: int) -> None:
        self._files, self._launch, self._control = files, launch, control
        self._streams = (Terminal if launch.interactive else Pipes)(files, launch)
        self._leader = 0
        self._exit_code: int | None = None
        self._noticed = False
        self._may_obey_until = 0.0
        self._signalled = False
        self._had_no_handler = False
        self._stayed_to_the_end = False
        self._told: set[int] = set()
        self._kill_at: float | None = None

    def run(self) -> dict[str, object]:
        alarm = self._listen_for_signals()
        self._streams.await_client(self._control)
        if self._streams.hung_up:
            return {"exit_code": 128 + signal.SIGHUP, "interrupted": False}
        self._leader = launcher.start(self._launch, self._streams.child_ends)
        for fd in set(self._streams.child_ends):
            os.close(fd)
        while self._reap():
            self._act()
            readers = [alarm, self._control, *self._streams.readers()]
            readable, writable, _ = select.select(readers, self._streams.writers(), [], self._nap())
            self._streams.pump(readable, writable)
            if alarm in readable:
                self._hear_signals(os.read(alarm, 4096))
            # Reaping first means that a job which has just finished is not taken for stopped.
            if self._control in readable and self._reap():
                self._obey(os.read(self._control, 4096))
        self._streams.finish()
        return {
            "exit_code": self._exit_code,
            "interrupted": self._was_interrupted(),
            "at_notice": self._what_it_did_with_notice(),
        }

    def _listen_for_signals(self) -> int:
        alarm, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        return alarm

    def _hear_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers:
            # The machine is going down, and the job may have had the same signal a moment ago.
            self._signalled = self._signalled or self._kill_at is None
            self._stop()
        if signal.SIGCHLD in numbers and self._told and self._kill_at is None and self._reap():
            # A wrapper may have died of the notice, and left us the process that does the work.
            tree.signal_leaders(self._launch.notice_signal or 0, self._told)

    def _reap(self) -> bool:
        """Collect the dead. False once nothing of the job is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._leader:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code

    def _act(self) -> None:
        if self._kill_at is not None:
            if time.monotonic() >= self._kill_at:
                tree.signal_all(signal.SIGKILL)
                self._kill_at = time.monotonic() + _KILL_AGAIN_EVERY
        elif self._streams.hung_up:
            self._end_tree(signal.SIGHUP)
        elif self._exit_code is not None and not self._signalled:
            self._end_tree(signal.SIGTERM)

    def _nap(self) -> float | None:
        return None if self._kill_at is None else max(0.0, self._kill_at - time.monotonic())

    def _obey(self, commands: bytes) -> None:
        for command in (bytes([byte]) for byte in commands):
            if command == run_files.NOTICE and self._kill_at is None:
                self._give_notice()
            elif command == run_files.WITHDRAW and self._noticed:
                self._withdraw_notice()
            elif command == run_files.STOP:
                self._stop()
            elif command == run_files.REMARK and (remark := read_json(self._files.remark)):
                self._streams.announce(str(remark.get("message")))

    def _withdraw_notice(self) -> None:
        # The job may have seen the notice, and yet save and exit for it.
        deadline = (read_json(self._files.notice) or {}).get("deadline")
        self._noticed, self._may_obey_until = False, deadline if isinstance(deadline, float) else 0
        with contextlib.suppress(OSError):
            os.unlink(self._files.notice)
        self._streams.announce("the notice is withdrawn, and this job runs on")

    def _give_notice(self) -> None:
        files, first = self._files, not self._noticed
        if first:
            # From here on, a `saved` file means "saved since notice".
            with contextlib.suppress(OSError):
                os.unlink(files.saved)
            self._noticed = True
        with contextlib.suppress(OSError):
            os.replace(files.pending_notice, files.notice)
            self._streams.announce(str((read_json(files.notice) or {}).get("message")))
        number = self._launch.notice_signal
        if first and number and self._exit_code is None and not os.path.lexists(files.watching):
            self._signalled, self._had_no_handler = True, not tree.can_any_survive(number)
            tree.signal_leaders(number, self._told)

    def _stop(self) -> None:
        if self._kill_at is None:
            self._stayed_to_the_end = self._exit_code is None
            self._signalled |= self._stayed_to_the_end
            self._end_tree(signal.SIGTERM)
            if self._launch.interactive:
                tree.signal_all(signal.SIGHUP)  # Interactive shells ignore SIGTERM.

    def _end_tree(self, number: int) -> None:
        tree.signal_all(number)
        self._kill_at = time.monotonic() + KILL_AFTER

    def _has_saved_to_stop(self) -> bool:
        report = read_save_report(self._files.saved)
        return report is not None and not report[1].continues

    def _was_interrupted(self) -> bool:
        noticed = self._noticed or time.time() < self._may_obey_until
        # It may have failed in the save that the notice asked for, which is no fault of its work.
        failed = bool(self._exit_code) and os.path.lexists(self._files.watching)
        return self._signalled or (noticed and (failed or self._has_saved_to_stop()))

    def _what_it_did_with_notice(self) -> str | None:
        """A value of `AtNotice`."""
        if not self._noticed or not self._was_interrupted():
            return None
        if self._has_saved_to_stop():
            return "saved"
        if self._had_no_handler:
            return "unhandled"
        killed = self._exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
        unsaved = os.path.lexists(self._files.watching) or (self._stayed_to_the_end and killed)
        return "unsaved" if unsaved else "unreported"


def main() -> None:
    """Arguments: the run's folder, and the descriptor of its control pipe. Input: a `Launch`."""
    # The copy has a number low enough for select, and is not inherited by the job.
    files, control = RunFiles(sys.argv[1]), os.dup(int(sys.argv[2]))
    os.close(int(sys.argv[2]))
    launch = Launch(**json.load(sys.stdin))
    tree.adopt_orphans()
    supervisor = Supervisor(files, launch, control)
    write_json(files.started, {"pid": os.getpid(), "boot": run_files.boot_id()})
    ending = supervisor.run()
    while os.path.isdir(files.folder):
        try:
            # Dated at each try: the run holds its cards, and is counted, until this is written.
            write_json(files.ended, ending | {"at": time.time(), "uptime": run_files.uptime()})
            break
        except OSError:  # The disk is full, and the exit code must not be lost.
            time.sleep(1)
    os._exit(0)  # All is on disk, and tidying up would only keep the GPUs from the next job.
