"""This module describes a team's quotas and use to drivers."""

from msgspec import Struct

from giveway._engine.base.team import Team
from giveway._engine.quota.usage import TeamUsage
from giveway._model.resources import (
    ALL_MODELS,
    CPUS,
    MEMORY,
    MIG_SLICES,
    Amounts,
)


class TeamView(Struct, frozen=True):
    """A TeamView says what one team may use, and what it does, in thousandths of a GPU."""

    name: str
    parent: str | None
    guarantee: Amounts
    limit: Amounts
    protected_cap: int | None
    used: int
    """What its whole subtree holds."""
    protected: int
    """What the protected jobs of its whole subtree use."""
    borrowed: int
    """What its own jobs hold that are neither guaranteed nor protected."""
    elastic: int
    """What its own elastic replicas use."""
    over_limit: int
    cpu: int
    """The thousandths of a CPU that its whole subtree's running jobs have asked for."""
    cpu_limit: int | None
    memory: int
    """The same for memory, in MiB."""
    memory_limit: int | None
    mig_slices: Amounts
    """For each profile that it has a limit on, the slices that count against that."""
    mig_limit: Amounts


def view_team(team: Team, usage: TeamUsage, held: Amounts) -> TeamView:
    limits = team.rules.limit.items()
    return TeamView(
        name=team.name,
        parent=team.rules.parent,
        guarantee=team.guarantee,
        limit=team.rules.limit,
        protected_cap=team.rules.protected,
        used=usage.allocated.get(ALL_MODELS, 0),
        protected=usage.protected,
        borrowed=sum(usage.borrowed.present.values()) - usage.protected_unguaranteed,
        elastic=usage.elastic,
        over_limit=sum(max(0, usage.allocated.get(model, 0) - limit) for model, limit in limits),
        cpu=held.get(CPUS, 0),
        cpu_limit=team.rules.cpu_limit,
        memory=held.get(MEMORY, 0),
        memory_limit=team.rules.memory_limit,
        mig_slices={profile: held.get(MIG_SLICES + profile, 0) for profile in team.rules.mig_limit},
        mig_limit=dict(team.rules.mig_limit),
    )
