"""This module replays candidates on variants of one part of a history, and keeps their scores."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

from giveway._drivers.replay.scenario import Scenario
from giveway.whatif._pool import OnFinished, ReplayPool
from giveway.whatif._tuning.changes import Candidate, with_changes
from giveway.whatif._tuning.figures import Score, score_of
from giveway.whatif._tuning.parts import variant_of


class _Task(NamedTuple):
    """A task is one replay."""

    candidate: Candidate
    variant: int


class Replays:
    """Replays has a pool of processes for one part of a history."""

    def __init__(self, part: Scenario, cores: int, should_stop: Callable[[int], bool]) -> None:
        """`should_stop` is asked several times a second, and is told how many replays are done."""
        self._pool = ReplayPool(partial(_timed_replay, part), cores)
        self._should_stop = should_stop
        self._cores = cores
        self._scores: dict[_Task, Score] = {}
        """Those that were asked for. What else was run ahead depends on the number of cores."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def __len__(self) -> int:
        return len(self._scores)

    def seconds_for(self, replays: int) -> float:
        """Estimate how long some more replays would take. That is 0 until one has ended."""
        seconds = [each for _, each in self._pool.results.values()]
        return math.ceil(replays / self._cores) * sum(seconds) / (len(seconds) or 1)

    def replays_within(self, seconds: float) -> float:
        """Estimate how many replays fit in some time."""
        if seconds <= 0:
            return 0
        each = self.seconds_for(1)
        return seconds * self._cores / each if each else math.inf

    def run(
        self,
        candidates: Sequence[Candidate],
        variants: Iterable[int],
        is_late: Callable[[], bool],
        ahead: Iterable[tuple[Candidate, int]] = (),
    ) -> bool:
        """Replay each on each variant. Return whether that was done before it was too late.

        Spare cores work on the first of the replays `ahead`, and go on with those after the return.
        """
        # If time runs out, one variant of every candidate is worth more than all those of a few.
        tasks = [_Task(candidate, variant) for variant in variants for candidate in candidates]
        results = self._pool.results
        wanted = None
        while not (is_done := all(task in results for task in tasks)):
            if self._should_stop(len(self)) or is_late():
                break
            wanted = wanted or dict.fromkeys([*tasks, *map(_Task._make, ahead)])
            # A replay that is under way is not thrown away for one that is wanted sooner.
            kept = dict.fromkeys(task for task in self._pool.under_way() if task in wanted)
            self._pool.work_on(kept | wanted)
        self._scores |= {task: results[task][0] for task in tasks if task in results}
        return is_done

    def variants_done(self, candidates: Sequence[Candidate], variants: Iterable[int]) -> list[int]:
        """Return those of the variants on which all of the candidates have been replayed."""
        return [
            variant
            for variant in variants
            if all(_Task(candidate, variant) in self._scores for candidate in candidates)
        ]

    def scores(self, candidate: Candidate, variants: Iterable[int]) -> list[Score]:
        return [self._scores[_Task(candidate, variant)] for variant in variants]


def _timed_replay(part: Scenario, task: _Task, on_finished: OnFinished) -> tuple[Score, float]:
    began = time.monotonic()
    return _replay(part, task, on_finished), time.monotonic() - began


def _replay(part: Scenario, task: _Task, on_finished: OnFinished) -> Score:
    policy = with_changes(part.stated_policy, task.candidate)
    scenario = variant_of(part, task.variant)._replace(stated_policy=policy)
    return score_of(scenario, part.policy, on_finished)
