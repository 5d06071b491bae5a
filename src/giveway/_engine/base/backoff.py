"""This module defines the back-off, which is the one way in which the engine slows a retry."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """A Backoff is a pause that doubles with each failure in a row, up to a bound."""

    first: float
    most_doublings: int

    def after(self, failures: int) -> float:
        return self.first * (1 << min(max(failures - 1, 0), self.most_doublings))


AFTER_A_REFUSAL = Backoff(first=10, most_doublings=8)
WITH_A_KEPT_PLAN = Backoff(first=160, most_doublings=4)
"""A job that has found its victims, and only waits for them, looks for better ones less often."""
AFTER_A_FAILED_NOMINATION = Backoff(first=60, most_doublings=6)
"""Without this, a job that keeps losing the places that it wins would empty the cluster."""
