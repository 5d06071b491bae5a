"""How long an elastic job holds off growing, so that it does not flap."""

from giveway._policy.schema import Preemption

_MOST_DOUBLINGS = 4
_REMEMBERED_FOR = 86400


class Calm:
    def __init__(self) -> None:
        self.shrinks: dict[str, tuple[float, int]] = {}
        """By job, when it last shrank and how often."""

    def note_shrink(self, job_id: str, now: float, rules: Preemption) -> None:
        """Workers that go within one pause are one shrink."""
        last, _ = self.shrinks.get(job_id, (None, 0))
        count = self._count(job_id, now) + (last is None or now - last >= _pause(rules))
        self.shrinks = {
            other: shrink for other, shrink in self.shrinks.items() if self._count(other, now)
        }
        self.shrinks[job_id] = (now, max(count, 1))

    def span(self, job_id: str, now: float, rules: Preemption) -> float:
        """It doubles with each shrink after the first."""
        return _doubled(rules, self._count(job_id, now))

    def ends_at(self, job_id: str, rules: Preemption) -> float | None:
        last, count = self.shrinks.get(job_id, (None, 0))
        return None if last is None else last + _doubled(rules, count)

    def _count(self, job_id: str, now: float) -> int:
        """Shrinks are forgotten once there has been none for a day."""
        last, count = self.shrinks.get(job_id, (now, 0))
        return count if now - last <= _REMEMBERED_FOR else 0


def _pause(rules: Preemption) -> float:
    return max(rules.min_runtime, rules.save_time + rules.restart_time)


def _doubled(rules: Preemption, shrinks: int) -> float:
    return _pause(rules) * (1 << min(max(shrinks - 1, 0), _MOST_DOUBLINGS))
