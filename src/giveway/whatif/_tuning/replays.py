"""This module replays candidates on variants of one part of a history, and keeps their scores."""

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
        self._pool = ReplayPool(partial(_replay, part), cores)
        self._should_stop = should_stop
        self._cores = cores
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def __len__(self) -> int:
        return len(self._pool.results)

    def seconds_for(self, replays: int) -> float:
        """Estimate how long some more replays would take. That is 0 until each core has run one."""
        if len(self) < self._cores:
            return 0
        return max(replays, self._cores) * (time.monotonic() - self._began) / len(self)

    def run(
        self, candidates: Sequence[Candidate], variants: Iterable[int], is_late: Callable[[], bool]
    ) -> bool:
        """Replay each on each variant. Return whether that was done before it was too late."""
        # If time runs out, one variant of every candidate is worth more than all those of a few.
        tasks = [_Task(candidate, variant) for variant in variants for candidate in candidates]
        while not all(task in self._pool.results for task in tasks):
            if self._should_stop(len(self)) or is_late():
                return False
            self._pool.work_on(tasks)
        return True

    def variants_done(self, candidates: Sequence[Candidate], variants: Iterable[int]) -> list[int]:
        """Return those of the variants on which all of the candidates have been replayed."""
        results = self._pool.results
        return [
            variant
            for variant in variants
            if all(_Task(candidate, variant) in results for candidate in candidates)
        ]

    def scores(self, candidate: Candidate, variants: Iterable[int]) -> list[Score]:
        return [self._pool.results[_Task(candidate, variant)] for variant in variants]


def _replay(part: Scenario, task: _Task, on_finished: OnFinished) -> Score:
    policy = with_changes(part.stated_policy, task.candidate)
    scenario = variant_of(part, task.variant)._replace(stated_policy=policy)
    return score_of(scenario, part.policy, on_finished)
