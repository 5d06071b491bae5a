"""What a policy lets a user ask for: a team, a tier and a time limit."""

import itertools
from collections.abc import Collection

from giveway._policy.schema import Policy, Tier
from giveway._protocol.errors import NOT_ALLOWED, UserError, suggest
from giveway._protocol.units import show_duration


def teams_of(policy: Policy, user: str, groups: Collection[str]) -> list[str]:
    """The teams that a user belongs to. The first is theirs unless they name another."""
    teams = [name for name, team in policy.teams.items() if user in team.users]
    teams += [name for name, team in policy.teams.items() if set(team.groups) & set(groups)]
    if teams:
        return list(dict.fromkeys(teams))
    namesake = policy.teams.get(user)
    # A user must not come into a team's rights by sharing its name.
    taken = namesake and (namesake.users or namesake.groups or policy.children(user))
    return [f"user:{user}" if taken else user]


def teams_of_namespace(policy: Policy, namespace: str) -> list[str]:
    """The teams that a namespace is granted. The first is its pods' unless they name another."""
    teams = [name for name, team in policy.teams.items() if namespace in team.namespaces]
    namesake = policy.teams.get(namespace)
    taken = namesake and (namesake.namespaces or policy.children(namespace))
    if namesake and not taken:
        return [namespace, *teams]
    return teams or [f"namespace:{namespace}" if taken else namespace]


def tier_of_priority(policy: Policy, class_name: str, priority: int) -> str | None:
    """By the name of a PriorityClass, else by its value."""
    by_name = (t for t in policy.tiers if class_name in (*t.priority_classes, f"giveway-{t.name}"))
    by_value = (
        t for t in policy.tiers if t.min_priority is not None and priority >= t.min_priority
    )
    return next((tier.name for tier in itertools.chain(by_name, by_value)), None)


def may_use(policy: Policy, team: str, tier: Tier) -> bool:
    return tier.teams is None or any(name in tier.teams for name in policy.ancestors(team))


def tier_at_or_below(policy: Policy, team: str, name: str) -> Tier | None:
    """The highest tier that a team may use, from the named one down."""
    from_there = itertools.dropwhile(lambda tier: tier.name != name, policy.tiers)
    return next((tier for tier in from_there if may_use(policy, team, tier)), None)


def tier_for(policy: Policy, team: str, name: str | None) -> Tier:
    name = policy.default_tier if name is None else name
    tier = policy.tier(name)
    if tier is None:
        raise UserError(
            f"there is no tier '{name}'. {suggest(name, (t.name for t in policy.tiers))}"
        )
    if not may_use(policy, team, tier):
        allowed = ", ".join(other.name for other in policy.tiers if may_use(policy, team, other))
        raise UserError(
            f"team {team} may not use tier '{name}'. It may use: {allowed or 'none'}. "
            f"An administrator can add it to tiers.{name}.teams in the policy.",
            NOT_ALLOWED,
        )
    return tier


def time_limit_for(tier: Tier, asked: float | None) -> float | None:
    if asked is None:
        return tier.default_time_limit or tier.max_time_limit
    if tier.max_time_limit is not None and asked > tier.max_time_limit:
        raise UserError(
            f"a time limit of {show_duration(asked)} is more than tier '{tier.name}' allows. "
            f"Set it to {show_duration(tier.max_time_limit).replace(' ', '')} or less."
        )
    return asked
