"""This module models an amount that changes in steps over time, such as the GPUs in use."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

Span = tuple[float, float, float]
"""A start, an end, and an amount that holds between them."""


class StepFunction(NamedTuple):
    """A StepFunction has each value from its time until the next. Before the first, it is 0."""

    times: Numbers
    values: Numbers

    @classmethod
    def of_spans(cls, spans: Iterable[Span]) -> "StepFunction":
        """Return the sum of the spans' amounts at each time."""
        return cls.of_flat_spans(np.fromiter(chain.from_iterable(spans), np.float64))

    @classmethod
    def of_flat_spans(cls, numbers: ArrayLike) -> "StepFunction":
        """Do the same for spans laid end to end, which take far less memory than tuples."""
        starts, ends, amounts = np.reshape(numbers, (-1, 3)).T
        times, indices = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        steps = np.bincount(indices, np.concatenate([amounts, -amounts]), len(times))
        # Without rounding, shares of a GPU that come and go would not add up to exactly 0.
        return cls(times, np.cumsum(steps, dtype=np.float64).round(6))

    def at(self, times: Numbers) -> Numbers:
        return np.append(0.0, self.values)[np.searchsorted(self.times, times, side="right")]

    def means(self, edges: Numbers) -> Numbers:
        """Return the mean between each edge and the next."""
        times = np.union1d(self._times_between(edges[0], edges[-1]), edges)
        integral = np.append(0.0, np.cumsum(self.at(times[:-1]) * np.diff(times)))
        return np.diff(integral[np.searchsorted(times, edges)]) / np.diff(edges)

    def mean(self, since: float, until: float) -> float:
        return float(self.means(np.array([since, until]))[0])

    def quantile(self, fraction: float, since: float, until: float) -> float:
        """Return the value that it stays at or below for a fraction of the period."""
        times = np.union1d(self._times_between(since, until), [since, until])
        values = self.at(times[:-1])
        order = np.argsort(values)
        time_at_or_below = np.cumsum(np.diff(times)[order])
        index = np.searchsorted(time_at_or_below, fraction * time_at_or_below[-1])
        return float(values[order][index])

    def _times_between(self, since: float, until: float) -> Numbers:
        return self.times[(self.times > since) & (self.times < until)]
