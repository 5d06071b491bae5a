"""This module takes the signal that comes with a notice to the processes that save.

`recipients` chooses those *savers*. Take `make` running `conda run python train.py | tee log`:

1. Only `train.py` is signalled. Its workers, `conda` and `tee` are left alone, since the save
   may need them. `make` and the shells are paused, so that they start nothing more.
2. When `train.py` has ended, the wrappers end from the inside out. A paused one is signalled.
   Any other has a moment to pass on the output and exit.
3. Whatever is left is treated in the same way.
"""

import os
import signal
import time

from giveway._protocol.save_report import exit_codes_after_saving
from giveway._supervisor import programs
from giveway._supervisor.exits import ExitWatch
from giveway._supervisor.recipients import Recipients, dwarfs
from giveway._supervisor.tree import Process, read_tree

_POLL_INTERVAL = 0.02
_IDLE_POLL_INTERVAL = 0.5

_WRAPPER_PATIENCE = 5.0
"""The seconds for which a wrapper may linger once its command has ended."""


class _Wrapper:
    """This is a process above a saver, which is to end after it."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.is_paused = programs.can_be_paused(process)
        self.end_at: float | None = None
        """When it will have lingered for too long."""

    def has_moved_on(self) -> bool:
        """Return whether it has started another command, as the loop of a sweep would."""
        known = {child.pid for child in self.process.children}
        children = (each for each in read_tree().descendants() if each.parent == self.process.pid)
        return any(child.pid not in known for child in children)


class _Bystander:
    """This is a process with a handler, below a saver that may or may not pass the signal on."""

    def __init__(self, process: Process, saver: Process) -> None:
        self.watch = ExitWatch(process)
        self._seems_the_trainer = dwarfs(process, saver)

    def was_cut_short(self, signum: int) -> bool:
        if not self.watch.has_ended():
            return True
        status = self.watch.wait_status
        # Where the kernel does not tell, the end of a mere logger must not count as lost work.
        return self._seems_the_trainer if status is None else not _suggests_a_save(status, signum)


class NoticeSignal:
    """A NoticeSignal is the delivery of one notice's signal, and what came of it."""

    def __init__(self, signum: int) -> None:
        self._signum = signum
        self._signalled: set[int] = set()
        self._watches: dict[int, ExitWatch] = {}
        """The savers and the wrappers, by process id."""
        self._savers: list[Process] = []
        self._wrappers: list[_Wrapper] = []
        """Those that are yet to be ended."""
        self._bystanders: dict[int, _Bystander] = {}
        self._was_stopped_while_saving = False

        recipients = self._choose_recipients()
        self.was_unhandled = recipients.miss_the_work()
        """Whether the process that does the job's work had no handler."""
        self._watch(recipients)
        self._signal(recipients)

    def note_exit(self, pid: int, wait_status: int) -> None:
        """Take note of a process that the supervisor has collected."""
        if pid in self._watches:
            self._watches[pid].wait_status = wait_status
        if pid in self._bystanders:
            self._bystanders[pid].watch.wait_status = wait_status

    def note_stop(self) -> None:
        """Take note that the grace is over."""
        self._was_stopped_while_saving = not all(map(self._has_ended, self._savers))

    def advance(self) -> float:
        """Act on the processes that have ended. Return the seconds until the next call."""
        self._wrappers = [wrapper for wrapper in self._wrappers if not self._end_if_due(wrapper)]
        if not all(watch.has_ended() for watch in self._watches.values()):
            return _POLL_INTERVAL
        recipients = self._choose_recipients()
        self._watch(recipients)
        self._signal(recipients)
        return _POLL_INTERVAL if recipients.to_signal else _IDLE_POLL_INTERVAL

    def was_cut_short(self) -> bool:
        """Return whether any process with a handler failed, was killed, or outlasted the grace."""
        return (
            self._was_stopped_while_saving
            or not all(map(self._ended_well, self._savers))
            or any(each.was_cut_short(self._signum) for each in self._bystanders.values())
        )

    # Starting a round.

    def _choose_recipients(self) -> Recipients:
        return Recipients(read_tree(), self._signum, self._signalled)

    def _watch(self, recipients: Recipients) -> None:
        self._savers += recipients.savers
        self._wrappers += map(_Wrapper, recipients.wrappers)
        for process in (*recipients.savers, *recipients.wrappers, *recipients.trapping_shells):
            self._watches[process.pid] = ExitWatch(process)
        for saver in recipients.savers:
            self._bystanders.pop(saver.pid, None)  # It has outlived the saver above it.
            for process in recipients.handlers_below(saver):
                if process.pid not in self._bystanders:
                    self._bystanders[process.pid] = _Bystander(process, saver)

    def _signal(self, recipients: Recipients) -> None:
        for wrapper in self._wrappers:
            if wrapper.is_paused:
                wrapper.process.send(signal.SIGSTOP)
        for process in recipients.to_signal:
            self._signalled.add(process.pid)
            process.send(self._signum)

    # Ending the wrappers.

    def _end_if_due(self, wrapper: _Wrapper) -> bool:
        """Signal a wrapper whose time has come. Return whether nothing more is to be done to it."""
        process = wrapper.process
        if self._has_ended(process):
            return True
        if not all(self._has_ended(each) for each in process.children if each.pid in self._watches):
            return False
        if not wrapper.is_paused:
            wrapper.end_at = wrapper.end_at or time.monotonic() + _WRAPPER_PATIENCE
            if time.monotonic() < wrapper.end_at and not wrapper.has_moved_on():
                return False
        # Only a shell's trap is meant for the notice's signal. To `make`, SIGUSR1 means debugging.
        has_trap = programs.is_shell(process) and process.catches(self._signum)
        self._signalled.add(process.pid)
        process.send(self._signum if has_trap else signal.SIGTERM)
        return True

    def _has_ended(self, process: Process) -> bool:
        return self._watches[process.pid].has_ended()

    # Judging the save.

    def _ended_well(self, process: Process) -> bool:
        """Return whether a process exited as one that has saved does, or else its wrapper did."""
        if process.pid not in self._watches or not self._has_ended(process):
            return False
        status = self._watches[process.pid].wait_status
        if status is None:
            parent = self._watches.get(process.parent)
            return parent is not None and self._ended_well(parent.process)
        return _suggests_a_save(status, self._signum)


def _suggests_a_save(wait_status: int, signum: int) -> bool:
    return os.waitstatus_to_exitcode(wait_status) in exit_codes_after_saving(signum)
