"""This module says whether one policy did better than another, over the same variants."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from giveway._drivers.replay.step_function import Numbers
from giveway.whatif._tuning.figures import MEAN_DELAY, Figures, Score, mean_figures, table_of

_MIN_GAIN = 0.03
_MIN_GAIN_SECONDS = 5
ERRORS_IN_ONE_TEST = {3: 4.3, 4: 3.2, 5: 2.8, 6: 2.6}
"""By Student's t, a mean of so many lies so many standard errors too high one time in forty."""
ERRORS_IN_A_PROOF = {6: 5.5, 8: 4.3, 10: 3.7, 12: 3.4, 16: 3.3, 20: 3.3, 24: 3.3}
"""By the variants after which a proof may pass. Luck meets any of them in under 1% of proofs."""
LONGEST_PROOF = max(ERRORS_IN_A_PROOF)
_ERRORS_OF_HOPE = 1.5
"""A proof ends once it would fail even if its figures were so many standard errors better."""


class Allowance(NamedTuple):
    """A figure counts as worse once it has grown by more than both of these."""

    fraction: float
    amount: float

    def of(self, figure: float) -> float:
        return max(figure * self.fraction, self.amount)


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
        if getattr(after, key) - was > allowance.of(was):
            worse.append(key)
    return worse


def harm_in_errors(before: Numbers, after: Numbers, deviations: Numbers) -> float:
    """Return the standard errors by which the worst figure is past its allowance, or else 0."""
    columns = (before.mean(axis=0), after.mean(axis=0), deviations / math.sqrt(len(after)))
    harm = 0.0
    for key, was, now, error in zip(Figures.__struct_fields__, *columns, strict=True):
        if key in ALLOWANCES and (excess := now - was - ALLOWANCES[key].of(was)) > 0:
            harm = max(harm, excess / error if error else math.inf)
    return harm


def least_gain(mean_delay: float) -> float:
    """Return the fewest seconds by which a mean delay must fall, for that to be worth having."""
    return max(mean_delay * _MIN_GAIN, _MIN_GAIN_SECONDS)


def is_hopeless(start: Sequence[Score], best: Sequence[Score], own: Sequence[Score]) -> bool:
    """Say whether a change would hardly pass its proof, even with more variants."""
    users, before, after = map(table_of, (start, best, own))
    if harm_in_errors(users, after, (after - users).std(axis=0, ddof=1)) > _ERRORS_OF_HOPE:
        return True
    saved = (before - after)[:, MEAN_DELAY]
    deviation = saved.std(ddof=1)
    needed = max(
        least_gain(before[:, MEAN_DELAY].mean()),
        ERRORS_IN_A_PROOF[LONGEST_PROOF] * deviation / math.sqrt(LONGEST_PROOF),
    )
    return bool(saved.mean() + _ERRORS_OF_HOPE * deviation / math.sqrt(len(saved)) < needed)


def gain_between(before: Sequence[Score], after: Sequence[Score], standard_errors: float) -> Gain:
    """Judge two policies by their scores on the same variants, of which there must be several."""
    delay = mean_figures(before).mean_delay_s
    if delay - mean_figures(after).mean_delay_s < least_gain(delay):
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
