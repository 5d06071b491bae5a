"""This module searches for a better policy, one change at a time.

A crowded cluster is chaotic: any change gives another schedule, and the best of twenty replays is
mostly the luckiest. So changes are picked on some variants of the history, and must then prove
themselves on others. Unless time runs out, the result does not depend on the number of cores.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from giveway.whatif._tuning.changes import Candidate, Change
from giveway.whatif._tuning.figures import Figures, mean_figures
from giveway.whatif._tuning.judging import (
    ERRORS_IN_A_SEARCH,
    Gain,
    gain_between,
    is_worth_having,
    worse_figures,
)
from giveway.whatif._tuning.replays import Replays

START: Candidate = ()
"""The user's own policy."""


class _Heat(NamedTuple):
    """A heat replays the candidates that are left on some variants, and keeps the best."""

    variants: range
    keeps: int
    time_allowed: float
    """As a fraction of the time that is left."""


FIRST_HEAT = _Heat(range(2), keeps=6, time_allowed=0.5)
_SECOND_HEAT = _Heat(range(4), keeps=3, time_allowed=0.4)
_PROOFS = (range(4, 10), range(4, 16), range(4, 28))
"""These variants took no part in the heats. More are used while a gain may be chance."""
_REPLAYS_KEPT_FOR_PROOF = 15
"""A proof takes twelve. A heat ends early if need be, since nothing is chosen without one."""


class Proof(NamedTuple):
    """This is how a change did on variants that had no part in picking it."""

    change: Change
    variants: int
    before: Figures
    """Of the best policy at the time."""
    after: Figures
    gain: Gain
    worse: list[str]
    """The figures that are worse than under the user's policy, so that no allowance adds up."""

    @property
    def is_passed(self) -> bool:
        return self.gain is Gain.CLEAR and not self.worse


class Search:
    """A Search holds the best policy so far, and what it has tried."""

    best: Candidate
    proofs: list[Proof]
    tried: list[Candidate]
    is_cut_short: bool
    """Whether any replay was left out for lack of time, or because the user stopped it."""

    def __init__(self, changes: Sequence[Change], replays: Replays, deadline: float) -> None:
        self.best = START
        self.proofs = []
        self.tried = []
        self.is_cut_short = False
        self._changes = changes
        self._replays = replays
        self._deadline = deadline

    def run(self) -> None:
        while candidates := self._next_steps():
            self.tried += candidates
            for heat in (FIRST_HEAT, _SECOND_HEAT):
                candidates = self._race(candidates, heat)
            proven = next(filter(self._prove, candidates), None)
            if proven is None:
                return
            self.best = proven

    def _next_steps(self) -> list[Candidate]:
        settled = {change.setting for change in self.best}
        return [(*self.best, each) for each in self._changes if each.setting not in settled]

    def _race(self, candidates: list[Candidate], heat: _Heat) -> list[Candidate]:
        """Return the candidates that seem to gain most, with those that harm nothing first."""
        if not candidates:
            return []
        now = time.monotonic()
        until = now + (self._deadline - now) * heat.time_allowed
        self._run([START, self.best, *candidates], heat.variants, until, _REPLAYS_KEPT_FOR_PROOF)
        ranks = {}
        for candidate in candidates:
            if variants := self._replays.variants_done(
                [START, self.best, candidate], heat.variants
            ):
                start, best, own = (
                    mean_figures(self._replays.scores(each, variants))
                    for each in (START, self.best, candidate)
                )
                if is_worth_having(best, own):
                    harms = bool(worse_figures(start, own))
                    ranks[candidate] = (harms, own.mean_delay_s / best.mean_delay_s)
        return sorted(ranks, key=ranks.__getitem__)[: heat.keeps]

    def _prove(self, candidate: Candidate) -> bool:
        """Return whether a candidate is clearly better than the best so far, and note the proof."""
        proof = None
        for variants in _PROOFS:
            if not self._run([START, self.best, candidate], variants, self._deadline):
                break
            start, best, own = (
                self._replays.scores(each, variants) for each in (START, self.best, candidate)
            )
            proof = Proof(
                candidate[-1],
                len(variants),
                before=mean_figures(best),
                after=mean_figures(own),
                gain=gain_between(best, own, ERRORS_IN_A_SEARCH),
                worse=worse_figures(mean_figures(start), mean_figures(own)),
            )
            if proof.worse or proof.gain is not Gain.CHANCE:
                break
        if proof:
            self.proofs.append(proof)
        return bool(proof and proof.is_passed)

    def _run(
        self, candidates: list[Candidate], variants: range, until: float, replays_to_spare: int = 0
    ) -> bool:
        def is_late() -> bool:
            latest = self._deadline - self._replays.seconds_for(replays_to_spare)
            return time.monotonic() >= (min(until, latest) if replays_to_spare else until)

        is_done = self._replays.run(list(dict.fromkeys(candidates)), variants, is_late)
        self.is_cut_short |= not is_done
        return is_done
