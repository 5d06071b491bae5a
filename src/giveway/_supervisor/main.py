"""This is the supervisor's main loop, which lasts for one run.

It starts the job, passes on notice, ends the job's whole process tree, and records how it ended.
"""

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
from giveway._supervisor import cgroup, programs, tree
from giveway._supervisor import launch as launcher
from giveway._supervisor.held_wrappers import HeldWrappers, hold_wrappers
from giveway._supervisor.launch import Launch
from giveway._supervisor.notice_signal import NoticeSignal
from giveway._supervisor.peak_memory import PeakMemory
from giveway._supervisor.streams import Pipes, Terminal

_KILL_INTERVAL = 0.1
_WATCHER_POLL_INTERVAL = 0.02


class Supervisor:
    """A Supervisor runs one job, and obeys the commands that the server writes to `control`."""

    def __init__(self, files: RunFiles, launch: Launch, control: int) -> None:
        self._files = files
        self._launch = launch
        self._control = control
        self._streams = Terminal(files, launch) if launch.interactive else Pipes(files, launch)
        self._peak_memory = PeakMemory(launch.cgroup)
        self._main_pid = 0
        self._exit_code: int | None = None
        """The exit code of the job's first process, once that has exited."""
        self._killed_by: int | None = None
        """The signal that killed that process. Its exit code is then 128 plus this."""
        self._under_notice = False
        self._withdrawn_notice_deadline = 0.0
        """Until this time, the job may still save and exit for a notice that was withdrawn."""
        self._was_signalled = False
        """Whether the job was signalled to stop, so that its exit is not its own."""
        self._notice_signal: NoticeSignal | None = None
        self._held: HeldWrappers | None = None
        self._follow_at = 0.0
        """When next to look at the processes that are saving."""
        self._reports_saves = False
        """Whether the job had reported a checkpoint before its notice."""
        self._ran_until_stopped = False
        """Whether the first process was still alive when the job was stopped."""
        self._kill_at: float | None = None
        """When to send the next SIGKILL. It is set once the process tree is being ended."""

    def run(self) -> dict[str, object]:
        """Run the job until nothing of it is left, and return the content of the `ended` file."""
        wakeup = self._listen_for_signals()
        self._launch.refusal = self._streams.await_files() or self._launch.refusal
        self._streams.await_client(self._control)
        if self._streams.hung_up:
            return {"exit_code": 128 + signal.SIGHUP, "interrupted": False}
        self._main_pid = launcher.start(self._launch, self._streams.child_ends)
        for fd in set(self._streams.child_ends):
            os.close(fd)
        self._peak_memory.start_sampling()

        while self._reap():
            self._end_tree_if_due()
            self._follow_savers()
            timeout = self._select_timeout()
            readers = [wakeup, self._control, *self._streams.readers()]
            writers = self._streams.writers()
            readable, writable, _ = select.select(readers, writers, [], timeout)
            self._streams.pump(readable, writable)
            if wakeup in readable:
                self._handle_signals(os.read(wakeup, 4096))
            # Reaping first means that a job which has just finished is not taken for stopped.
            if self._control in readable and self._reap():
                self._handle_commands(os.read(self._control, 4096))

        self._streams.finish()
        return {
            "exit_code": self._exit_code,
            "signal": self._killed_by,
            "printed": not self._streams.log.is_empty,
            "interrupted": self._was_interrupted(),
            "at_notice": self._notice_outcome(),
            **self._memory_use(),
        }

    def _memory_use(self) -> dict[str, int]:
        """Return the job's peak, and its limit if it failed by going past that."""
        group = self._launch.cgroup
        limit = self._launch.memory_limit
        if group and limit and self._exit_code and cgroup.ran_out_of_memory(group):
            return {"peak_memory": max(self._peak_memory.mib, limit), "memory_limit": limit}
        return {"peak_memory": self._peak_memory.mib}

    def record(self, ending: dict[str, object]) -> None:
        """Write the `ended` file, however long that takes. Give up if the state folder has gone."""
        files = self._files
        while True:
            try:
                files.restore_folder()
                self._streams.log.note_losses()
                # Each try has a new date: the run holds its GPUs, and is counted, until then.
                write_json(files.ended, ending | {"at": time.time(), "uptime": run_files.uptime()})
                return
            except (FileNotFoundError, NotADirectoryError):
                return
            except OSError:  # The disk is full, and the exit code must not be lost.
                time.sleep(1)

    def _listen_for_signals(self) -> int:
        """Return a descriptor from which the number of each signal can be read."""
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for signum in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(signum, lambda *_: None)
        return read_end

    def _handle_signals(self, signums: bytes) -> None:
        if signal.SIGTERM in signums and self._kill_at is None:
            # The machine is going down, and the job may have had the same signal a moment ago.
            self._was_signalled = True
            self._stop()

    def _follow_savers(self) -> None:
        """Look at the processes that are saving, but not at every line that the job prints."""
        if self._kill_at is not None or time.monotonic() < self._follow_at:
            return
        if self._notice_signal:
            self._follow_at = time.monotonic() + self._notice_signal.advance()
        elif self._held:
            self._follow_at = time.monotonic() + _WATCHER_POLL_INTERVAL
            if self._held.watcher.has_ended():
                # Its failure in the save is no reason to take the job for failed, or for done.
                if self._held.watcher.wait_status or self._has_saved_to_stop():
                    self._stop()
                self._release_wrappers()

    def _release_wrappers(self) -> None:
        if self._held:
            self._held.release()
            self._held = None

    def _reap(self) -> bool:
        """Collect the children that have exited, and return whether any of the job's is alive."""
        while True:
            try:
                pid, status, usage = os.wait3(os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                may_be_only_helpers = tree.helpers and self._exit_code is not None
                return bool(tree.read_tree().children) if may_be_only_helpers else True
            if pid in tree.helpers:
                tree.helpers.remove(pid)
                continue
            self._peak_memory.note_exit(usage.ru_maxrss)
            if self._notice_signal:
                self._notice_signal.note_exit(pid, status)
            if pid == self._main_pid:
                code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
                self._killed_by = None if code >= 0 else -code

    def _end_tree_if_due(self) -> None:
        if self._kill_at is not None:
            if time.monotonic() >= self._kill_at:
                _signal_all(signal.SIGKILL)
                self._kill_at = time.monotonic() + _KILL_INTERVAL
        elif self._streams.hung_up:
            self._end_tree(signal.SIGHUP)
        elif self._exit_code is not None and not self._was_signalled:
            self._end_tree(signal.SIGTERM)

    def _select_timeout(self) -> float | None:
        if self._kill_at is None and not (self._notice_signal or self._held):
            return self._streams.time_to_wait() or None
        wake_at = self._follow_at if self._kill_at is None else self._kill_at
        return max(0.0, wake_at - time.monotonic())

    def _handle_commands(self, commands: bytes) -> None:
        for byte in commands:
            command = bytes([byte])
            if command == run_files.NOTICE and self._kill_at is None:
                self._give_notice()
            elif command == run_files.WITHDRAW and self._under_notice:
                self._withdraw_notice()
            elif command == run_files.STOP:
                self._stop()
            elif command == run_files.REMARK and (remark := read_json(self._files.remark)):
                self._streams.announce(str(remark.get("message")))

    def _give_notice(self) -> None:
        files = self._files
        is_new = not self._under_notice
        if is_new:
            # From here on, a `saved` file means "saved since notice".
            with contextlib.suppress(OSError):
                os.unlink(files.saved)
                self._reports_saves = True
            self._under_notice = True
            self._held = hold_wrappers(files.watching)
        with contextlib.suppress(OSError):
            os.replace(files.pending_notice, files.notice)
            notice = read_json(files.notice) or {}
            self._streams.announce(str(notice.get("message")))
        signum = self._launch.notice_signal
        is_first = is_new and not self._notice_signal
        if is_first and signum and self._exit_code is None and not self._polls_for_notice():
            self._was_signalled = True
            self._notice_signal = NoticeSignal(signum)

    def _withdraw_notice(self) -> None:
        notice = read_json(self._files.notice) or {}
        deadline = notice.get("deadline")
        self._under_notice = False
        self._release_wrappers()
        self._withdrawn_notice_deadline = deadline if isinstance(deadline, float) else 0
        with contextlib.suppress(OSError):
            os.unlink(self._files.notice)
        self._streams.announce("the notice is withdrawn, and this job runs on")

    def _stop(self) -> None:
        if self._kill_at is not None:
            return
        if self._notice_signal:
            self._notice_signal.note_stop()
        if self._exit_code is None:
            self._ran_until_stopped = True
            self._was_signalled = True
        self._end_tree(signal.SIGTERM)
        if self._launch.interactive:
            _signal_all(signal.SIGHUP)  # Interactive shells ignore SIGTERM.

    def _end_tree(self, signum: int) -> None:
        _signal_all(signum)
        self._kill_at = time.monotonic() + KILL_AFTER

    def _polls_for_notice(self) -> bool:
        return os.path.lexists(self._files.watching)

    def _has_saved_to_stop(self) -> bool:
        dated_report = read_save_report(self._files.saved)
        if dated_report is None:
            return False
        _, report = dated_report
        return not report.continues

    def _was_interrupted(self) -> bool:
        """Return whether the job ended because of Giveway, and not of its own accord."""
        if self._was_signalled:
            return True
        if not (self._under_notice or time.time() < self._withdrawn_notice_deadline):
            return False
        # It may have failed in the save that the notice asked for, which is no fault of its work.
        failed_to_save = bool(self._exit_code) and self._polls_for_notice()
        return failed_to_save or self._has_saved_to_stop()

    def _notice_outcome(self) -> str | None:
        """Return what the job did with its notice, as a value of the model's NoticeOutcome."""
        if not self._under_notice or not self._was_interrupted():
            return None
        if self._has_saved_to_stop():
            return "saved"
        sent = self._notice_signal
        if sent is None:
            return "unsaved"
        if sent.was_unhandled:
            return "unsaved" if self._ran_until_stopped else "unhandled"
        if self._reports_saves or self._polls_for_notice() or sent.was_cut_short():
            return "unsaved"
        return "unreported"


def _signal_all(signum: int) -> None:
    """Signal the whole job. Until SIGKILL, whatever carries its output is left to finish."""
    for process in tree.read_tree().descendants():
        if signum == signal.SIGKILL or not programs.relays_output(process):
            process.send(signum)


def main() -> None:
    """Supervise a run for a server of version 0.1.0, which may still run after an upgrade."""
    supervise(sys.argv[1], int(sys.argv[2]))


def supervise(folder: str, inherited_control: int) -> None:
    """Supervise one run, given its folder and its control pipe, and exit. Stdin has a Launch."""
    # With SIGCHLD blocked by whoever started the server, the job's end would never be seen.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    files = RunFiles(folder)
    # The copy has a number low enough for select, and is not inherited by the job.
    control = os.dup(inherited_control)
    os.close(inherited_control)
    with open(0, "rb", closefd=False) as launch_file:
        launch = Launch(**json.load(launch_file))
    tree.adopt_orphans()
    files.restore_folder()
    supervisor = Supervisor(files, launch, control)
    write_json(files.started, {"pid": os.getpid(), "boot": run_files.boot_id()})
    with contextlib.suppress(FileNotFoundError):
        os.unlink(files.not_started)
    ending = supervisor.run()
    if launch.cgroup:
        cgroup.remove(launch.cgroup)
    supervisor.record(ending)
    os._exit(0)  # All is on disk, and tidying up would only keep the GPUs from the next job.
