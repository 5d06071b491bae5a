"""This module defines a policy, and with it the keys of the policy file.

Each field is a key. Its type, from `notations`, says how the key is read, and its docstring is what
`giveway schema` tells editors. Once read, durations are in seconds, amounts of GPUs are in
thousandths of a GPU, and a key that was left out has its default or None.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, defstruct, field

from giveway._model.resources import (
    ALL_MODELS,
    CPUS,
    JOBS,
    LEVELS,
    MEMORY,
    MIG_SLICES,
    Amounts,
    Device,
    quota_total,
    sum_amounts,
)
from giveway._policy.notations import (
    BudgetAmount,
    Cards,
    Count,
    Cpus,
    Currency,
    Days,
    Derived,
    Duration,
    Gpus,
    Integer,
    Mebibytes,
    MebibytesOrZero,
    Moment,
    MonthOrMoreDays,
    Name,
    Names,
    Number,
    OpenCards,
    OpenNodes,
    PerCent,
    PositiveDuration,
    Quota,
    Share,
    Slices,
    Weights,
    one_of,
    written_as,
)

MAX_TEAMS = 5_000
MAX_USERS = 5_000
MAX_TIERS = 100
MAX_RESERVATIONS = 200
DAY = 86400


class TierRules(Struct, frozen=True, kw_only=True):
    """These are the rules for the jobs in a tier."""

    protected: bool = False
    """Whether its jobs are never preempted, up to their team's cap."""
    serve_past_cap: bool = False
    """Whether its serving jobs run unprotected past their team's cap, instead of waiting."""
    teams: Names | None = None
    """The teams that may use it, with their children. By default, all may."""
    default_time_limit: PositiveDuration | None = None
    """The time limit of a job that states none."""
    max_time_limit: PositiveDuration | None = None
    """The longest time limit that a job may ask for."""
    max_grace: Duration | None = None
    """The longest grace that its jobs give their victims."""
    overrides_budgets: bool = False
    """Whether its pods may break a disruption budget to preempt."""
    priority_classes: Names = ()
    """The PriorityClasses, WorkloadPriorityClasses, QOS or partitions that select it."""
    min_priority: Integer | None = None
    """A PriorityClass with at least this value selects it."""
    share: Share | None = None
    """The share of a GPU that its jobs get by default."""
    reclaim_idle: bool = False
    """Whether its idle jobs are reclaimed."""


class Tier(TierRules, frozen=True):
    """A tier is a level of priority. In the file, its name is the key of its rules."""

    name: str


class Budget(Struct, frozen=True):
    """A budget is what a team may spend in a calendar month."""

    gpu_hours: BudgetAmount | None = None
    money: BudgetAmount | None = None


class Limited(Struct, frozen=True, kw_only=True):
    """These are the limits that both a team and a user may have."""

    limit: Quota = {}
    """The most GPUs that its running jobs may hold."""
    cpu_limit: Cpus | None = None
    """The most CPUs that its running jobs may ask for."""
    memory_limit: Mebibytes | None = None
    """The most memory that its running jobs may ask for, as in 256G."""
    mig_limit: Slices = {}
    """The most slices of each MIG profile that its running jobs may ask for by name."""

    def all_limits(self) -> Amounts:
        """Return the limits that are set: on GPUs, and under CPUS, MEMORY, JOBS and MIG_SLICES."""
        others = {CPUS: self.cpu_limit, MEMORY: self.memory_limit}
        others |= {MIG_SLICES + profile: most for profile, most in self.mig_limit.items()}
        return self.limit | {key: most for key, most in others.items() if most is not None}


class User(Limited, frozen=True, kw_only=True):
    """A user's limits cover their jobs in all teams."""

    job_limit: Count | None = None
    """The most jobs that they may run at once. Each task of a sweep is one."""

    def all_limits(self) -> Amounts:
        return super().all_limits() | ({} if self.job_limit is None else {JOBS: self.job_limit})


class TeamDefaults(Limited, frozen=True, kw_only=True):
    """These are the settings of a team that `team_defaults` may state too."""

    weight: Weights = {}
    """Its weight in the fair share of borrowed GPUs."""
    protected: Gpus | None = None
    """Its cap: the most GPUs that its protected jobs may hold."""
    budget: Budget | None = None
    """What it may spend in a calendar month."""
    reclaim_idle: bool | None = None
    """Whether its idle jobs are reclaimed. By default its ancestors decide, or the job's tier."""


