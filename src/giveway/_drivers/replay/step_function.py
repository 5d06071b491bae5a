"""An amount that changes in steps over time."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


class StepFunction(NamedTuple):
    """Each value holds from its time until the next. Before the first, it is 0."""

    times: Numbers
    values: Numbers

    @classmethod
    def of_spans(cls, spans: Iterable[tuple[float, float, float]]) -> "StepFunction":
        """The sum of amounts that each hold from a start to an end."""
        starts, ends, amounts = np.fromiter(chain.from_iterable(spans), np.float64).reshape(-1, 3).T
        times, places = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        steps = np.bincount(places, np.concatenate([amounts, -amounts]), len(times))
        return cls(times, np.cumsum(steps, dtype=np.float64).round(6))

    def at(self, times: Numbers) -> Numbers:
        return np.append(0.0, self.values)[np.searchsorted(self.times, times, side="right")]

    def means(self, edges: Numbers) -> Numbers:
        """Between each two neighbours."""
        inside = self.times[(self.times > edges[0]) & (self.times < edges[-1])]
        times = np.union1d(inside, edges)
        sums = np.append(0.0, np.cumsum(self.at(times[:-1]) * np.diff(times)))
        return np.diff(sums[np.searchsorted(times, edges)]) / np.diff(edges)

    def mean(self, since: float, until: float) -> float:
        return float(self.means(np.array([since, until]))[0])

    def quantile(self, part: float, since: float, until: float) -> float:
        """The value that it does not pass for that part of the time."""
        times = np.union1d(self.times[(self.times > since) & (self.times < until)], [since, until])
        values = self.at(times[:-1])
        order = np.argsort(values)
        spent = np.cumsum(np.diff(times)[order])
        return float(values[order][np.searchsorted(spent, part * spent[-1])])
