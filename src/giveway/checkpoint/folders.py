"""Checkpoints as folders, each of which appears whole or not at all."""

import contextlib
import operator
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from giveway.checkpoint import manifest
from giveway.checkpoint.scheduler import report_routine_save

# A step that is saved again gets a higher serial, so the first stays until the second is whole.
_PUBLISHED = re.compile(r"save-([0-9]+)-step-([0-9]+)")
_UNFINISHED = ".giveway-unfinished"
_DAMAGED = ".damaged"


class CheckpointError(Exception):
    """A checkpoint could not be saved or read. Those before it are as they were."""


class Checkpoint(NamedTuple):
    step: int
    folder: Path


class Checkpoints:
    """One run's checkpoints. Only one process may save to a folder at a time."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, and must be 1 or more.")
        chosen = folder or os.environ.get("GIVEWAY_CHECKPOINT_DIR") or "checkpoints"
        self.folder, self._keep = Path(chosen).absolute(), keep

    def latest(self) -> Checkpoint | None:
        """The newest that is whole. A damaged one is set aside, with a warning."""
        for _, found in self._newest_first():
            try:
                damage = manifest.damage(str(found.folder))
            except manifest.NewerFormat:
                raise CheckpointError(f"{found.folder} needs a later release of Giveway.") from None
            except OSError as error:
                raise CheckpointError(f"cannot read {found.folder}: {error}") from error
            if damage is None:
                return found
            _warn(f"{found.folder} is damaged ({damage}), and is not used.")
            # Or it would count among those that are kept, in place of a whole one.
            with contextlib.suppress(OSError):
                found.folder.rename(f"{found.folder}{_DAMAGED}")
        return None

    @contextlib.contextmanager
    def save(self, step: int) -> Iterator[Path]:
        """An empty folder to write to. It becomes a checkpoint if the block ends well."""
        if (step := operator.index(step)) < 0:
            raise ValueError(f"step is {step}, and must be 0 or more.")
        draft = self.folder / _UNFINISHED
        try:
            if draft.exists():
                _warn(f"an earlier save to {self.folder} was cut short, and is not used.")
                shutil.rmtree(draft)
            draft.mkdir(parents=True)
            yield draft
            manifest.seal(str(draft))
            draft.rename(self.folder / f"save-{self._next_serial():06}-step-{step}")
            manifest.sync(str(self.folder))
        except Exception as error:
            raise CheckpointError(
                f"step {step} was not saved to {self.folder}: {error}. "
                "Earlier checkpoints are as they were."
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        report_routine_save()
        for _, old in self._newest_first()[self._keep :]:
            shutil.rmtree(old.folder, ignore_errors=True)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"cannot read {self.folder}: {error}") from error

    def _next_serial(self) -> int:
        matches = filter(None, map(_PUBLISHED.match, self._names()))
        return 1 + max((int(match[1]) for match in matches), default=0)

    def _newest_first(self) -> list[tuple[int, Checkpoint]]:
        matches = filter(None, map(_PUBLISHED.fullmatch, self._names()))
        found = [(int(m[1]), Checkpoint(int(m[2]), self.folder / m[0])) for m in matches]
        return sorted(found, reverse=True)


def _warn(text: str) -> None:
    print(f"giveway: {text}", file=sys.stderr)
