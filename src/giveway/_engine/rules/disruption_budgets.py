"""This module applies disruption budgets, which bound how much of some work is stopped at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from giveway._engine.base.job_info import JobInfo


class BudgetScenario:
    """A BudgetScenario counts what some supposed evictions would take from each budget."""

    def __init__(self, allowed: Mapping[str, int], stopping: Iterable[JobInfo]) -> None:
        """A budget that is not in `allowed` binds nobody. The `stopping` jobs count already."""
        self._allowed = allowed
        self._spent: defaultdict[str, int] = defaultdict(int)
        self.in_the_way: str | None = None
        """The last budget that ruled a victim out."""
        if allowed:
            for job in stopping:
                self.spend(job)

    def spend(self, job: JobInfo, times: int = 1) -> None:
        """Suppose that a job is evicted. With -1, it is not after all."""
        for name, disruptions in job.spec.disruption_budgets:
            self._spent[name] += times * disruptions

    def exceeded(self, job: JobInfo, along_with: Iterable[JobInfo] = ()) -> str | None:
        """Return a budget that evicting this job too would break."""
        others = [dict(other.spec.disruption_budgets) for other in along_with]
        for name, disruptions in job.spec.disruption_budgets:
            wanted = self._spent[name] + disruptions + sum(other.get(name, 0) for other in others)
            if name in self._allowed and wanted > self._allowed[name]:
                self.in_the_way = name
                return name
        return None
