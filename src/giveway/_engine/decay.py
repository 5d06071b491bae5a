"""Use that fades with time."""

from collections.abc import Mapping


class Decayed:
    """A present level for each key, with its exponentially weighted mean over the past."""

    def __init__(self, half_life: float) -> None:
        self.half_life = half_life
        self.present: dict[str, int] = {}
        self._past: dict[str, tuple[float, float]] = {}

    def past(self, key: str, now: float) -> float:
        mean, at = self._past.get(key, (0.0, now))
        level = self.present.get(key, 0)
        return level + (mean - level) * float(0.5 ** ((now - at) / self.half_life))

    def add(self, key: str, amount: int, now: float) -> None:
        self._past[key] = (self.past(key, now), now)
        self.present[key] = self.present.get(key, 0) + amount

    def with_past(self, key: str, now: float) -> float:
        return self.present.get(key, 0) + self.past(key, now)

    def remembered(self, now: float) -> dict[str, float]:
        return {key: mean for key in self._past if (mean := self.past(key, now)) >= 1}

    def remember(self, means: Mapping[str, float], at: float, now: float) -> None:
        fade = 0.5 ** (max(0.0, now - at) / self.half_life)
        for key, mean in means.items():
            self._past[key] = (mean * fade, now)
            self.present.setdefault(key, 0)
