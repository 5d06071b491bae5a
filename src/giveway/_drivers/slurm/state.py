"""This module stores what the next server must know, and Slurm cannot tell it."""

import logging
from pathlib import Path

import msgspec
from msgspec import Struct

from giveway._model.events import PersistentState
from giveway._protocol.errors import UserError
from giveway._protocol.run_files import write_json

log = logging.getLogger(__name__)

_TIME_TO_GO = 120.0
"""How long after a notice's deadline the end of its run is still put down to it."""


class Notice(Struct):
    """This records that one run of an idle job was given notice."""

    job_id: str
    restarts: int
    deadline: float
    idle_for: float
    is_last: bool
    """Whether the job is to be cancelled, and not requeued."""
    is_withdrawn: bool = False

    @property
    def lapses_at(self) -> float:
        return self.deadline + _TIME_TO_GO


class Stored(Struct):
    """This is the file's content."""

    engine: PersistentState | None = None
    notices: dict[str, Notice] = {}
    """By the key of the run."""
    policy_path: str = ""
    policy_text: str | None = None
    """What that file had when it was last accepted."""


class StateFile:
    """A StateFile is read once, and written whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.problem: str | None = None
        try:
            self.stored = msgspec.json.decode(path.read_bytes(), type=Stored)
        except FileNotFoundError:
            self.stored = Stored()
        except (OSError, msgspec.MsgspecError) as error:
            raise UserError(
                f"{path} cannot be read: {error}. If you remove it, the server forgets only which "
                "jobs it has lately reclaimed."
            ) from None

    def save(self) -> bool:
        """Say whether it has been written."""
        try:
            write_json(str(self._path), msgspec.to_builtins(self.stored))
        except OSError as error:
            problem = (
                f"cannot write {self._path}: {error.strerror}. Meanwhile nothing is reclaimed."
            )
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            return False
        self.problem = None
        return True
