"""This module keeps an elastic job from shrinking and growing by turns."""

from giveway._policy.schema import Preemption

_MOST_DOUBLINGS = 4
_REMEMBERED_FOR = 86400


class GrowthCooldown:
    """The GrowthCooldown says how long each elastic job waits before it may grow.

    The wait doubles with each shrink after the first. A day without one starts the count again.
    """

    def __init__(self) -> None:
        self.shrinks: dict[str, tuple[float, int]] = {}
        """By job id, when the job last shrank and how often it has."""

    def note_shrink(self, job_id: str, now: float, rules: Preemption) -> None:
        last_shrink, _ = self.shrinks.get(job_id, (None, 0))
        count = self._recent_shrinks(job_id, now)
        # Replicas that go at about the same time are one shrink.
        if last_shrink is None or now - last_shrink >= _shortest_cooldown(rules):
            count += 1
        self.shrinks = {
            other: shrink
            for other, shrink in self.shrinks.items()
            if self._recent_shrinks(other, now)
        }
        self.shrinks[job_id] = (now, max(count, 1))

    def length(self, job_id: str, now: float, rules: Preemption) -> float:
        return _cooldown_after(self._recent_shrinks(job_id, now), rules)

    def ends_at(self, job_id: str, rules: Preemption) -> float | None:
        if job_id not in self.shrinks:
            return None
        last_shrink, count = self.shrinks[job_id]
        return last_shrink + _cooldown_after(count, rules)

    def _recent_shrinks(self, job_id: str, now: float) -> int:
        last_shrink, count = self.shrinks.get(job_id, (now, 0))
        return count if now - last_shrink <= _REMEMBERED_FOR else 0


def _shortest_cooldown(rules: Preemption) -> float:
    return max(rules.min_runtime, rules.save_time + rules.restart_time)


def _cooldown_after(shrinks: int, rules: Preemption) -> float:
    doublings = min(max(shrinks - 1, 0), _MOST_DOUBLINGS)
    return _shortest_cooldown(rules) * (1 << doublings)
