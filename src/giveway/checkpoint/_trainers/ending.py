"""This module decides what a run does with a checkpoint in which training had ended.

A job that was preempted after its training goes on with what follows. A new job in the same folder
must not pass the old weights off as its own.
"""

from pathlib import Path
from typing import TypedDict

from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, warn


class Origin(TypedDict):
    """An Origin says which run saved a checkpoint. Its keys are part of the checkpoint's format."""

    run: str
    limits: list[float | None]
    """The settings that say how long to train, such as the numbers of steps and of epochs."""


def this_origin(limits: list[float | None]) -> Origin:
    return {"run": find_client().run_key(), "limits": limits}


def stop_holds(saved: Origin | None, limits: list[float | None]) -> bool:
    """Return whether a run that was told to stop early stays stopped.

    It does if Giveway has started it again. Someone who does so by hand means to train on.
    """
    has_same_limits = saved is None or saved["limits"] == limits
    return find_client().is_started_again and has_same_limits and not _is_new_job(saved)


def report_nothing_to_train(folder: Path, step: int, saved: Origin | None, rank: int) -> None:
    """Raise in a new job. Where this may be the same job started again, only say so."""
    problem = f"training had already ended at step {step}, in {folder}, so nothing is trained"
    if _is_new_job(saved):
        raise CheckpointError(
            f"{problem}. To train on, raise the number of steps or epochs. "
            "To start again, name another folder."
        )
    if rank == 0:
        warn(f"{problem}.")


def _is_new_job(saved: Origin | None) -> bool:
    # A launcher or a shell loop can start a script again within the first attempt.
    is_own = saved is not None and saved["run"] == find_client().run_key()
    return find_client().is_first_attempt() and not is_own
