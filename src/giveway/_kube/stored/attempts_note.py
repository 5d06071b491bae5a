"""The commands note a workload's count of attempts on it, where that outlasts its pods."""

from typing import NamedTuple

from giveway._kube.translate.keys import PREFIX, Keys, number_in

ATTEMPTS = f"{PREFIX}attempts"
MOST_ATTEMPTS = 100_000


class AttemptsNote(NamedTuple):
    """This is the number of a workload's last attempt, and a time by which that had started."""

    number: int = 0
    started_by: float = 0.0

    @classmethod
    def read(cls, keys: Keys) -> "AttemptsNote":
        """Anyone may edit the note, so one that cannot be read says that there was no attempt."""
        number, _, started_by = keys.get(ATTEMPTS, "").partition(" ")
        try:
            return cls(number_in(number, MOST_ATTEMPTS) or 0, float(started_by))
        except ValueError:
            return cls()

    def encode(self) -> str:
        return f"{self.number} {self.started_by!r}"
