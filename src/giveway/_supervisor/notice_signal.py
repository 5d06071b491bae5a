"""This module takes the signal that comes with a notice to the processes that save.

A *saver* is the topmost process with a handler for the signal, not counting wrappers. Take
`make` running `conda run python train.py | tee log`:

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
from giveway._supervisor.tree import Process, read_tree

_POLL_INTERVAL = 0.02
_IDLE_POLL_INTERVAL = 0.5

_WRAPPER_PATIENCE = 5.0
"""The seconds for which a wrapper may linger once its command has ended."""

_SMALL_TOOL_BYTES = 6 << 20
"""A process with less memory, such as `sleep` or `tee`, has no work to lose."""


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
        self._was_stopped_while_saving = False

        root = read_tree()
        self._start_round(root)
        self.was_unhandled = not self._savers or self._work_is_elsewhere(root)
        """Whether the process that does the job's work had no handler."""

    def note_exit(self, pid: int, wait_status: int) -> None:
        """Take note of a process that the supervisor has collected."""
        if pid in self._watches:
            self._watches[pid].wait_status = wait_status

    def note_stop(self) -> None:
        """Take note that the grace is over."""
        self._was_stopped_while_saving = not all(map(self._has_ended, self._savers))

    def advance(self) -> float:
        """Act on the processes that have ended. Return the seconds until the next call."""
        self._wrappers = [wrapper for wrapper in self._wrappers if not self._end_if_due(wrapper)]
        if not all(watch.has_ended() for watch in self._watches.values()):
            return _POLL_INTERVAL
        has_signalled = self._start_round(read_tree())
        return _POLL_INTERVAL if has_signalled else _IDLE_POLL_INTERVAL

    def was_cut_short(self) -> bool:
        """Return whether any saver failed, or did not finish within the grace."""
        return self._was_stopped_while_saving or not all(map(self._ended_well, self._savers))

    # Choosing whom to signal.

    def _start_round(self, root: Process) -> bool:
        """Signal the savers or, if there are none, the leaders. Return whether there were any."""
        targets = self._find_savers_below(root)
        for wrapper in self._wrappers:
            if wrapper.is_paused:
                wrapper.process.send(signal.SIGSTOP)
        targets = targets or self._find_leaders(root)
        for process in targets:
            self._signalled.add(process.pid)
            process.send(self._signum)
        return bool(targets)

    def _find_savers_below(self, parent: Process) -> list[Process]:
        # On its way to running a command, a shell's fork still has the shell's traps.
        has_trap = programs.is_shell(parent) and parent.catches(self._signum)
        targets = []
        for child in parent.children:
            if has_trap and child.is_fork and not child.children:
                continue
            targets += self._find_savers(child)
        return targets

    def _find_savers(self, process: Process) -> list[Process]:
        """Watch the savers from this process down, and their wrappers. Return whom to signal."""
        if self._is_done_with(process) or programs.is_data_worker(process):
            return []
        is_caught = process.catches(self._signum)
        # A process that blocks the signal has a thread or a descriptor that waits for it.
        if not programs.is_wrapper(process) and (is_caught or process.blocks(self._signum)):
            self._watch_saver(process)
            return [process]

        below = self._find_savers_below(process)
        has_trap = is_caught and programs.is_shell(process)
        if has_trap and not below:
            self._watch_saver(process)
            # A shell runs its trap only once its foreground command has ended.
            leaders = self._find_leaders(process)
            return [process, *(each for each in leaders if not programs.is_in_background(each))]
        if not below:
            return []
        self._watches[process.pid] = ExitWatch(process)
        # A trap on EXIT is for cleaning up, which must wait for the save.
        if has_trap and not programs.has_exit_trap(process):
            return [process, *below]
        self._wrappers.append(_Wrapper(process))
        return below

    def _find_leaders(self, parent: Process) -> list[Process]:
        """Return whom to signal where nothing saves: the children, and through wrappers theirs."""
        leaders = []
        for child in parent.children:
            if not self._is_done_with(child):
                # The end of a pipeline ends by itself, once it has passed on the last output.
                if not (child.reads_a_pipe() or programs.relays_output(child)):
                    leaders.append(child)
                if programs.is_wrapper(child):
                    leaders += self._find_leaders(child)
        return leaders

    def _is_done_with(self, process: Process) -> bool:
        return process.pid in self._signalled or process.wait_status is not None

    def _watch_saver(self, process: Process) -> None:
        self._savers.append(process)
        self._watches[process.pid] = ExitWatch(process)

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
        return os.waitstatus_to_exitcode(status) in exit_codes_after_saving(self._signum)

    def _work_is_elsewhere(self, root: Process) -> bool:
        """Return whether a process with no handler dwarfs the savers, as a trainer its logger."""
        covered = list(self._savers)
        for saver in self._savers:
            if not programs.is_shell(saver):
                covered += saver.descendants()
        bound = max(_SMALL_TOOL_BYTES, *(2 * process.memory for process in covered))
        return any(
            process.memory > bound
            and not programs.is_wrapper(process)
            and not _awaits_a_trap(process)
            for process in root.descendants()
        )


def _awaits_a_trap(process: Process) -> bool:
    """Return whether a script's trap may be meant to pass the notice on, as another signal."""
    signums = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    return programs.is_in_background(process) and any(map(process.catches, signums))
