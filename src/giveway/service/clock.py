"""The live loop's time."""

import time


class Clock:
    """The time of day when the server started, running on steadily however the date is set."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def from_wall(self, moment: float) -> float:
        return moment - time.time() + self.now()

    def to_wall(self, moment: float) -> float:
        return moment + time.time() - self.now()
