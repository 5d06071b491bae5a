"""A server's clock tells the time of day, but never jumps when the date is set."""

import time

from giveway._protocol.run_files import uptime


class Clock:
    """A clock starts at the time of day, and runs on steadily however the date is set."""

    def __init__(self) -> None:
        self.booted_at = time.time() - uptime()
        """What this clock would have shown when the machine started."""

    def now(self) -> float:
        return self.booted_at + uptime()

    def date_ahead(self) -> float:
        """Return how many seconds the date is ahead of this clock."""
        return time.time() - self.now()

    def from_wall(self, moment: float) -> float:
        return moment - time.time() + self.now()

    def to_wall(self, moment: float) -> float:
        return moment + time.time() - self.now()


class DateClock(Clock):
    """This clock shows the date itself, for a server that only follows dated records."""

    def now(self) -> float:
        return time.time()


def to_the_second(date: float) -> int:
    """Round a date so that servers whose clocks differ a little agree on it.

    It rounds up from a quarter, so that neither a whole second nor a half lies on the edge.
    """
    return round(date + 0.25)
