"""This module gives each training of a job a folder of its own, the same in every attempt.

A job may train several models, for several seeds or folds. The first keeps its checkpoints in the
job's folder, and the others in `training-2` and so on inside it. A training is known by its
process's command and variables, and by its place among that process's trainings.
"""

import atexit
import contextlib
import fcntl
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from giveway._protocol.run_files import read_json, write_json
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, warn
from giveway.checkpoint._notice import watcher
from giveway.checkpoint._ranks import SINGLE_PROCESS, Ranks

_REGISTER = ".giveway-trainings"
_ENDED = ".giveway-ended-by-break"
_RANK_OPTION = re.compile(r"\0-[-\w]*rank[=\0][0-9]+")
_CHANGING_VARIABLES = re.compile(
    r"GIVEWAY_|TORCHELASTIC_|TORCHINDUCTOR_|PET_|MASTER_|CUDA_VISIBLE|.*RANK$|(_|OLDPWD|SHLVL)$"
)
_ADVICE = "To choose for yourself, name a folder for each training."


class _Entry(TypedDict):
    """An entry of the register describes one training. Its keys are part of a stored format."""

    command: str
    environment: str
    seed: int | None
    attempt: str
    """The last attempt that began this training."""
    checkpoints: list[str]
    """What its folder held then."""
    is_renamed: bool
    """Whether that attempt began it with another command than the one before."""
    has_ended: bool
    """Whether its process went on to another training, or exited without giving way."""
    has_exited: bool


def base_folder(folder: str | os.PathLike[str] | None) -> Path:
    """Return the folder that a script names, or else the job's."""
    chosen = folder or find_client().job_folder()
    if not chosen and find_client().in_pod:
        raise CheckpointError(
            "checkpoints would go with the pod. "
            "Set GIVEWAY_CHECKPOINT_DIR to a folder on a volume that outlasts it."
        )
    return Path(chosen or "checkpoints").expanduser().absolute()


def begin_training(
    folder: str | os.PathLike[str] | None, ranks: Ranks = SINGLE_PROCESS, *, apart: bool = False
) -> Path:
    """Return the folder of a training that begins now. Call it once for each training.

    A folder that the script names is used as it is, unless it is the job's or `apart` is set.
    """
    return ranks.run_on_first(lambda: _begin(folder, apart=apart))


def next_training() -> Path:
    """Return the folder that `begin_training(None)` would."""
    base = base_folder(None)
    return _folder_of(base, _find(base, _read(base)))


def last_training() -> Path:
    """Return the folder of the training that this process began last, or else this job."""
    base = base_folder(None)
    if begun := find_client().trainings.get(base):
        return _folder_of(base, begun[-1])
    entries = _read(base) if find_client().is_started_again else []
    current = [index for index, entry in enumerate(entries) if entry["attempt"] == _attempt()]
    return _folder_of(base, max(current, default=max(len(entries) - 1, 0)))


def has_begun_any() -> bool:
    """Return whether this process, or another of this attempt, has begun a training."""
    base = base_folder(None)
    is_in_register = any(entry["attempt"] == _attempt() for entry in _read(base))
    return base in find_client().trainings or is_in_register


def _begin(folder: str | os.PathLike[str] | None, *, apart: bool) -> Path:
    base = base_folder(folder)
    client = find_client()
    is_jobs_folder = base == Path(client.job_folder())
    is_named = bool(folder) and not (apart or is_jobs_folder)
    _note_last_saves()
    # In a notebook, to run a cell again is to resume.
    if not client.is_started_again and (is_named or hasattr(sys, "ps1")):
        return base
    with _register(base) as entries:
        index = _find(base, entries)
        own = base if is_named else _folder_of(base, index)
        begun = client.trainings.setdefault(base, [])
        known = entries[index] if index < len(entries) else None
        if not is_named:
            _explain(own, index, known, shares_process=bool(begun))
        elif any(entry["attempt"] == _attempt() for entry in entries[:index]):
            warn(f"an earlier training of this job used {base} too, and this one resumes from it.")
        if client.is_started_again:
            for earlier in begun:
                if earlier < len(entries):
                    entries[earlier]["has_ended"] = True
            if not known or known["attempt"] != _attempt():
                entries[index : index + 1] = [_new_entry(own, known)]
        begun.append(index)
    return own


def _find(base: Path, entries: list[_Entry]) -> int:
    """Return the index of the training that begins now. It is past the end if that is new."""
    begun = find_client().trainings.get(base, [])
    if not find_client().is_started_again:
        return len(begun)
    command = _command()
    later = range(begun[-1] + 1 if begun else 0, len(entries))
    same = [
        index
        for index in later
        if entries[index]["command"] == command and not _is_another_process(entries[index])
    ]
    if same:
        # The seed finds the right one in a script that skips the trainings it has finished.
        return min(same, key=lambda index: _differences(entries[index]))
    # A command may be new in each attempt, for instance if it has the time in it.
    waiting = [index for index in later if entries[index]["attempt"] != _attempt()]
    begun_now = [entry for entry in entries if entry["attempt"] == _attempt()]
    commands_change = all(entry["is_renamed"] for entry in begun_now)
    if commands_change and not all(entries[index]["has_ended"] for index in waiting):
        return waiting[0]
    return len(entries)


