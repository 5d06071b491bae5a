"""Limits and lending limits: the ceilings that hold however many GPUs are free."""

from collections.abc import Iterator

from giveway._engine.entry import JobInfo
from giveway._engine.guarantees import closed_part
from giveway._engine.teams import TeamBooks, Teams
from giveway._model.reasons import AtLimit, NotLent, Reason
from giveway._model.resources import Amounts, add_amounts


class QuotaTrial:
    """Whether a team may take more GPUs, on paper or as held, with some jobs supposed gone."""

    def __init__(
        self, teams: Teams, capacity: Amounts, team: TeamBooks, usage: Amounts, held: bool = False
    ) -> None:
        self._teams, self._capacity, self._team, self._held = teams, capacity, team, held
        self.usage = usage
        self._released: dict[TeamBooks | None, Amounts] = {}

    def release(self, entry: JobInfo, sign: int = 1) -> None:
        for team in (*entry.team.lineage, None):
            add_amounts(self._released.setdefault(team, {}), entry.usage, sign)

    def shortfall(self) -> int:
        return sum(excess for excess, _ in self._breaches())

    def obstacle(self) -> Reason | None:
        return next((reason for _, reason in self._breaches()), None)

    def _breaches(self) -> Iterator[tuple[int, Reason]]:
        for team in self._team.limited_by:
            for model, limit in team.rules.limit.items():
                wanted, used = self.usage.get(model, 0), self._used(team, model)
                if wanted and used + wanted > limit:
                    yield used + wanted - limit, AtLimit(team.name, limit, used, model)
        closed: Amounts = {}
        for root in self._teams.lending_roots:
            add_amounts(closed, self._closed(root))
        for model, amount in closed.items():
            wanted = self.usage.get(model, 0)
            excess = self._used(None, model) + wanted + amount - self._capacity.get(model, 0)
            if wanted and amount and excess > 0:
                yield excess, NotLent(amount)

    def _used(self, team: TeamBooks | None, model: str) -> int:
        books = team or self._teams
        used = (books.held if self._held else books.use).get(model, 0)
        return used - self._released.get(team, {}).get(model, 0)

    def _closed(self, team: TeamBooks) -> Amounts:
        """What lending limits in a subtree close to the asking team."""
        closed: Amounts = {}
        for child in team.children:
            add_amounts(closed, self._closed(child))
        if team.rules.lending_limit and team not in self._team.lineage:
            unused = {m: max(0, n - self._used(team, m)) for m, n in team.guarantee.items()}
            for model, amount in closed_part(unused, team.rules.lending_limit).items():
                closed[model] = max(amount, closed.get(model, 0))
        return closed
