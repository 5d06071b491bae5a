"""This module applies disruption budgets, which bound how much of some work is stopped at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from giveway._engine.base.job_info import JobInfo
from giveway._engine.placement.constraint import Constraint


class DisruptionBudgets(Constraint):
    """DisruptionBudgets counts what some supposed evictions would take from each budget."""

    watches = "jobs"

    def __init__(self, allowed: Mapping[str, int], stopping: Iterable[JobInfo]) -> None:
        """A budget that is not in `allowed` binds nobody. The `stopping` jobs count already."""
        self._allowed = allowed
        self._spent: defaultdict[str, int] = defaultdict(int)
        self.in_the_way: str | None = None
        """The last budget that ruled a victim out."""
        if allowed:
            for job in stopping:
                self.remove_job(job)

    def remove_job(self, job: JobInfo, times: int = 1, *, moves: bool = False) -> None:
        for name, disruptions in job.spec.disruption_budgets:
            self._spent[name] += times * disruptions

    def spares(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        return bool(job.spec.disruption_budgets and self.exceeded(job, along_with))

    def exceeded(self, job: JobInfo, along_with: Iterable[JobInfo] = ()) -> str | None:
        """Return a budget that evicting this job too would break."""
        others = [dict(other.spec.disruption_budgets) for other in along_with]
        for name, disruptions in job.spec.disruption_budgets:
            wanted = self._spent[name] + disruptions + sum(other.get(name, 0) for other in others)
            if name in self._allowed and wanted > self._allowed[name]:
                self.in_the_way = name
                return name
        return None
