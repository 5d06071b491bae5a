"""Disruption budgets: how much of some work may be stopped at once."""

from collections import Counter
from collections.abc import Iterable, Mapping

from giveway._engine.entry import JobInfo


class BudgetTrial:
    """A gang counts whole. A budget that is not in `allowed` binds nobody."""

    def __init__(self, allowed: Mapping[str, int], under_notice: Iterable[JobInfo]) -> None:
        self._allowed = allowed
        self._spent: Counter[str] = Counter()
        self.in_the_way: str | None = None
        for entry in under_notice if allowed else ():
            self.spend(entry, +1)

    def spend(self, entry: JobInfo, sign: int) -> None:
        for name, count in entry.job.disruption_budgets:
            self._spent[name] += sign * count

    def exceeded(self, entry: JobInfo, with_others: Iterable[JobInfo] = ()) -> str | None:
        """The budget that stopping one more job would pass."""
        others = [dict(other.job.disruption_budgets) for other in with_others]
        for name, count in entry.job.disruption_budgets:
            wanted = self._spent[name] + count + sum(other.get(name, 0) for other in others)
            if wanted > self._allowed.get(name, wanted):
                self.in_the_way = name
                return name
        return None
