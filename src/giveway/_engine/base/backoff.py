"""This module defines the back-off, which is the one way in which the engine slows a retry."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """A Backoff is a pause that doubles with each failure in a row, up to a bound."""

    first: float
    most_doublings: int

    def after(self, failures: int) -> float:
        return self.first * (1 << min(max(failures - 1, 0), self.most_doublings))


AFTER_A_REFUSAL = Backoff(first=160, most_doublings=5)
"""Few preemptions are worthwhile sooner. What a refusal names wakes its job without any pause."""
AFTER_A_FAILED_NOMINATION = Backoff(first=60, most_doublings=6)
"""Without this, a job that keeps losing the places that it wins would empty the cluster."""
AFTER_A_FAILED_RUN = Backoff(first=10, most_doublings=6)
"""A fault that passes, such as a file server that is down, gets time to do so before a retry."""
