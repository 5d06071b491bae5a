"""This module races some changes against each other, and gives each replay to the most promising.

A crowded cluster is chaotic: any change gives another schedule, and the best of twenty replays is
mostly the luckiest. So a change qualifies on some variants of the history, and must then prove
itself on others. Which change is replayed next has no bearing on what its proof asks.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from giveway._drivers.replay.step_function import Numbers
from giveway.whatif._tuning.changes import START, Candidate, Change
from giveway.whatif._tuning.figures import Figures, Score, mean_figures, table_of
from giveway.whatif._tuning.judging import (
    ERRORS_IN_A_PROOF,
    LONGEST_PROOF,
    Gain,
    gain_between,
    is_hopeless,
    worse_figures,
)
from giveway.whatif._tuning.standing import Standing, noise_among, standing_of

_QUALIFYING = 4
"""The first variants are for picking changes, and are no part of a proof."""
_SHORTEST_FAILED_PROOF = 4
_ALL_VARIANTS = _QUALIFYING + LONGEST_PROOF
_MOST_PROOFS = 3
"""Each is a chance for luck to pass."""
REPLAYS_TO_PROVE = 2 * (_QUALIFYING - 1 + min(ERRORS_IN_A_PROOF))
"""The fewest with which a change that has been tried once can pass."""

_SUSPECTED = 2
_EVIDENT = 3
"""These two are in standard errors."""

Step = tuple[Candidate, int]
"""A candidate, and a variant to replay it on."""


class Proof(NamedTuple):
    """This is how a change did on some variants."""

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


class Race:
    """A Race looks for one change that improves on a policy. It ends when it has no next step."""

    winner: Candidate | None
    proofs: list[Proof]
    """Those that have ended."""
    standings: dict[Candidate, Standing]
    """Of all that have been tried."""

    def __init__(
        self,
        best: Candidate,
        changes: Sequence[Change],
        scores: Callable[[Candidate, range], list[Score]],
    ) -> None:
        self.winner = None
        self.proofs = []
        self.standings = {}
        self._best = best
        self._scores = scores
        self._left = {(*best, change): 0 for change in changes}
        """The candidates that may still win, with the number of variants that each has had."""
        self._in_proof: set[Candidate] = set()
        self._noise: Numbers
        self._distinct_scores: list[Score] = []
        """On the first variant. A change that made no difference says nothing about chance."""

    def next_steps(self, is_hurried: bool) -> Iterator[Step]:
        """Yield the step to take, and then those that would follow if no estimate changed.

        Each change is tried once before any is tried again, unless time is too short for that.
        """

        def ranked_steps(candidate: Candidate) -> Iterator[tuple[tuple[bool, float], Step]]:
            standing = self.standings.get(candidate)
            for more, variant in enumerate(range(self._left[candidate], _ALL_VARIANTS)):
                if standing:
                    # A change that has had few variants gets the benefit of the doubt.
                    rank = (standing.harm > _SUSPECTED, -standing.gain_plus(1, more))
                elif variant:
                    rank = (True, variant)
                else:
                    rank = (False, math.inf if is_hurried else -math.inf)
                yield rank, (candidate, variant)

        ranked = heapq.merge(*map(ranked_steps, self._left), key=lambda each: each[0])
        return (step for _, step in ranked)

    def record(self, candidate: Candidate) -> None:
        """Take in a candidate's next variant, which the policies that it is set beside have too."""
        self._left[candidate] += 1
        variants = self._left[candidate]
        if variants == 1:
            [before], [after] = (self._scores(each, range(1)) for each in (self._best, candidate))
            if after == before:
                del self._left[candidate]
            else:
                self._distinct_scores += [after] if self._distinct_scores else [before, after]
        self._estimate(candidate)
        if variants > _QUALIFYING:
            self._judge_proof(candidate)
        elif variants > 1 and self._is_outrun(self.standings[candidate]):
            del self._left[candidate]

    def most_promising(self) -> Proof | None:
        """Return how the best of the changes that are left has done, if any seems to gain."""
        gains = {
            candidate: self.standings[candidate].gain_plus(-1)
            for candidate, variants in self._left.items()
            if variants > 1 and _is_promising(self.standings[candidate])
        }
        if not gains:
            return None
        leader = max(gains, key=gains.__getitem__)
        return self._proof(leader, range(self._left[leader]))._replace(gain=Gain.CHANCE)

    def most_replays_left(self) -> int:
        if not self._left:
            return 0
        had = sorted(self._left.values(), reverse=True)
        proofs = _MOST_PROOFS - len(self.proofs)
        own = sum(_ALL_VARIANTS - each for each in had[:proofs])
        own += sum(max(0, _QUALIFYING - each) for each in had[proofs:])
        return own + len({START, self._best}) * (_ALL_VARIANTS - had[0])

    def _estimate(self, candidate: Candidate) -> None:
        """Renew a candidate's standing, or every one if the estimate of noise has changed."""
        variants = self._left.get(candidate, 1)
        stale = {candidate: variants}
        if variants == 1:
            self._noise = noise_among(self._distinct_scores or self._scores(candidate, range(1)))
            stale |= {each: had for each, had in self._left.items() if had}
        for each, had in stale.items():
            start, best, own = map(table_of, self._side_by_side(each, range(had)))
            self.standings[each] = standing_of(start, best, own, self._noise)

    def _is_outrun(self, standing: Standing) -> bool:
        if standing.variants == _QUALIFYING:
            return not _is_promising(standing)
        return standing.harm > _EVIDENT or standing.gain_plus(_SUSPECTED) < standing.least_gain

    def _judge_proof(self, candidate: Candidate) -> None:
        self._in_proof.add(candidate)
        if len(self._in_proof) == _MOST_PROOFS:
            self._left = {each: had for each, had in self._left.items() if each in self._in_proof}

        variants = range(_QUALIFYING, self._left[candidate])
        if len(variants) < _SHORTEST_FAILED_PROOF:
            return
        proof = self._proof(candidate, variants)
        may_pass = len(variants) in ERRORS_IN_A_PROOF
        if may_pass and proof.is_passed:
            self.winner = candidate
            self.proofs.append(proof)
            self._left = {}
        elif (
            variants.stop == _ALL_VARIANTS
            or (may_pass and proof.gain is Gain.ONE_WINDOW)
            or (not proof.is_passed and is_hopeless(*self._side_by_side(candidate, variants)))
        ):
            self.proofs.append(proof)
            del self._left[candidate]

    def _proof(self, candidate: Candidate, variants: range) -> Proof:
        start, best, own = self._side_by_side(candidate, variants)
        longer = (length for length in ERRORS_IN_A_PROOF if length >= len(variants))
        return Proof(
            candidate[-1],
            len(variants),
            before=mean_figures(best),
            after=mean_figures(own),
            gain=gain_between(best, own, ERRORS_IN_A_PROOF[min(longer, default=LONGEST_PROOF)]),
            worse=worse_figures(mean_figures(start), mean_figures(own)),
        )

    def _side_by_side(
        self, candidate: Candidate, variants: range
    ) -> tuple[list[Score], list[Score], list[Score]]:
        start, best, own = (self._scores(each, variants) for each in (START, self._best, candidate))
        return start, best, own


def _is_promising(standing: Standing) -> bool:
    return standing.gain >= standing.least_gain and standing.harm <= _SUSPECTED
