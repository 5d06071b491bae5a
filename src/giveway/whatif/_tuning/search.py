"""This module searches for a better policy, with one race for each change that it makes.

It takes one step at a time, so it can stop after any, and the number of cores alters none of them.
Spare cores run the steps that are likely to come next.
"""

from collections.abc import Callable, Sequence

from giveway.whatif._tuning.changes import START, Candidate, Change, with_old_rules_together
from giveway.whatif._tuning.race import REPLAYS_TO_PROVE, Proof, Race
from giveway.whatif._tuning.replays import Replays

TRADE_OFF_VARIANTS = range(2)


class Search:
    """A Search holds the best policy so far, and what it has tried."""

    best: Candidate
    proofs: list[Proof]
    tried: list[Candidate]
    unproven: Proof | None
    """The most promising change that was left when the search was cut short."""
    replays_wanted: int
    """The most that the last race may yet have taken. It is 0 unless the search was cut short."""

    def __init__(
        self, changes: Sequence[Change], replays: Replays, time_left: Callable[[], float]
    ) -> None:
        """`time_left` returns how many more replays there is time for."""
        self.best = START
        self.proofs = []
        self.tried = []
        self.unproven = None
        self.replays_wanted = 0
        self._changes = changes
        self._replays = replays
        self._time_left = time_left

    def run(self) -> None:
        changes = self._changes
        while (race := self._race(with_old_rules_together(changes))).winner:
            self.best = race.winner
            # There may not be time for all of them again, so those that did best go first.
            gains = {candidate[-1]: each.gain for candidate, each in race.standings.items()}
            others = (each for each in changes if not self.best[-1].excludes(each))
            changes = sorted(others, key=lambda change: -gains.get(change, 0))
        self.unproven = race.most_promising()
        self.replays_wanted = race.most_replays_left()
        if not self.replays_wanted:
            self._replays.run([START, *self.tried], TRADE_OFF_VARIANTS, self._is_late)

    def _race(self, changes: Sequence[Change]) -> Race:
        race = Race(self.best, changes, self._replays.scores)
        rivals = (START, self.best)
        while step := next(steps := race.next_steps(self._is_hurried(race)), None):
            candidate, variant = step
            ahead = ((each, later) for one, later in steps for each in (*rivals, one))
            if not self._replays.run([*rivals, candidate], [variant], self._is_late, ahead):
                break
            race.record(candidate)
        self.tried += race.standings
        self.proofs += race.proofs
        return race

    def _is_hurried(self, race: Race) -> bool:
        """Nothing is chosen without a proof, so up to two thirds of the time are kept for one."""
        return self._time_left() <= min(REPLAYS_TO_PROVE, 2 * len(race.standings))

    def _is_late(self) -> bool:
        return self._time_left() <= 0
