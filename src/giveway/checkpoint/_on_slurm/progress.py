"""This module tells a job that gets further in each attempt from one that would never end."""

import contextlib
import re
from pathlib import Path
from typing import TypedDict, cast

from giveway._protocol.run_files import read_json, write_json
from giveway.checkpoint._client import Save

_LATER_TRAINING = re.compile(r"training-[0-9]{1,5}")
_MAX_STALLS = 2
_MAX_STALLS_UNMEASURED = 20
"""This applies to a script that saves by its own means, whose steps we cannot see."""


class _Record(TypedDict):
    """A record says how far a job has got. Its keys are part of a stored format."""

    folder: str
    step: int
    changed: int
    """When that folder had last changed, in nanoseconds."""
    stalls: int
    """How many attempts in a row have got no further."""


def note_attempt(job_folder: Path, job: str, save: Save | None) -> str | None:
    """Note where an attempt has ended, and return why the job should end too, if it should."""
    path = str(job_folder / f".giveway-progress-{job}")
    last = cast(_Record | None, read_json(path))
    if save and (not last or _is_further(save, last)):
        record = _Record(
            folder=str(save.folder), step=save.step, changed=_changed(save.folder), stalls=0
        )
    else:
        record = last or _Record(folder="", step=-1, changed=0, stalls=0)
        record["stalls"] += 1
    with contextlib.suppress(OSError):  # The job was warned of this when it began.
        write_json(path, record, 0o666)
    if record["stalls"] < (_MAX_STALLS if save else _MAX_STALLS_UNMEASURED):
        return None
    if not save:
        return f"it has given way {record['stalls']} times with no save by giveway.checkpoint"
    return (
        f"{record['stalls']} attempts in a row have got no further than step {record['step']} in "
        f"{record['folder']}. Check that it resumes from there, and has time to train"
    )


def _is_further(save: Save, last: _Record) -> bool:
    if str(save.folder) == last["folder"]:
        return save.step > last["step"]
    # Another folder is a later training, unless the script names a new one at each start.
    is_later = not last["folder"] or bool(_LATER_TRAINING.fullmatch(save.folder.name))
    return is_later or _changed(Path(last["folder"])) != last["changed"]


def _changed(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0
