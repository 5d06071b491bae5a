"""Checkpoints as folders, each of which appears whole or not at all."""

import contextlib
import fcntl
import operator
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint._errors import CheckpointError, cause_of, warn
from giveway.checkpoint._links import find_link
from giveway.checkpoint._notice import report_save
from giveway.checkpoint._ranks import ALONE, FailedTogether, Ranks

Folder = str | os.PathLike[str]

# A step that is saved again gets a higher serial, so the first stays until the second is whole.
_PUBLISHED = re.compile(r"save-([0-9]+)-step-([0-9]+)")
_UNFINISHED, _DISCARDED, _LOCK = ".giveway-unfinished-", ".giveway-discarded-", ".giveway-lock"
_DAMAGED = ".damaged"


class Checkpoint(NamedTuple):
    step: int
    folder: Path


class Checkpoints:
    """One process's checkpoints."""

    _ranks = ALONE

    def __init__(self, folder: Folder | None = None, *, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, and must be 1 or more.")
        chosen = folder or os.environ.get("GIVEWAY_CHECKPOINT_DIR")
        if not chosen and find_link().in_a_pod:
            raise CheckpointError(
                "checkpoints would go with the pod. "
                "Set GIVEWAY_CHECKPOINT_DIR to a folder on a volume that outlasts it."
            )
        self.folder, self._keep = Path(chosen or "checkpoints").expanduser().absolute(), keep

    def latest(self) -> Checkpoint | None:
        """The newest that is whole. A damaged one is set aside, with a warning."""
        ranks = self._ranks
        if ranks.first(self._has_a_draft) and not ranks.rank:
            warn(f"a save to {self.folder} was cut short or is under way, and is not used.")
        for found in ranks.first(self._newest_first):
            if (damage := manifest.damage(str(found.folder), ranks)) is None:
                return found
            if not ranks.rank:
                set_aside(found.folder, Path(f"{found.folder}{_DAMAGED}"), damage)
        return None

    @contextlib.contextmanager
    def save(self, step: int) -> Iterator[Path]:
        """An empty folder to write to. It becomes a checkpoint if the block ends well."""
        if (step := operator.index(step)) < 0:
            raise ValueError(f"step is {step}, and must be 0 or more.")
        ranks, began = self._ranks, time.monotonic()
        with contextlib.ExitStack() as tidy_up:
            try:
                draft = ranks.first(lambda: self._begin(tidy_up))
                if ranks.any(not draft.is_dir()):
                    raise FailedTogether(manifest.NOT_SHARED)
                yield draft
                manifest.seal(str(draft), ranks)
                ranks.first(lambda: self._publish(draft, step))
            except Exception as error:
                in_step = ranks.size == 1 or isinstance(error, FailedTogether)
                raise (FailedTogether if in_step else CheckpointError)(
                    f"step {step} was not saved to {self.folder}: {cause_of(error)}. "
                    "Earlier checkpoints are as they were."
                ) from error
        report_save(ranks, time.monotonic() - began)

    def _begin(self, tidy_up: contextlib.ExitStack) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        tidy_up.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            tidy_up.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A child may have inherited it.
        except BlockingIOError:
            raise CheckpointError("another process is saving there") from None
        except OSError:
            pass  # This disk has no locks.
        for name in self._names():
            if name.startswith((_UNFINISHED, _DISCARDED)):
                shutil.rmtree(self.folder / name, ignore_errors=True)
        # A new name each time, of which no other machine can have a stale picture.
        draft = self.folder / f"{_UNFINISHED}{os.urandom(4).hex()}"
        draft.mkdir()
        tidy_up.callback(shutil.rmtree, draft, ignore_errors=True)
        return draft

    def _publish(self, draft: Path, step: int) -> None:
        matches = filter(None, map(_PUBLISHED.match, self._names()))
        serial = 1 + max((int(match[1]) for match in matches), default=0)
        draft.rename(self.folder / f"save-{serial:06}-step-{step}")
        manifest.sync(str(self.folder))
        for old in self._newest_first()[self._keep :]:
            with contextlib.suppress(OSError):
                shutil.rmtree(old.folder.rename(self.folder / f"{_DISCARDED}{old.folder.name}"))

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"cannot read {self.folder}: {error.strerror}") from error

    def _has_a_draft(self) -> bool:
        return any(name.startswith(_UNFINISHED) for name in self._names())

    def _newest_first(self) -> list[Checkpoint]:
        matches = filter(None, map(_PUBLISHED.fullmatch, self._names()))
        in_order = sorted(matches, key=lambda match: int(match[1]), reverse=True)
        return [Checkpoint(int(match[2]), self.folder / match[0]) for match in in_order]


class SharedCheckpoints(Checkpoints):
    """Those of several ranks, all of which write to one folder."""

    def __init__(self, ranks: Ranks, folder: Folder | None, keep: int) -> None:
        super().__init__(folder, keep=keep)
        self._ranks = ranks


def set_aside(folder: Path, new_name: Path, damage: str) -> None:
    """Or it would count among those that are kept, in place of a whole one."""
    warn(f"{folder} is damaged ({damage}), and is not used.")
    with contextlib.suppress(OSError):
        folder.rename(new_name)
