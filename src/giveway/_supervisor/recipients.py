"""This module chooses the processes that get a notice's signal. It sends nothing.

A *saver* is the topmost process with a handler for the signal, not counting wrappers.
"""

import signal

from giveway._supervisor import programs
from giveway._supervisor.tree import Process

_SMALL_TOOL_BYTES = 6 << 20
"""A process with less memory, such as `sleep` or `tee`, has no work to lose."""


class Recipients:
    """Recipients are a job's processes at one moment, sorted by their part in a save."""

    def __init__(self, root: Process, signum: int, already_signalled: set[int]) -> None:
        self._root = root
        self._signum = signum
        self._already_signalled = already_signalled
        self.savers: list[Process] = []
        self.wrappers: list[Process] = []
        """These are above a saver, and are to end after it."""
        self.trapping_shells: list[Process] = []
        """These are above a saver too, but have a trap that expects the signal at once."""
        self.to_signal: list[Process] = []

        self._sort_children_of(root)
        if not self.savers:
            self.to_signal = self._commands_of(root)

    def handlers_below(self, saver: Process) -> list[Process]:
        """Return the processes with a handler that get the signal only if a saver passes it on."""
        return [process for process in saver.descendants() if self._could_save(process)]

    def miss_the_work(self) -> bool:
        """Return whether the process that does the job's work seems to have no handler.

        Nothing says which process that is, so this guesses from memory: a trainer dwarfs a logger.
        """
        if not self.savers:
            return True
        covered = list(self.savers)
        for saver in self.savers:
            if not programs.is_shell(saver):
                covered += saver.descendants()
        return any(
            process.memory > _SMALL_TOOL_BYTES
            and all(dwarfs(process, each) for each in covered)
            and not programs.is_wrapper(process)
            and not _awaits_a_trap(process)
            for process in self._root.descendants()
        )

    def _sort_children_of(self, parent: Process) -> None:
        for child in parent.children:
            # On its way to running a command, a shell's fork still has the shell's traps.
            if not (child.is_fork and not child.children and self._has_trap(parent)):
                self._sort(child)

    def _sort(self, process: Process) -> None:
        """Add a process, and those below it, to the lists that they belong in."""
        if self._is_done_with(process) or programs.is_data_worker(process):
            return
        if self._could_save(process):
            self.savers.append(process)
            self.to_signal.append(process)
            return

        savers_before = len(self.savers)
        position = len(self.to_signal)  # A shell is signalled before its commands are.
        self._sort_children_of(process)
        is_above_a_saver = len(self.savers) > savers_before
        has_trap = self._has_trap(process)
        if is_above_a_saver:
            # A trap on EXIT is for cleaning up, which must wait for the save.
            if has_trap and not programs.has_exit_trap(process):
                self.trapping_shells.append(process)
                self.to_signal.insert(position, process)
            else:
                self.wrappers.append(process)
        elif has_trap:
            self.savers.append(process)
            self.to_signal.append(process)
            # A shell runs its trap only once its foreground command has ended.
            commands = self._commands_of(process)
            self.to_signal += [each for each in commands if not programs.is_in_background(each)]

    def _commands_of(self, parent: Process) -> list[Process]:
        """Return whom to signal where nothing saves: the children, and through wrappers theirs."""
        commands = []
        for child in parent.children:
            if not self._is_done_with(child):
                # The end of a pipeline ends by itself, once it has passed on the last output.
                if not (child.reads_a_pipe() or programs.relays_output(child)):
                    commands.append(child)
                if programs.is_wrapper(child):
                    commands += self._commands_of(child)
        return commands

    def _could_save(self, process: Process) -> bool:
        if self._is_done_with(process) or programs.is_data_worker(process):
            return False
        # A process that blocks the signal has a thread or a descriptor that waits for it.
        has_handler = process.catches(self._signum) or process.blocks(self._signum)
        return has_handler and not programs.is_wrapper(process)

    def _has_trap(self, process: Process) -> bool:
        return programs.is_shell(process) and process.catches(self._signum)

    def _is_done_with(self, process: Process) -> bool:
        return process.pid in self._already_signalled or process.wait_status is not None


def dwarfs(process: Process, other: Process) -> bool:
    return process.memory > 2 * other.memory


def _awaits_a_trap(process: Process) -> bool:
    """Return whether a script's trap may be meant to pass the notice on, as another signal."""
    signums = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    return programs.is_in_background(process) and any(map(process.catches, signums))
