"""How often a job that found no victims searches again. It is offered free GPUs regardless."""

import math

from giveway._engine.queue import Bucket
from giveway._engine.state import State

# A failed search of more steps than this, or any in a queue of more buckets, is not repeated at
# every event. It rests for a share of the job's wait.
_CHEAP_EFFORT = 48
_REST_SHARE = 0.1
_SHORTEST_REST, _LONGEST_REST = 1.0, 120.0
_MOST_STEPS, _MOST_STEPS_IN_A_CROWD = 20_000, 2_500
_CROWD = 1000
_POSTPONED_TO_EACH_SECOND = 8
_LARGE_CLUSTER = 768


def is_large(state: State) -> bool:
    """Among so many jobs, something changes every second, and a search is dear."""
    return len(state.placed) > _LARGE_CLUSTER


class Pacing:
    """In a queue of more buckets than a crowd, borrowers rest longer in proportion."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._postponed = 0

    @property
    def _crowding(self) -> float:
        return max(1, self._state.queue.bucket_count / _CROWD)

    def begin_cycle(self) -> None:
        self._postponed = 0

    def is_spent(self, steps: int) -> bool:
        return steps > max(_MOST_STEPS_IN_A_CROWD, _MOST_STEPS / self._crowding)

    def postpone(self, bucket: Bucket) -> None:
        """In a crowd they are spread out in their turns, or all would be back in a second."""
        state = self._state
        self._postponed += self._crowding > 1
        later = self._postponed // _POSTPONED_TO_EACH_SECOND
        bucket.rests_long = later > 0
        state.queue.put_off(bucket, -1, state.now + _SHORTEST_REST + later, None)

    def rest_ends(self, bucket: Bucket, steps: int, *, borrows: bool) -> float | None:
        state = self._state
        if max(steps, state.queue.bucket_count) <= _CHEAP_EFFORT:
            return None
        share = 1 if is_large(state) else _REST_SHARE
        rest = max((state.now - bucket.head.waiting_since) * share, _SHORTEST_REST)
        bucket.rests_long = borrows and self._crowding > 1
        return math.ceil(state.now + min(rest, _LONGEST_REST) * (self._crowding if borrows else 1))
