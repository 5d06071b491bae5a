"""This module estimates how a change stands after a few replays, to say which to replay next.

Nothing here can make a change pass. That takes the proof in `judging`, on other variants.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from giveway._drivers.replay.step_function import Numbers
from giveway.whatif._tuning.figures import MEAN_DELAY, Score, table_of
from giveway.whatif._tuning.judging import harm_in_errors, least_gain

_DEVIATIONS_IN_A_MEDIAN_DEVIATION = 1.48
_WEIGHT_OF_NOISE = 2
"""The noise of all changes counts as much as this many of a change's own variants."""


class Standing(NamedTuple):
    """This is what a change's replays so far suggest. Seconds are in parts of the mean delay."""

    variants: int
    gain: float
    least_gain: float
    deviation: float
    """Of the gain on one variant."""
    harm: float
    """The standard errors by which the worst of the other figures is past its allowance."""

    def gain_plus(self, standard_errors: float, more_variants: int = 0) -> float:
        error = self.deviation / math.sqrt(self.variants + more_variants)
        return self.gain + standard_errors * error


def noise_among(scores: Sequence[Score]) -> Numbers:
    """Estimate by how much chance makes each figure differ between two policies on one variant.

    The scores are of several policies. Most changes do little, so their median deviation is chance.
    """
    table = table_of(scores)
    deviations = np.median(np.abs(table - np.median(table, axis=0)), axis=0)
    return np.asarray(math.sqrt(2) * _DEVIATIONS_IN_A_MEDIAN_DEVIATION * deviations)


def standing_of(start: Numbers, best: Numbers, own: Numbers, noise: Numbers) -> Standing:
    """Compare the tables of figures of the user's policy, the best so far, and a change to that."""
    variants = len(own)

    def deviations(differences: Numbers) -> Numbers:
        squares = variants * differences.var(axis=0) + _WEIGHT_OF_NOISE * noise**2
        return np.asarray(np.sqrt(squares / (variants - 1 + _WEIGHT_OF_NOISE)))

    delay = float(best[:, MEAN_DELAY].mean())
    unit = max(1, delay)
    return Standing(
        variants,
        gain=(delay - float(own[:, MEAN_DELAY].mean())) / unit,
        least_gain=least_gain(delay) / unit,
        deviation=float(deviations(own - best)[MEAN_DELAY]) / unit,
        harm=harm_in_errors(start, own, deviations(own - start)),
    )
