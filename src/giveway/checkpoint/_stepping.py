"""What every framework does after an optimizer step: agree, save, and give way."""

import sys
from collections.abc import Callable
from pathlib import Path

from giveway.checkpoint import _notice as notice
from giveway.checkpoint._errors import CheckpointError, os_error_beneath, warn
from giveway.checkpoint._folders import Checkpoints, Folder
from giveway.checkpoint._links import find_link
from giveway.checkpoint._ranks import FailedTogether, Ranks

_MOST_PUT_OFF = 2


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} is {count!r}, and must be a whole number from 1.")


def refuse_to_start_over(folder: Folder, argument: str) -> None:
    """Under Giveway, a script that never resumes would lose everything at each preemption."""
    said = f"{folder} has checkpoints, and this run starts from step 0. Pass {argument}"
    if find_link().scheduled:
        raise CheckpointError(f"{said}, or move them away.")
    warn(f"{said} to resume.")


class Stepper:
    """It goes by steps and never by a clock, on which the ranks would differ."""

    def __init__(self, ranks: Ranks, look_every: int, save_every: int | None = None) -> None:
        self.ranks, self._look_every, self._save_every = ranks, look_every, save_every
        self.scheduled = ranks.any(find_link().scheduled)
        self._last_failure, self._put_off = "", 0
        notice.lookout.watch(ranks)

    def has_notice(self, step: int, *, at_once: bool = False) -> bool:
        """Whether any rank has."""
        if not self.scheduled or (step % self._look_every and not at_once):
            return False
        return self.ranks.any(notice.has_notice())

    def end_step(
        self,
        step: int,
        checkpoints: Checkpoints,
        write: Callable[[Path], None],
        is_awkward: Callable[[], bool],
    ) -> None:
        """A save is put off by a step or two from where it would be awkward to resume."""
        stop = self.has_notice(step, at_once=self._put_off > 0)
        is_due = self._save_every is not None and step % self._save_every == 0
        if not (stop or is_due or self._put_off):
            return
        if self._put_off < _MOST_PUT_OFF and self.ranks.any(is_awkward()):
            self._put_off += 1
        else:
            self._put_off = 0
            self.save(step, checkpoints, write, stop=stop)

    def save(
        self, step: int, checkpoints: Checkpoints, write: Callable[[Path], None], *, stop: bool
    ) -> None:
        """A full disk does not end the run, which would lose all that it has not saved."""
        try:
            with checkpoints.save(step) as folder:
                write(folder)
        except FailedTogether as error:
            if not self.ranks.any(os_error_beneath(error) is not None):
                raise  # A fault in the program, which no later save would escape.
            cause = str(error).partition(" was not saved")[2]
            if not self.ranks.rank and (cause != self._last_failure or not stop):
                warn(str(error))
            self._last_failure = cause
            if self.ranks.any(notice.lookout.terminated):
                sys.exit(notice.GAVE_WAY)
        else:
            if stop:
                self.give_way(step)

    def give_way(self, step: int) -> None:
        if not self.ranks.rank:
            warn(f"step {step} is saved, and this job gives way.")
        notice.give_way_together(self.ranks)
