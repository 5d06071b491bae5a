"""A checked policy, in the engine's units: seconds and thousandths of a GPU."""

from msgspec import Struct, field

from giveway._model.resources import ALL_MODELS, Amounts, quota_total, sum_amounts


class Tier(Struct, frozen=True):
    name: str
    protected: bool = False
    teams: tuple[str, ...] | None = None
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    max_grace: float | None = None
    overrides_budgets: bool = False
    priority_classes: tuple[str, ...] = ()
    min_priority: int | None = None
    share: int | None = None
    reclaim_idle: bool = False


class Budget(Struct, frozen=True):
    """For a calendar month."""

    gpu_hours: float | None = None
    money: float | None = None


class Team(Struct, frozen=True, kw_only=True):
    """A guarantee of None is unstated: the sum of the children's, or what the team owns."""

    parent: str | None = None
    guarantee: Amounts | None = None
    limit: Amounts = {}
    lending_limit: Amounts = {}
    weight: dict[str, float] = {}
    protected: int | None = None
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    budget: Budget | None = None
    reclaim_idle: bool | None = None

    def weight_for(self, model: str) -> float:
        return self.weight.get(model) or self.weight.get(ALL_MODELS, 1.0)


class Preemption(Struct, frozen=True, kw_only=True):
    grace: float = 120
    max_grace: float = 600
    min_runtime: float = 300
    patience: float = 3600
    max_overtake: float = 6 * 3600
    save_time: float = 30
    restart_time: float = 30
    consolidate: bool = True

    @property
    def longest_grace(self) -> float:
        return max(self.grace, self.max_grace)


class IdleRules(Struct, frozen=True, kw_only=True):
    """`below` is in per cent."""

    below: float = 5
    after: float = 7200
    warning: float = 1800
    longest_snooze: float = 3 * 86400
    only_when_waiting: bool = False
    most_per_hour: int = 10
    reclaim_protected: bool = False
    reclaim_serving: bool = False


class FairShare(Struct, frozen=True):
    half_life: float = 86400


class Kubernetes(Struct, frozen=True, kw_only=True):
    gang_timeout: float = 300
    preempt_serving: bool = False
    topology: dict[str, str] = {}


class Retention(Struct, frozen=True, kw_only=True):
    """`output` is in MiB, and the rest in days."""

    output: int = 1024
    jobs: int = 30
    decisions: int = 90
    ledger: int = 730


DEFAULT_TIERS = (Tier("critical", protected=True), Tier("standard"), Tier("experiment"))


class Policy(Struct, frozen=True, kw_only=True):
    """`tiers` run from the highest to the lowest."""

    tiers: tuple[Tier, ...] = DEFAULT_TIERS
    default_tier: str = "standard"
    teams: dict[str, Team] = {}
    team_defaults: Team = field(default_factory=Team)
    preemption: Preemption = Preemption()
    fair_share: FairShare = FairShare()
    kubernetes: Kubernetes = Kubernetes()
    idle: IdleRules = IdleRules()
    retention: Retention = Retention()
    prices: dict[str, float] = {}
    currency: str = "$"

    def tier(self, name: str) -> Tier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)

    def team(self, name: str) -> Team:
        return self.teams.get(name, self.team_defaults)

    def ancestors(self, name: str) -> list[str]:
        """A team and its ancestors, nearest first."""
        names = [name]
        while (parent := self.team(names[-1]).parent) is not None:
            names.append(parent)
        return names

    def children(self, name: str) -> list[str]:
        return [child for child, team in self.teams.items() if team.parent == name]

    def guarantee(self, name: str) -> Amounts:
        stated = self.team(name).guarantee
        if stated is not None:
            return stated
        total = sum_amounts(self.guarantee(child) for child in self.children(name))
        return {ALL_MODELS: quota_total(total)} if ALL_MODELS in total else total

    def grace_cap(self, tier: Tier) -> float:
        """The longest grace that a claimant of this tier allows its victims."""
        if tier.max_grace is not None:
            return tier.max_grace
        if tier.protected:
            return self.preemption.grace
        return self.preemption.longest_grace
