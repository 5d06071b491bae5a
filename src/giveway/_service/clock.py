"""The live loop's time."""

import time

from giveway._protocol.run_files import uptime


class Clock:
    """The time of day when the server started, running on steadily however the date is set.

    `booted_at` is what it would have shown when the machine started.
    """

    def __init__(self) -> None:
        self.booted_at = time.time() - uptime()

    def now(self) -> float:
        return self.booted_at + uptime()

    def from_wall(self, moment: float) -> float:
        return moment - time.time() + self.now()

    def to_wall(self, moment: float) -> float:
        return moment + time.time() - self.now()
