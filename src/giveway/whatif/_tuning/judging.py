"""This module says whether one policy did better than another, over the same variants."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from giveway.whatif._tuning.figures import Figures, Score, mean_figures

_MIN_GAIN = 0.03
_MIN_GAIN_SECONDS = 5
ERRORS_IN_ONE_TEST = 2.6
"""By Student's t, a mean of six lies so many standard errors above the truth one time in forty."""
ERRORS_IN_A_SEARCH = 3.4
"""That is one time in a hundred, since a search gives luck up to nine chances for each change."""


class Allowance(NamedTuple):
    """A figure counts as worse once it has grown by more than both of these."""

    fraction: float
    amount: float


_NEXT_TO_NONE = Allowance(0.02, 2)

ALLOWANCES = {
    "unfinished": Allowance(0, 0),
    "protected_mean_s": _NEXT_TO_NONE,
    "protected_longest_s": _NEXT_TO_NONE,
    "guarantee_wait_mean_s": _NEXT_TO_NONE,
    "guarantee_wait_p99_s": _NEXT_TO_NONE,
    "deadlines_missed": Allowance(0.02, 0),
    "upper_tiers_mean_s": Allowance(0.1, 10),
    "mean_by_gpus_s": Allowance(0.1, 10),
    "longest_delay_s": Allowance(0.25, 600),
    "redone_work_pct": Allowance(0.25, 0.25),
}
"""These are the figures that may not be spent to buy a shorter mean delay."""


class Gain(StrEnum):
    """This says what to make of a change in the mean delay. Its values are in the report."""

    CLEAR = "clear"
    NONE = "none"
    """It is too small to matter, or is a loss."""
    CHANCE = "chance"
    """It differs so much between the variants that it may be none."""
    ONE_WINDOW = "one-window"
    """All of it is in one quarter of the jobs, such as a single burst that may not come again."""


def worse_figures(before: Figures, after: Figures) -> list[str]:
    """Return the keys of the figures that have grown past their allowances."""
    worse = []
    for key, allowance in ALLOWANCES.items():
        was = getattr(before, key)
        if getattr(after, key) - was > max(was * allowance.fraction, allowance.amount):
            worse.append(key)
    return worse


def is_worth_having(before: Figures, after: Figures) -> bool:
    saved = before.mean_delay_s - after.mean_delay_s
    return saved >= max(before.mean_delay_s * _MIN_GAIN, _MIN_GAIN_SECONDS)


def gain_between(before: Sequence[Score], after: Sequence[Score], standard_errors: float) -> Gain:
    """Judge two policies by their scores on the same variants, of which there must be several."""
    if not is_worth_having(mean_figures(before), mean_figures(after)):
        return Gain.NONE
    pairs = list(zip(before, after, strict=True))
    saved = np.array([old.figures.mean_delay_s - new.figures.mean_delay_s for old, new in pairs])
    if saved.mean() < standard_errors * saved.std(ddof=1) / math.sqrt(len(saved)):
        return Gain.CHANCE
    by_window = np.sum(
        [np.subtract(old.delay_by_window, new.delay_by_window) for old, new in pairs], axis=0
    )
    # A little always spills over from a burst into the next window.
    if by_window.sum() - by_window.max() < 0.1 * by_window.sum():
        return Gain.ONE_WINDOW
    return Gain.CLEAR
