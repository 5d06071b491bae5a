"""The borrowers of one tier, summed once for all the bids that are tried between two changes."""

from functools import cached_property

from giveway._engine import fair_share
from giveway._engine.teams import Group, TeamBooks, Teams


class Borrowers:
    def __init__(self, teams: Teams, tier: int) -> None:
        self._tier = tier
        self.groups = {its: team for team in teams.active if (its := team.borrowing[tier]).entries}
        self.gpus = sum([group.gpus for group in self.groups])

    @cached_property
    def _uses(self) -> list[tuple[Group, fair_share.Use]]:
        tier = self._tier
        return [(group, fair_share.present_use(team, tier)) for group, team in self.groups.items()]

    def to_spare_for(self, team: TeamBooks, gain: float) -> dict[Group, int]:
        """The most GPUs that fair share could take from each other team."""
        own, found = fair_share.present_use(team, self._tier), {}
        for group, use in self._uses:
            if use.total > own.total and use.upper > own.upper:
                most = min(group.gpus, int(fair_share.spare(use, own, gain) * use.heaviest))
                if most > 0:
                    found[group] = most
        return found


def borrowers_of(teams: Teams, tier: int) -> Borrowers:
    if tier not in teams.borrowers:
        teams.borrowers[tier] = Borrowers(teams, tier)
    return teams.borrowers[tier]
