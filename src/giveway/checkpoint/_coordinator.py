"""This module is what every framework's helper does after a step: agree, save, and give way."""

import sys
from collections.abc import Callable
from pathlib import Path

from giveway.checkpoint import _notice as notice
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, underlying_os_error, warn
from giveway.checkpoint._folders import Checkpoints, Folder
from giveway.checkpoint._ranks import CollectiveError, Ranks

_MAX_DEFERRED_STEPS = 2


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} is {count!r}, and must be a whole number from 1.")


def refuse_to_start_over(folder: Folder, argument: str) -> None:
    """Raise under Giveway, where a script that never resumes loses everything at each preemption.

    Elsewhere, only warn. `argument` is what the script has to pass in order to resume.
    """
    problem = f"{folder} has checkpoints, and this run starts from step 0. Pass {argument}"
    if find_client().is_started_again:
        raise CheckpointError(f"{problem}, or move them away.")
    warn(f"{problem} to resume.")


def report_resuming(ranks: Ranks, step: int, checkpoint: Path) -> None:
    if ranks.rank == 0:
        warn(f"resuming after step {step}, from {checkpoint}.")


class SaveCoordinator:
    """A SaveCoordinator makes all ranks save, and give way, at the same step.

    It counts steps and never reads a clock, on which the ranks would differ.
    """

    def __init__(self, ranks: Ranks, look_every: int, save_every: int | None = None) -> None:
        self.ranks = ranks
        self.scheduled = ranks.any(find_client().scheduled)
        self._look_every = look_every
        self._save_every = save_every
        self._last_failure = ""
        self._deferred_steps = 0
        """For how many steps a save has been put off."""
        notice.watcher.watch(ranks)

    def has_notice(self, step: int, *, at_once: bool = False) -> bool:
        """Return whether any rank has notice. Unless `at_once`, check only every `look_every`."""
        if not self.scheduled or (step % self._look_every and not at_once):
            return False
        return self.ranks.any(notice.has_notice())

    def end_step(
        self,
        step: int,
        checkpoints: Checkpoints,
        write: Callable[[Path], None],
        should_defer: Callable[[], bool] = lambda: False,
        steps: int = 1,
    ) -> None:
        """Save if that is due or the job has notice, and on notice give way.

        The save waits a step or two while `should_defer` says that this is a bad place to resume.
        `steps` is how many have been taken since the last call.
        """
        stop = self.has_notice(step, at_once=self._deferred_steps > 0 or steps > 1)
        is_due = self._save_every is not None and step % self._save_every < steps
        if not (stop or is_due or self._deferred_steps):
            return
        if self._deferred_steps < _MAX_DEFERRED_STEPS and self.ranks.any(should_defer()):
            self._deferred_steps += 1
        else:
            self._deferred_steps = 0
            self.save(step, checkpoints, write, stop=stop)

    def save(
        self, step: int, checkpoints: Checkpoints, write: Callable[[Path], None], *, stop: bool
    ) -> None:
        """Save, and give way if `stop` is set.

        A full disk only gives a warning, since to end the run would lose all that is unsaved.
        """
        try:
            with checkpoints.save(step) as folder:
                write(folder)
        except CollectiveError as error:
            if not self.ranks.any(underlying_os_error(error) is not None):
                raise  # This is a fault in the program, which no later save would escape.
            # Under notice every step tries again, so the same cause is not repeated.
            _, _, cause = str(error).partition(" was not saved")
            if self.ranks.rank == 0 and (cause != self._last_failure or not stop):
                warn(str(error))
            self._last_failure = cause
            if self.ranks.any(notice.watcher.terminated):
                sys.exit(notice.GAVE_WAY)
        else:
            if stop:
                self.give_way(step)

    def give_way(self, step: int) -> None:
        if self.ranks.rank == 0:
            warn(f"step {step} is saved, and this job gives way.")
        notice.give_way_together(self.ranks)
