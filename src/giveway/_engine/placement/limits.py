"""This module checks limits and lending limits, which hold however many GPUs are free."""

from collections.abc import Iterator, Sequence

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.limit import Limit
from giveway._engine.base.team import Team
from giveway._engine.placement.constraint import Constraint
from giveway._engine.quota.lending import withheld_from
from giveway._engine.quota.quotas import Quotas
from giveway._model.reasons import NotLent, Reason
from giveway._model.resources import Amounts, Task, add_amounts


class Limits(Constraint):
    """Limits says whether a job's teams and user may take more, supposing some jobs gone."""

    watches = "jobs"

    def __init__(
        self,
        quotas: Quotas,
        capacity: Amounts,
        job: JobInfo,
        usage: Amounts,
        tasks: Sequence[Task] | None,
        as_allocated: bool,
    ) -> None:
        self._quotas = quotas
        self._capacity = capacity
        self._job = job
        self.usage = usage
        """The GPUs that the job wants to take."""
        self._tasks = tasks
        self._as_allocated = as_allocated
        self._apply = quotas.is_limited(job)
        self._released: dict[Limit | Team | None, Amounts] = {}
        """What the jobs supposed gone used, by limit and by team. None stands for all teams."""

    def remove_job(self, job: JobInfo, times: int = 1, *, moves: bool = False) -> None:
        if moves or not self._apply:
            return
        for limit in job.limits:
            add_amounts(self._released.setdefault(limit, {}), job.charge(job.usage), times)
        for team in (*job.team.ancestors, None) if self._quotas.roots_with_lending_limits else ():
            add_amounts(self._released.setdefault(team, {}), job.usage, times)

    def shortfall(self) -> int:
        """Return by how much all ceilings together would be passed. 0 means that none would."""
        return sum(excess for excess, _ in self._breaches()) if self._apply else 0

    def obstacle(self) -> Reason | None:
        """Return the first ceiling that would be passed. The user's comes before any team's."""
        return next((reason for _, reason in self._breaches()), None) if self._apply else None

    def could_be_helped_by(self, other: JobInfo) -> bool:
        """Say quickly whether another job's going might lessen the shortfall."""
        shares_a_limit = any(limit in other.limits for limit in self._job.limits)
        return shares_a_limit or bool(self._quotas.roots_with_lending_limits)

    def reached(self) -> Iterator[tuple[Limit, str, int, int]]:
        """Yield each limit that would be passed, with the resource, its use and the excess."""
        charge = self._job.charge(self.usage, self._tasks)
        for limit in self._job.limits:
            account = limit.allocated if self._as_allocated else limit.planned
            released = self._released.get(limit, {})
            for resource, most in limit.most.items():
                wanted = charge.get(resource, 0)
                used = account.get(resource, 0) - released.get(resource, 0)
                if wanted and used + wanted > most:
                    yield limit, resource, used, used + wanted - most

    def _breaches(self) -> Iterator[tuple[int, Reason]]:
        for limit, resource, used, excess in self.reached():
            yield excess, limit.reached(resource, used)

        if roots := self._quotas.roots_with_lending_limits:
            free = {
                model: gpus - self._used(None, model) - self.usage.get(model, 0)
                for model, gpus in self._capacity.items()
            }
            for model, withheld in withheld_from(self._job.team, roots, self._used, free):
                excess = withheld - free.get(model, 0)
                if self.usage.get(model) and withheld and excess > 0:
                    yield excess, NotLent(withheld)

    def _used(self, team: Team | None, model: str) -> int:
        account = self._quotas if team is None else self._quotas.usage[team]
        used = account.allocated if self._as_allocated else account.planned
        return used.get(model, 0) - self._released.get(team, {}).get(model, 0)
