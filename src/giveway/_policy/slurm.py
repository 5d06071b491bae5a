"""This module says what a policy's tiers and teams are on Slurm.

A tier is the QOS of its name, and a team is the account of its name. Whatever writes Slurm's
settings, submits to Slurm, reads its jobs or models it goes by this mapping.
"""

from functools import lru_cache
from statistics import fmean

from giveway._policy.admission import may_use
from giveway._policy.schema import Policy, Team, Tier

# Each weight is ten times the next, so that a job's tier decides before its team's past use does.
QOS_WEIGHT_PER_TIER = 1_000_000
FAIR_SHARE_WEIGHT = 100_000
AGE_WEIGHT = 10_000
_PRIORITY_STEP = 1000

ROOT_ACCOUNT = "root"
DEFAULT_QOS = "normal"

# A QOS's description tells an exported tier from the site's other QOS.
TIER = "giveway tier"
PROTECTED_TIER = "giveway protected tier"


def slurm_name(name: str) -> str:
    """Return a tier's QOS, or a team's account. Slurm keeps both in lower case."""
    return name.lower()


def tier_of_qos(policy: Policy, qos: str, partition: str = "") -> str | None:
    """Return the tier that a job's QOS selects, or else the one that its partition does."""
    for name in (slurm_name(qos), slurm_name(partition)):
        for tier in policy.tiers:
            if name in _qos_names(tier.name, *tier.priority_classes):
                return tier.name
    return None


@lru_cache(maxsize=256)
def _qos_names(tier: str, *priority_classes: str) -> frozenset[str]:
    return frozenset(map(slurm_name, (tier, f"giveway-{tier}", *priority_classes)))


def team_of_account(policy: Policy, account: str) -> str:
    """Return an account's team. One that the policy does not name is a team of its own."""
    if account in policy.teams:
        return account
    return next((team for team in policy.teams if slurm_name(team) == account), account)


def team_of_job(policy: Policy, account: str, user: str) -> str:
    """On a cluster with no accounts, each user is a team."""
    return team_of_account(policy, account) or user or "default"


def qos_priority(policy: Policy, tier: Tier) -> int:
    return _PRIORITY_STEP * (len(policy.tiers) - policy.tiers.index(tier))


def preempted_by(policy: Policy, tier: Tier) -> list[Tier]:
    """Return the tiers whose jobs a job of this tier may preempt, whatever their teams."""
    if not policy.preemption.enabled:
        return []
    below = policy.tiers[policy.tiers.index(tier) + 1 :]
    return [lower for lower in below if not lower.protected]


def exempt_time(policy: Policy) -> float:
    """Return how long a new run is safe from preemption.

    Slurm would make a protected job wait for that too, so beside a protected tier no run is safe.
    """
    return 0 if any(tier.protected for tier in policy.tiers) else policy.preemption.min_runtime


def may_use_qos(policy: Policy, team: str, tier: Tier) -> bool:
    """Slurm cannot run a job of a protected QOS unprotected, so a cap of 0 closes that QOS."""
    return may_use(policy, team, tier) and not (tier.protected and cap_of(policy, team) == 0)


def cap_of(policy: Policy, team: str) -> int | None:
    """Return the lowest cap on the protected jobs of a team and its ancestors, if there is any."""
    caps = (policy.team(name).protected for name in policy.ancestors(team))
    return min((cap for cap in caps if cap is not None), default=None)


def protected_cap(policy: Policy, tier: Tier) -> int | None:
    """Return the thousandths of a GPU that each account may hold in a tier, or None for any.

    A QOS has one cap for all accounts, so it is the largest of the teams that may use it.
    """
    if not tier.protected:
        return None
    parents = {team.parent for team in policy.teams.values()}
    caps = [
        cap_of(policy, name)
        for name, team in policy.teams.items()
        if may_use_qos(policy, name, tier) and (name not in parents or team.users or team.groups)
    ]
    if not caps and tier.teams is None:
        caps = [policy.team_defaults.protected]
    return None if None in caps else max(filter(None, caps), default=None)


def share_weight(team: Team) -> float:
    """Return what an account's share is proportional to. Slurm has one share for all GPU models."""
    return fmean(team.weight.values()) if team.weight else 1.0
