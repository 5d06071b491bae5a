"""This module finds, checks and removes the checkpoints in a Transformers Trainer's `output_dir`.

A checkpoint is scheduled if the Trainer would have saved it without Giveway. One that is saved only
on notice, or because training has ended, is extra, and never takes the place of a scheduled one.
"""

import json
import re
import shutil
import time
from pathlib import Path

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint._folders import Folder, set_aside
from giveway.checkpoint._ranks import Ranks

STATE = "trainer_state.json"
EXTRA = "giveway-extra"
"""This empty file marks an extra checkpoint. It is not in the manifest, so it can be removed."""

_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")


def latest(output_dir: Folder, ranks: Ranks) -> Path | None:
    """Return the newest whole checkpoint, and set aside any newer ones."""
    folders = ranks.run_on_first(lambda: _newest_first(output_dir))
    # Checkpoints from before the callback was added have no manifest.
    lenient = not ranks.run_on_first(lambda: has_any_manifest(output_dir))
    for folder in folders:
        damage = _find_damage(folder, ranks, lenient=lenient)
        if damage is None:
            return folder
        if ranks.rank == 0:
            new_name = folder.with_name(f"damaged-{time.time():.0f}-{folder.name}")
            set_aside(folder, new_name, damage)
    return None


def has_any_manifest(output_dir: Folder) -> bool:
    return any((folder / manifest.NAME).exists() for folder in _newest_first(output_dir))


def is_extra(folder: Folder) -> bool:
    return Path(folder, EXTRA).exists()


def remove_old_extras(newest: Path, *, keep_spare: bool) -> None:
    """Remove the extra checkpoints that a newer one replaces, or all but the last of them."""
    others = [path for path in _newest_first(newest.parent) if path != newest]
    for path in others[1:] if keep_spare else others:
        if is_extra(path):
            shutil.rmtree(path, ignore_errors=True)


def remove_old_scheduled(newest: Path, limit: int, best: str | None) -> None:
    """Keep `limit` scheduled checkpoints. As in the Trainer, the newest and the best stay."""
    kept = {newest.name, Path(best or newest).name}
    others = [path for path in _newest_first(newest.parent) if path.name not in kept]
    for path in others[max(0, limit - len(kept)) :]:
        shutil.rmtree(path, ignore_errors=True)


def _newest_first(output_dir: Folder) -> list[Path]:
    by_step = []
    for path in Path(output_dir).glob("checkpoint-*"):
        if match := _CHECKPOINT_NAME.fullmatch(path.name):
            by_step.append((int(match[1]), path))
    return [path for _, path in sorted(by_step, reverse=True)]


def _find_damage(folder: Path, ranks: Ranks, *, lenient: bool) -> str | None:
    if not lenient:
        return manifest.find_damage(str(folder), ranks)
    return (
        None if ranks.run_on_first(lambda: _has_its_last_file(folder)) else "its save was cut short"
    )


def _has_its_last_file(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / STATE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
