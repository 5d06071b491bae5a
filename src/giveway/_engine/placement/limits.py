"""This module checks limits and lending limits, which hold however many GPUs are free."""

from collections.abc import Iterator

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.placement.constraint import Constraint
from giveway._engine.quota.lending import withheld_from
from giveway._engine.quota.quotas import Quotas
from giveway._model.reasons import AtLimit, NotLent, Reason
from giveway._model.resources import Amounts, add_amounts


class Limits(Constraint):
    """Limits says whether a team may take more GPUs, supposing that some jobs had gone."""

    watches = "jobs"

    def __init__(
        self, quotas: Quotas, capacity: Amounts, team: Team, usage: Amounts, as_allocated: bool
    ) -> None:
        self._quotas = quotas
        self._capacity = capacity
        self._team = team
        self.usage = usage
        """What the team wants to take."""
        self._as_allocated = as_allocated
        self._apply = quotas.is_limited(team)
        self._released: dict[Team | None, Amounts] = {}
        """What the jobs that are supposed gone used, by team. None stands for all teams."""

    def remove_job(self, job: JobInfo, times: int = 1, *, moves: bool = False) -> None:
        if moves or not self._apply:
            return
        for team in (*job.team.ancestors, None):
            add_amounts(self._released.setdefault(team, {}), job.usage, times)

    def shortfall(self) -> int:
        """Return by how much all ceilings together would be passed. 0 means that none would."""
        return sum(excess for excess, _ in self._breaches()) if self._apply else 0

    def obstacle(self) -> Reason | None:
        return next((reason for _, reason in self._breaches()), None) if self._apply else None

    def _breaches(self) -> Iterator[tuple[int, Reason]]:
        for team in self._team.limited_by:
            for model, limit in team.rules.limit.items():
                wanted = self.usage.get(model, 0)
                used = self._used(team, model)
                if wanted and used + wanted > limit:
                    yield used + wanted - limit, AtLimit(team.name, limit, used, model)

        if roots := self._quotas.roots_with_lending_limits:
            free = {
                model: gpus - self._used(None, model) - self.usage.get(model, 0)
                for model, gpus in self._capacity.items()
            }
            for model, withheld in withheld_from(self._team, roots, self._used, free):
                excess = withheld - free.get(model, 0)
                if self.usage.get(model) and withheld and excess > 0:
                    yield excess, NotLent(withheld)

    def _used(self, team: Team | None, model: str) -> int:
        account = self._quotas if team is None else self._quotas.usage[team]
        used = account.allocated if self._as_allocated else account.planned
        return used.get(model, 0) - self._released.get(team, {}).get(model, 0)