class Team(TeamDefaults, frozen=True, kw_only=True):
    """A team has quotas and members. Teams form a tree, and a team's amounts cover its subtree."""

    parent: Name | None = None
    guarantee: Quota | None = None
    """The GPUs that it has a right to. By default, the sum of its children's guarantees."""
    lending_limit: Quota = {}
    """How much of its unused guarantee other teams may borrow."""
    users: Names = ()
    groups: Names = ()
    namespaces: Names = ()
    queues: Names = ()
    """Kubernetes: the LocalQueues by which pods select it, each as NAMESPACE/NAME."""
    admins: Names = ()
    """One machine: the users who may cancel, hold and change its jobs."""
    admin_groups: Names = ()
    """The Unix groups whose members are its admins too."""

    def weight_for(self, model: str) -> float:
        return self.weight.get(model) or self.weight.get(ALL_MODELS, 1.0)


class Victims(StrEnum):
    """This says which of the jobs that the order lets a job preempt may really be stopped."""

    ANY = "any"
    SAVING_OR_LOWER_TIER = "saving-or-lower-tier"


class VictimOrder(StrEnum):
    """This says which victims are taken before others, whatever work they would lose."""

    LOWER_TIERS_FIRST = "lower-tiers-first"
    BORROWERS_FIRST = "borrowers-first"


class GuaranteeOrder(StrEnum):
    """This says which of a team's jobs of one tier its guarantee covers."""

    UNSAVED_FIRST = "unsaved-first"
    OLDEST_FIRST = "oldest-first"


class Overdue(StrEnum):
    """This says whether a job that has been overtaken for too long is bound by fair share."""

    WITHIN_FAIR_SHARE = "within-fair-share"
    BEFORE_FAIR_SHARE = "before-fair-share"


class Preemption(Struct, frozen=True, kw_only=True):
    """These settings say when jobs are preempted, and how long they get to stop."""

    enabled: bool = True
    """Whether a running job is ever stopped or moved for another."""
    victims: Annotated[Victims, one_of(Victims)] = Victims.ANY
    """With saving-or-lower-tier, a job that cannot save is stopped only for a higher tier."""
    skip_unused_grace: bool = False
    """One machine: whether a victim that never saves, nor looks for notice, is stopped at once."""
    grace: Duration = 120
    """The time from notice to stop, for a job that states none."""
    max_grace: Duration = 600
    """The longest grace that a job gets, whatever it asks for."""
    min_runtime: Duration = 300
    """How long a new run is safe from most preemption."""
    patience: Duration | None = None
    """The longest that a job waits to preempt a lower rank. By default, it depends on the loss."""
    head_start: Duration = 900
    """How long a new gang may displace smaller borrowers that save on notice."""
    victim_order: Annotated[VictimOrder, one_of(VictimOrder)] = VictimOrder.LOWER_TIERS_FIRST
    """With borrowers-first, a protected job takes a guaranteed one only if nothing else will do."""
    guarantee_order: Annotated[GuaranteeOrder, one_of(GuaranteeOrder)] = (
        GuaranteeOrder.UNSAVED_FIRST
    )
    """Which of a team's jobs of one tier its guarantee covers first."""
    overdue: Annotated[Overdue, one_of(Overdue)] = Overdue.WITHIN_FAIR_SHARE
    """With before-fair-share, an overdue job goes before its equals, and lends less."""
    max_overtake: Duration = 6 * 3600
    """How long smaller jobs may overtake a waiting one."""
    save_time: Duration = 30
    """How long a save is assumed to take."""
    restart_time: Duration = 30
    """How long a restart is assumed to take."""
    consolidate: bool = True
    """Whether jobs are moved to bring free GPUs together."""

    @property
    def longest_grace(self) -> float:
        return max(self.grace, self.max_grace)

    @property
    def overdue_goes_first(self) -> bool:
        """Whether an overdue job goes before its equals, whatever its team's share."""
        return self.overdue is Overdue.BEFORE_FAIR_SHARE

    @property
    def first_patience(self) -> float:
        """How long a job waits before a lower rank's loss counts for less, or for nothing."""
        return 3600 if self.patience is None else self.patience


