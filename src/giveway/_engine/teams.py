"""The team tree, and the books of what each team uses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from giveway._engine.decay import Decayed
from giveway._engine.entry import JobInfo
from giveway._engine.guarantees import Grants
from giveway._model.resources import ALL_MODELS, Amounts, add_amounts
from giveway._policy.schema import Policy

if TYPE_CHECKING:
    from giveway._engine.borrowers import Borrowers
    from giveway._engine.fair_share import Use


class Group:
    """Displaceable jobs of one standing, in the order that they joined."""

    def __init__(self) -> None:
        self.entries: dict[JobInfo, None] = {}
        self.gpus = 0

    def book(self, entry: JobInfo, sign: int) -> None:
        self.gpus += sign * entry.gpus
        entry.group = self if sign > 0 else None
        _set_member(self.entries, entry, sign > 0)


class TeamBooks:
    """`use`, `held` and `protected` cover the subtree; the rest cover the team's own jobs."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        parent: TeamBooks | None,
        regranted: dict[JobInfo, TeamBooks | None],
    ) -> None:
        self.name = name
        self.rules = policy.team(name)
        self.guarantee = policy.guarantee(name) if name in policy.teams else {}
        self.parent = parent
        self.children: list[TeamBooks] = []
        self.lineage: list[TeamBooks] = [self, *(parent.lineage if parent else ())]
        self.depth = len(self.lineage) - 1
        self.under_a_guarantee = any(team.guarantee for team in self.lineage)
        self.limited_by = [team for team in self.lineage if team.rules.limit]

        self.use: Amounts = {}
        self.held: Amounts = {}
        self.protected = 0
        self.spare = 0
        self.own_jobs = 0
        self.subtree_jobs = 0
        self.grants: Grants = Grants(
            self.guarantee,
            self.rules.lending_limit,
            parent.grants if parent else None,
            lambda entry, granted: regranted.__setitem__(entry, self if granted else None),
        )
        self.guaranteed = [Group() for _ in policy.tiers]
        self.borrowing = [Group() for _ in policy.tiers]
        self.unprotected: dict[JobInfo, None] = {}
        self.surplus_by_tier: list[Amounts] = [{} for _ in policy.tiers]
        self.surplus = Decayed(policy.fair_share.half_life)
        self.use_by_user = Decayed(policy.fair_share.half_life)
        self.weights: dict[str, float] = {}
        self.present_uses: dict[int, tuple[int, Use]] = {}
        self.caps_checked_at = -1
        self.root = self.lineage[-1]
        self.changes = 0
        """Of a root: counts the changes to its tree's books, so that sums can be remembered."""

    def cap_in_the_way(self, gpus: int) -> TeamBooks | None:
        """The nearest team whose cap stops so many more GPUs from being protected."""
        for team in self.lineage:
            # A job with no GPUs counts a little, or a cap of 0 would not be closed to it.
            cap = team.rules.protected
            if cap is not None and team.protected + max(gpus, 1) > cap:
                return team
        return None


class Teams:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.by_name: dict[str, TeamBooks] = {}
        self.active: dict[TeamBooks, None] = {}
        self.with_unprotected: dict[TeamBooks, None] = {}
        self.relieved: dict[TeamBooks, None] = {}
        """Those that may have more of a guarantee left than when they were last looked at."""
        self.spares = Group()
        self.borrowers: dict[int, Borrowers] = {}
        """By tier. They are worked out when needed, and forgotten at any change."""
        self.use: Amounts = {}
        self.held: Amounts = {}
        self._regranted: dict[JobInfo, TeamBooks | None] = {}
        for name in policy.teams:
            self.get(name)
        lenders = [team for team in self.by_name.values() if team.rules.lending_limit]
        self.lending_roots = list(dict.fromkeys(team.lineage[-1] for team in lenders))

    def get(self, name: str) -> TeamBooks:
        if name not in self.by_name:
            parent_name = self.policy.team(name).parent
            parent = None if parent_name is None else self.get(parent_name)
            team = self.by_name[name] = TeamBooks(name, self.policy, parent, self._regranted)
            if parent:
                parent.children.append(team)
        return self.by_name[name]

    def count_job(self, team: TeamBooks, sign: int) -> None:
        """A job joined (+1) or left (-1) the scheduler."""
        team.own_jobs += sign
        for above in team.lineage:
            above.subtree_jobs += sign
        if team.own_jobs == (1 if sign > 0 else 0):
            if sign > 0:
                self.active[team] = None
            else:
                del self.active[team]
            family = [team.root]
            self._note_change(team)
            for member in family:
                member.weights.clear()
                family += member.children

    def book_held(self, entry: JobInfo, sign: int) -> None:
        add_amounts(self.held, entry.usage, sign)
        for team in entry.team.lineage:
            add_amounts(team.held, entry.usage, sign)

    def book_on_paper(self, entry: JobInfo, sign: int, now: float) -> None:
        """Enter (+1) or remove (-1) a job. Nothing that ranks it may change in between."""
        team = entry.team
        self._note_change(team)
        add_amounts(self.use, entry.usage, sign)
        for above in team.lineage:
            add_amounts(above.use, entry.usage, sign)
            above.protected += sign * entry.gpus * entry.protected
        if entry.spare:
            team.spare += sign * entry.gpus
            if not entry.immovable:
                self.spares.book(entry, sign)
            return
        team.use_by_user.add(entry.job.user, sign * entry.gpus, now)
        if entry.gpus and team.under_a_guarantee:
            if sign > 0:
                team.grants.offer(entry)
            else:
                team.grants.retract(entry)
                self.relieved[team] = None
                self._regranted.pop(entry, None)
        self._book_standing(entry, sign, now)
        if self.policy.tiers[entry.tier].protected and not entry.immovable:
            _set_member(team.unprotected, entry, sign > 0)
            if team.unprotected:
                self.with_unprotected[team] = None
            else:
                del self.with_unprotected[team]

    def refresh_standings(self, now: float) -> None:
        """Standings change only here, so that they hold still while a job is booked out and in."""
        for entry, guarantor in self._regranted.items():
            if entry.guarantor is not guarantor:
                self._set_guarantor(entry, guarantor, now)
        self._regranted.clear()

    def _note_change(self, team: TeamBooks) -> None:
        team.root.changes += 1
        self.borrowers.clear()

    def _set_guarantor(self, entry: JobInfo, guarantor: TeamBooks | None, now: float) -> None:
        self._book_standing(entry, -1, now)
        entry.guarantor = guarantor
        self._book_standing(entry, +1, now)

    def _book_standing(self, entry: JobInfo, sign: int, now: float) -> None:
        team = entry.team
        self._note_change(team)
        if entry.guarantor is None:
            for model, amount in entry.usage.items():
                if model != ALL_MODELS:
                    surplus = team.surplus_by_tier[entry.tier]
                    surplus[model] = surplus.get(model, 0) + sign * amount
                    team.surplus.add(model, sign * amount, now)
        if not entry.immovable:
            group = (team.borrowing if entry.guarantor is None else team.guaranteed)[entry.tier]
            group.book(entry, sign)


def _set_member(members: dict[JobInfo, None], entry: JobInfo, present: bool) -> None:
    if present:
        members[entry] = None
    else:
        del members[entry]
