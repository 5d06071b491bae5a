"""This module defines a policy that has been read and validated.

Durations are in seconds, and amounts of GPUs are in thousandths of a GPU. The fields have the names
of the file's keys.
"""

from msgspec import Struct, field

from giveway._model.resources import ALL_MODELS, Amounts, quota_total, sum_amounts


class Tier(Struct, frozen=True):
    """A tier is a level of priority, with the rules for the jobs in it."""

    name: str
    protected: bool = False
    """Whether its jobs are never preempted, up to their team's cap."""
    teams: tuple[str, ...] | None = None
    """The teams that may use it, with their children. None means all."""
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    max_grace: float | None = None
    """The longest grace that its jobs give their victims. See Policy.grace_cap."""
    overrides_budgets: bool = False
    """Whether its pods may break a disruption budget to preempt."""
    priority_classes: tuple[str, ...] = ()
    """The PriorityClasses, QOS or partitions that select it."""
    min_priority: int | None = None
    """A PriorityClass with at least this value selects it."""
    share: int | None = None
    """The share of a GPU that its jobs get by default."""
    reclaim_idle: bool = False


class Budget(Struct, frozen=True):
    """A budget is what a team may spend in a calendar month."""

    gpu_hours: float | None = None
    money: float | None = None


class Team(Struct, frozen=True, kw_only=True):
    """A team has quotas and members. Teams form a tree, and a team's amounts cover its subtree."""

    parent: str | None = None
    guarantee: Amounts | None = None
    """The GPUs that it can always get back. None means the sum of its children's guarantees."""
    limit: Amounts = {}
    """The most GPUs that it may hold."""
    lending_limit: Amounts = {}
    """How much of its unused guarantee other teams may borrow."""
    weight: dict[str, float] = {}
    """Its weight in the fair share of borrowed GPUs, by model."""
    protected: int | None = None
    """Its cap: the most GPUs that its protected jobs may hold."""
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    budget: Budget | None = None
    reclaim_idle: bool | None = None
    """None leaves it to the team's ancestors, then the team defaults, then the job's tier."""

    def weight_for(self, model: str) -> float:
        return self.weight.get(model) or self.weight.get(ALL_MODELS, 1.0)


class Preemption(Struct, frozen=True, kw_only=True):
    """These settings say when jobs are preempted, and how long they get to stop."""

    grace: float = 120
    """The time from notice to stop, for a job that states none."""
    max_grace: float = 600
    """The longest grace that a job may ask for."""
    min_runtime: float = 300
    """How long a new run is safe from most preemption."""
    patience: float = 3600
    """The longest that a job waits for preempting a lower rank to become worthwhile."""
    max_overtake: float = 6 * 3600
    """How long smaller jobs may overtake a waiting one."""
    save_time: float = 30
    """How long a save is assumed to take."""
    restart_time: float = 30
    """How long a restart is assumed to take."""
    consolidate: bool = True
    """Whether jobs are moved to bring free GPUs together."""

    @property
    def longest_grace(self) -> float:
        return max(self.grace, self.max_grace)


class IdleRules(Struct, frozen=True, kw_only=True):
    """These settings say when a job counts as idle, and when its GPUs are reclaimed."""

    below: float = 5
    """A GPU is idle below this use, in per cent."""
    after: float = 7200
    """How long a job must be idle to be flagged."""
    warning: float = 1800
    """The time from the warning to the notice."""
    longest_snooze: float = 3 * 86400
    """How long after the flag snoozes can keep a job, in total."""
    only_when_waiting: bool = False
    """Whether to reclaim only as many GPUs as waiting jobs could use."""
    most_per_hour: int = 10
    """The most jobs that are reclaimed in any hour."""
    reclaim_protected: bool = False
    reclaim_serving: bool = False


class FairShare(Struct, frozen=True):
    """This setting says how quickly a team's past use is forgotten."""

    half_life: float = 86400


class Kubernetes(Struct, frozen=True, kw_only=True):
    """These settings apply only on Kubernetes."""

    gang_timeout: float = 300
    """How long a running gang may be short of pods before the rest are evicted."""
    preempt_serving: bool = False
    """Whether serving pods that name no tier may be preempted."""
    topology: dict[str, str] = {}
    """The node label for each level, such as rack."""


class Retention(Struct, frozen=True, kw_only=True):
    """These settings say how much output and history is kept."""

    output: int = 1024
    """The MiB of output kept for each run."""
    jobs: int = 30
    """The days for which ended jobs are kept."""
    decisions: int = 90
    """The days for which the ledger keeps decisions."""
    ledger: int = 730
    """The days for which the ledger keeps runs and GPU-hours."""


DEFAULT_TIERS = (Tier("critical", protected=True), Tier("standard"), Tier("experiment"))


class Policy(Struct, frozen=True, kw_only=True):
    """A Policy is the whole file. `Policy()` is what applies when there is none."""

    tiers: tuple[Tier, ...] = DEFAULT_TIERS
    """From the highest to the lowest."""
    default_tier: str = "standard"
    teams: dict[str, Team] = {}
    team_defaults: Team = field(default_factory=Team)
    """The settings of any team that is not in `teams`."""
    preemption: Preemption = Preemption()
    fair_share: FairShare = FairShare()
    kubernetes: Kubernetes = Kubernetes()
    idle: IdleRules = IdleRules()
    retention: Retention = Retention()
    prices: dict[str, float] = {}
    """The price of a GPU-hour, under a model's name or "default"."""
    currency: str = "$"

    def tier(self, name: str) -> Tier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)

    def team(self, name: str) -> Team:
        return self.teams.get(name, self.team_defaults)

    def ancestors(self, name: str) -> list[str]:
        """Return a team and its ancestors, nearest first."""
        names = [name]
        while (parent := self.team(names[-1]).parent) is not None:
            names.append(parent)
        return names

    def children(self, name: str) -> list[str]:
        return [child for child, team in self.teams.items() if team.parent == name]

    def guarantee(self, name: str) -> Amounts:
        """Return a team's guarantee as it is stated, or else the sum of its children's."""
        stated = self.team(name).guarantee
        if stated is not None:
            return stated
        total = sum_amounts(self.guarantee(child) for child in self.children(name))
        # If any child's guarantee names no model, the sum names none.
        return {ALL_MODELS: quota_total(total)} if ALL_MODELS in total else total

    def grace_cap(self, tier: Tier) -> float:
        """Return the longest grace that a preemptor in this tier allows its victims."""
        if tier.max_grace is not None:
            return tier.max_grace
        if tier.protected:
            return self.preemption.grace
        return self.preemption.longest_grace