class IdleRules(Struct, frozen=True, kw_only=True):
    """These settings say when a job counts as idle, and when its GPUs are reclaimed."""

    below: PerCent = 5
    """A GPU is idle below this use, in per cent, as in 5%."""
    after: PositiveDuration = 7200
    """How long a job must be idle to be flagged."""
    warning: Duration = 1800
    """The time from the warning to the notice."""
    longest_snooze: Duration = 3 * 86400
    """How long after the flag snoozes can keep a job, in total."""
    only_when_waiting: bool = False
    """Whether to reclaim only as many GPUs as waiting jobs could use."""
    most_per_hour: Count = 10
    """The most jobs that are reclaimed in any hour."""
    reclaim_protected: bool = False
    """Whether jobs of a protected tier may be reclaimed."""
    reclaim_serving: bool = False
    """Whether serving jobs may be reclaimed."""
    requeues: Count = 1
    """Slurm: how many times an idle job is requeued, if it allows that, before it is cancelled."""


class OutsideRules(Struct, frozen=True, kw_only=True):
    """These settings say when a process that Giveway did not start takes a GPU of one machine."""

    ignore_below: MebibytesOrZero = 1024
    """Compute processes that together hold less memory than this leave a GPU free, as in 1G."""
    compute_only: bool = False
    """Whether to overlook graphics, and use by processes that cannot be seen."""


class MigRules(Struct, frozen=True, kw_only=True):
    """These settings say which cards get new MIG layouts as jobs need them, and when."""

    automatic: bool = False
    """Whether Giveway changes layouts by itself."""
    nodes: OpenNodes = ()
    """Kubernetes: the nodes that are open to that, as in gpu-*. By default, all."""
    cards: OpenCards = ()
    """The numbers of the GPUs that are open to that on each of those nodes. By default, all."""
    after: Duration = 600
    """How long a job must have waited for a layout to be changed for it."""
    keep_for: PositiveDuration = 3600
    """How long a card is left alone after a change. That doubles with each failure."""
    preempt: bool = True
    """Whether jobs that the waiting one outranks are stopped for it. If not, cards must be idle."""
    at_once: Count = 1
    """The most nodes that it changes at a time."""
    timeout: PositiveDuration = 900
    """How long making a layout may take, and how long going back may."""
    config_delay: Duration = 120
    """Kubernetes: how long a change to its ConfigMap may take to reach mig-manager."""


class FairShare(Struct, frozen=True):
    """These settings say how a team's past use counts."""

    half_life: PositiveDuration = 86400
    """How quickly past use is forgotten."""
    over_time: bool = True
    """Whether shares are evened out over days, so that no job keeps an equal team out for long."""


_Topology = defstruct("Topology", [(level, Name | None, None) for level in LEVELS])


class Kubernetes(Struct, frozen=True, kw_only=True):
    """These settings apply only on Kubernetes."""

    device_timeout: PositiveDuration = 600
    """How long a pod keeps its node while a DRA driver gets its devices ready."""
    gang_timeout: PositiveDuration = 300
    """How long a running gang may be short of pods before the rest are evicted."""
    preempt_serving: bool | None = None
    """Whether serving pods that name no tier may be preempted. By default, only for a guarantee."""
    require_requests: bool = True
    """Whether a pod has to request the CPUs and memory on which it has a limit."""
    spread_replicas: bool = True
    """Whether the pods of a Deployment or a StatefulSet prefer different nodes."""
    topology: Annotated[dict[str, str], written_as(_Topology)] = {}
    """The node label for each level, such as rack."""
    vacate_cordoned: bool = False
    """Whether the jobs on a cordoned node are given notice and moved, as for maintenance."""


class Retention(Struct, frozen=True, kw_only=True):
    """These settings say how much output and history is kept."""

    output: Mebibytes = 1024
    """The most output that one machine keeps of a run, as in 512M."""
    jobs: Days = 30
    """The days for which one machine keeps ended jobs and their output."""
    decisions: Days = 90
    """The days for which the ledger keeps decisions, and each run's use over time."""
    ledger: MonthOrMoreDays = 730
    """The days for which the ledger keeps runs and GPU-hours. Budgets need a whole month."""


class Repeat(StrEnum):
    """This says how often a reservation recurs."""

    DAILY = "daily"
    WEEKDAYS = "weekdays"
    WEEKLY = "weekly"


class CalendarEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This reserves GPUs for a team, once or again and again. With no team, it is maintenance.

    If the file names no zone, `time_zone` holds the offset of its start, as in "+01:00". Only a
    drain can have no duration, and then lasts until it is undone.
    """

    team: Name | None = None
    """The team that gets the GPUs, with its children."""
    gpus: Quota = {}
    """How many GPUs it takes, in all or by model. By default, it takes all of its nodes."""
    nodes: Names = ()
    """The nodes on which it takes them. By default, any."""
    cards: Cards = ()
    """The numbers of the GPUs that it takes on each of its nodes."""
    start: Moment
    """When it first begins, as in 2027-01-12 14:00. A replay also takes seconds on its clock."""
    duration: PositiveDuration | None = None
    """How long it lasts."""
    repeat: Annotated[Repeat, one_of(Repeat)] | None = None
    """How often it recurs. By default, it does not."""
    until: Moment | None = None
    """The latest that it begins, if it recurs."""
    time_zone: Name | None = None
    """The zone of its dates, whose time of day it keeps, as in Europe/Berlin."""
    lend: bool = True
    """Whether jobs that save on notice may borrow the GPUs that its team leaves unused."""
    lead_time: Duration | None = None
    """How long before its start it keeps off jobs that could not leave. By default, always."""
    reason: Name = ""
    """What users are told."""
    on_trace_clock: Derived = False
    """Whether `start` and `until` are seconds on a replayed history's clock, and not Unix time."""

    def covers(self, number: int, device: Device) -> bool:
        """Say whether its `cards` include a device of a node. A card's slices go with it."""
        return not self.cards or number in self.cards or device.part_of in self.cards


_TiersByName = Annotated[dict[str, TierRules], Meta(max_length=MAX_TIERS)]

DEFAULT_TIERS = (Tier("critical", protected=True), Tier("standard"), Tier("experiment"))


class Policy(Struct, frozen=True, kw_only=True):
    """A Policy is the whole file. `Policy()` is what applies when there is none."""

    tiers: Annotated[tuple[Tier, ...], written_as(_TiersByName)] = DEFAULT_TIERS
    """From the highest to the lowest."""
    default_tier: Name = "standard"
    """The tier of a job that names none."""
    teams: Annotated[dict[str, Team], Meta(max_length=MAX_TEAMS)] = {}
    team_defaults: Annotated[Team, written_as(TeamDefaults)] = field(default_factory=Team)
    """The settings of a team that is not in `teams`, or that leaves them out."""
    admins: Names = ()
    """One machine: the users who may drain GPUs, and are admins of every team."""
    admin_groups: Names = ()
    """The Unix groups whose members are such admins too."""
    enforce_limits: bool = False
    """One machine: whether the kernel holds each job to its memory, its CPUs and its GPUs."""
    users: Annotated[dict[str, User], Meta(max_length=MAX_USERS)] = {}
    """The limits of users by name."""
    user_defaults: User = field(default_factory=User)
    """The limits of a user who is not in `users`, or for whom it leaves them out."""
    reservations: Annotated[dict[str, CalendarEntry], Meta(max_length=MAX_RESERVATIONS)] = {}
    """The GPUs that are set aside at certain times, for a team or for maintenance."""
    preemption: Preemption = Preemption()
    fair_share: FairShare = FairShare()
    kubernetes: Kubernetes = Kubernetes()
    idle: IdleRules = IdleRules()
    outside: OutsideRules = OutsideRules()
    mig: MigRules = MigRules()
    retention: Retention = Retention()
    prices: dict[str, Number] = {}
    """The price of a GPU-hour, under a model's name or "default"."""
    currency: Currency = "$"

    def tier(self, name: str) -> Tier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)

    def team(self, name: str) -> Team:
        return self.teams.get(name, self.team_defaults)

    def user(self, name: str) -> User:
        return self.users.get(name, self.user_defaults)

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

    def guarantee_by_model(self, name: str) -> Amounts:
        """Return the part of a guarantee for which the team, or its children, name a model."""
        guarantee = self.guarantee(name)
        if ALL_MODELS not in guarantee:
            return guarantee
        return sum_amounts(map(self.guarantee_by_model, self.children(name)))

    def grace_cap(self, tier: Tier) -> float:
        """Return the longest grace that a preemptor in this tier allows its victims."""
        if tier.max_grace is not None:
            return tier.max_grace
        if tier.protected:
            return self.preemption.grace
        return self.preemption.longest_grace