def _is_another_process(entry: _Entry) -> bool:
    """Return whether this attempt has run the same command for another training, as with SEED=1.

    The ranks of one training may differ in their variables too, but they run at the same time.
    """
    differs = entry["attempt"] == _attempt() and entry["environment"] != _environment()
    return differs and (entry["has_exited"] or not _is_rank())


def _differences(entry: _Entry) -> tuple[bool, bool]:
    return entry["environment"] != _environment(), entry["seed"] != _seed()


def _explain(folder: Path, index: int, known: _Entry | None, *, shares_process: bool) -> None:
    """Say how a training was told from the others, wherever that could be wrong."""
    name = f"training {index + 1} of this job, in {folder}"
    if known is None:
        if index:
            order = " Every attempt must begin them in the same order, and skip none."
            warn(f"this is {name}.{order if shares_process else ''} {_ADVICE}")
    elif known["command"] != _command():
        warn(f"the command has changed, and this is taken for {name}. {_ADVICE}")
    elif known["attempt"] == _attempt() and (
        not _is_rank() or known["checkpoints"] != _checkpoints_in(folder)
    ):
        warn(f"the same command has run before, so this is taken for {name}. {_ADVICE}")
    elif known["has_ended"]:
        warn(f"this is taken for {name}, which had ended. {_ADVICE}")


def _new_entry(folder: Path, known: _Entry | None) -> _Entry:
    return {
        "command": _command(),
        "environment": _environment(),
        "seed": _seed(),
        "attempt": _attempt(),
        "checkpoints": _checkpoints_in(folder),
        "is_renamed": known is not None and known["command"] != _command(),
        "has_ended": False,
        "has_exited": False,
    }


def note_save_after_break(folder: Path, step: int | None) -> None:
    """Note a save that is the training's last unless it trains on, or with None that it has."""
    last_saves = find_client().last_saves
    if step is not None:
        last_saves[folder] = _ending(step)
    elif last_saves.pop(folder, None):
        (folder / _ENDED).unlink(missing_ok=True)


def has_ended_by_break(folder: Path, step: int) -> bool:
    """Return whether this job left the training's loop for good at this step."""
    try:
        return bool(find_client().job_id()) and (folder / _ENDED).read_text() == _ending(step)
    except OSError:
        return False


def _ending(step: int) -> str:
    return f"{find_client().job_id()} {_command()} {step}"


def _note_last_saves() -> None:
    if find_client().job_id():
        for folder, ending in find_client().last_saves.items():
            with contextlib.suppress(OSError):  # The next attempt then warns instead.
                (folder / _ENDED).write_text(ending)


def _has_exited_cleanly() -> bool:
    """Return, as the process exits, whether it was neither stopped nor ended by an error."""
    is_stopped = watcher.gave_way or watcher.terminated or find_client().has_notice()
    return not is_stopped and not hasattr(sys, "last_value")


@atexit.register
def _end_trainings() -> None:
    """Note that this process's trainings are over, so that no other command is taken for them."""
    if not _has_exited_cleanly():
        return
    _note_last_saves()
    for base, begun in find_client().trainings.items():
        if base.is_dir():
            with _register(base) as entries:
                for index, entry in enumerate(entries):
                    entry["has_ended"] |= index in begun
                    entry["has_exited"] |= index in begun


def _folder_of(base: Path, index: int) -> Path:
    return base / f"training-{index + 1}" if index else base


def _checkpoints_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*-[0-9]*") if "training-" not in path.name)


def _command() -> str:
    """Return a digest of the command that is the same on every rank, and gives no secret away."""
    script, *arguments = sys.argv
    words = "\0".join([os.path.abspath(script), *arguments])
    return hashlib.sha256(os.fsencode(_RANK_OPTION.sub("", words))).hexdigest()


def _environment() -> str:
    """Return a digest of the variables, without those that change with the attempt or the rank."""
    variables = find_client().first_variables
    kept = sorted(item for item in variables.items() if not _CHANGING_VARIABLES.match(item[0]))
    return hashlib.sha256(ascii(kept).encode()).hexdigest()


def _is_rank() -> bool:
    return "RANK" in os.environ or "LOCAL_RANK" in os.environ or find_client().is_one_of_several


def _seed() -> int | None:
    torch = sys.modules.get("torch")
    return torch.initial_seed() if torch else None


def _attempt() -> str:
    return find_client().attempt()


def _read(base: Path) -> list[_Entry]:
    entries = (read_json(str(base / _REGISTER)) or {}).get("trainings")
    return entries if isinstance(entries, list) else []


@contextlib.contextmanager
def _register(base: Path) -> Iterator[list[_Entry]]:
    """Yield the register's entries, and store what changes. Outside Giveway there is none."""
    if not find_client().is_started_again:
        yield []
        return
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # This disk has no locks, or cannot be written.
            base.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context((base / f"{_REGISTER}.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        entries = _read(base)
        before = json.dumps(entries)
        yield entries
        try:
            if json.dumps(entries) != before:
                write_json(str(base / _REGISTER), {"trainings": entries}, 0o666)
        except OSError as error:
            warn(f"cannot note in {base} which training this is: {error.strerror}. {_ADVICE}")
