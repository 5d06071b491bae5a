"""This module stores checkpoints as folders, each of which appears whole or not at all."""

import contextlib
import fcntl
import operator
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint import _trainings as trainings
from giveway.checkpoint._client import Save
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, describe_cause, warn
from giveway.checkpoint._loops.caller import purpose_of_reading
from giveway.checkpoint._notice import report_save
from giveway.checkpoint._ranks import SINGLE_PROCESS, CollectiveError, Ranks
from giveway.checkpoint._trainings import base_folder

Folder = str | os.PathLike[str]

# A step that is saved again gets a higher serial, so the first stays until the second is whole.
_PUBLISHED = re.compile(r"save-(?P<serial>[0-9]+)-step-(?P<step>[0-9]+)")
_UNFINISHED = ".giveway-unfinished-"
_DISCARDED = ".giveway-discarded-"
_LOCK = ".giveway-lock"
_DAMAGED = ".damaged"


class Checkpoint(NamedTuple):
    """A Checkpoint is one whole save: the `step` it was saved at, and the `folder` of its files."""

    step: int
    folder: Path


class Checkpoints:
    """These are the checkpoints of one process, in one folder. A crash never damages them.

    Args:
        folder: Where they are kept. The default is $GIVEWAY_CHECKPOINT_DIR, or else
            `checkpoints` in the working directory. In a pod, one of the first two is required.
            A Slurm batch job with GIVEWAY_SLURM_NOTICE=1 gets `checkpoints/CLUSTER-JOBID`.
            In that folder, each training of a job gets one of its own when it calls `latest()`.
        keep: How many to keep. Each save removes any older ones.
    """

    _ranks = SINGLE_PROCESS

    def __init__(self, folder: Folder | None = None, *, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, and must be 1 or more.")
        self.folder = base_folder(folder)
        self._named_folder = folder
        self._is_settled = False
        """Whether it is known to which of the job's trainings these checkpoints belong."""
        self._only_reads = False
        self._resumed_at: tuple[CodeType, int] | None = None
        if not folder:
            self.folder = trainings.last_training()
        self._keep = keep

    def latest(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, or None if there is none.

        Its files are checked first. A damaged checkpoint is renamed and skipped, with a warning.
        """
        caller = sys._getframe(1)
        if not self._is_settled:
            self._settle(caller)
        elif self._resumed_at == (caller.f_code, caller.f_lineno):
            self._resumed_at = None
            warn(
                f"latest() is called again for {self.folder}. If this is another training, "
                "give it a Checkpoints() of its own, or it takes the last one's checkpoint."
            )
        ranks = self._ranks
        if ranks.run_on_first(self._has_draft) and ranks.rank == 0:
            warn(f"a save to {self.folder} was cut short or is under way, and is not used.")
        for checkpoint in ranks.run_on_first(self._newest_first):
            damage = manifest.find_damage(str(checkpoint.folder), ranks)
            if damage is None:
                return checkpoint
            if ranks.rank == 0:
                set_aside(checkpoint.folder, Path(f"{checkpoint.folder}{_DAMAGED}"), damage)
        return None

    def _settle(self, caller: FrameType) -> None:
        self._is_settled = True
        if caller.f_globals.get("__package__") == __package__:
            return  # A framework's helper begins its training itself.
        purpose = purpose_of_reading(caller, has_trained=bool(find_client().trainings))
        named = self._named_folder
        is_jobs_folder = not named or os.fspath(named) == find_client().job_folder()
        if purpose == "train":
            self.folder = trainings.begin_training(named)
            if is_jobs_folder:
                self._resumed_at = (caller.f_code, caller.f_lineno)
        elif not is_jobs_folder:
            return
        elif purpose == "peek":
            self.folder = trainings.next_training()
        else:
            self.folder = trainings.last_training()
            self._only_reads = trainings.has_begun_any()

    @contextlib.contextmanager
    def save(self, step: int) -> Iterator[Path]:
        """Give a `with` block an empty folder, which becomes a checkpoint when the block ends.

        If the block raises an error, or the files cannot be stored, the folder is removed and
        CheckpointError is raised. A save that succeeds is reported to the scheduler.
        """
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"step is {step}, and must be 0 or more.")
        if self._only_reads:
            warn(f"an earlier training of this job used {self.folder} too. Name another folder.")
        self._only_reads = False
        self._is_settled = True
        ranks = self._ranks
        began = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            try:
                draft = ranks.run_on_first(lambda: self._create_draft(cleanup))
                if ranks.any(not draft.is_dir()):
                    raise CollectiveError(manifest.NOT_SHARED)
                yield draft
                manifest.write(str(draft), ranks)
                ranks.run_on_first(lambda: self._publish(draft, step))
            except Exception as error:
                in_step = ranks.size == 1 or isinstance(error, CollectiveError)
                error_type = CollectiveError if in_step else CheckpointError
                raise error_type(
                    f"step {step} was not saved to {self.folder}: {describe_cause(error)}. "
                    "Earlier checkpoints are as they were."
                ) from error
        report_save(ranks, time.monotonic() - began, Save(self.folder, step))

    def _create_draft(self, cleanup: contextlib.ExitStack) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A child may have inherited it.
        except BlockingIOError:
            raise CheckpointError("another process is saving there") from None
        except OSError:
            pass  # This disk has no locks.
        for name in self._names():
            if name.startswith((_UNFINISHED, _DISCARDED)):
                shutil.rmtree(self.folder / name, ignore_errors=True)
        # The name is new each time, so that no other machine can have it in a stale cache.
        draft = self.folder / f"{_UNFINISHED}{os.urandom(4).hex()}"
        draft.mkdir()
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        return draft

    def _publish(self, draft: Path, step: int) -> None:
        matches = filter(None, map(_PUBLISHED.match, self._names()))
        serial = 1 + max((int(match["serial"]) for match in matches), default=0)
        draft.rename(self.folder / f"save-{serial:06}-step-{step}")
        manifest.sync(str(self.folder))
        for old in self._newest_first()[self._keep :]:
            with contextlib.suppress(OSError):
                # It is renamed first, so that a half-removed folder is not taken for a checkpoint.
                discarded = old.folder.rename(self.folder / f"{_DISCARDED}{old.folder.name}")
                shutil.rmtree(discarded)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"cannot read {self.folder}: {error.strerror}") from error

    def _has_draft(self) -> bool:
        return any(name.startswith(_UNFINISHED) for name in self._names())

    def _newest_first(self) -> list[Checkpoint]:
        matches = filter(None, map(_PUBLISHED.fullmatch, self._names()))
        in_order = sorted(matches, key=lambda match: int(match["serial"]), reverse=True)
        return [Checkpoint(int(match["step"]), self.folder / match.group()) for match in in_order]


class SharedCheckpoints(Checkpoints):
    """These are the checkpoints of several ranks, all of which write to one folder."""

    def __init__(self, ranks: Ranks, folder: Folder | None, keep: int) -> None:
        super().__init__(folder, keep=keep)
        self._ranks = ranks


def set_aside(folder: Path, new_name: Path, damage: str) -> None:
    """Rename a damaged checkpoint, so that it is not kept in place of a whole one."""
    warn(f"{folder} is damaged ({damage}), and is not used.")
    with contextlib.suppress(OSError):
        folder.rename(new_name)
