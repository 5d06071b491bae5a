"""This module says which teams, tiers, time limits and resources a policy lets a user ask for."""

import itertools
from collections.abc import Collection, Sequence

from giveway._model.reasons import RequestUnstated
from giveway._model.resources import CPUS, MEMORY, Task
from giveway._policy.schema import Limited, Policy, Tier
from giveway._protocol.errors import NOT_ALLOWED, UserError, suggest
from giveway._protocol.units import show_duration


def teams_of(policy: Policy, user: str, groups: Collection[str]) -> list[str]:
    """Return the teams that a user belongs to, with the default first.

    A user in no team is a team of their own.
    """
    by_user = [name for name, team in policy.teams.items() if user in team.users]
    by_group = [name for name, team in policy.teams.items() if set(team.groups) & set(groups)]
    if by_user or by_group:
        return list(dict.fromkeys(by_user + by_group))
    # A user must not gain another team's rights by having the same name.
    same_name = policy.teams.get(user)
    if same_name and (same_name.users or same_name.groups or policy.children(user)):
        return [f"user:{user}"]
    return [user]


def teams_of_namespace(policy: Policy, namespace: str) -> list[str]:
    """Return the teams that a namespace's pods may use, with the default first.

    A namespace in no team is a team of its own.
    """
    granted = [name for name, team in policy.teams.items() if namespace in team.namespaces]
    same_name = policy.teams.get(namespace)
    if same_name is None:
        return granted or [namespace]
    # A namespace must not gain another team's rights by having the same name.
    if same_name.namespaces or policy.children(namespace):
        return granted or [f"namespace:{namespace}"]
    return [namespace, *granted]


def tier_of_priority(policy: Policy, class_name: str, priority: int | None) -> str | None:
    """Return the tier that a priority class selects by its name, or else by its value if known."""
    for tier in policy.tiers:
        if class_name in tier.priority_classes or class_name == f"giveway-{tier.name}":
            return tier.name
    for tier in policy.tiers:
        if tier.min_priority is not None and priority is not None and priority >= tier.min_priority:
            return tier.name
    return None


def may_use(policy: Policy, team: str, tier: Tier) -> bool:
    return tier.teams is None or any(name in tier.teams for name in policy.ancestors(team))


def tier_at_or_below(policy: Policy, team: str, name: str) -> Tier | None:
    """Return the highest tier that a team may use, from the named one down."""
    for tier in itertools.dropwhile(lambda tier: tier.name != name, policy.tiers):
        if may_use(policy, team, tier):
            return tier
    return None


def tier_for(policy: Policy, team: str, name: str | None) -> Tier:
    """Return the named tier or the default one. Raises UserError if the team may not use it."""
    if name is None:
        name = policy.default_tier
    tier = policy.tier(name)
    if tier is None:
        suggestion = suggest(name, (known.name for known in policy.tiers))
        raise UserError(f"there is no tier '{name}'. {suggestion}")
    if not may_use(policy, team, tier):
        allowed = ", ".join(other.name for other in policy.tiers if may_use(policy, team, other))
        raise UserError(
            f"team {team} may not use tier '{name}'. It may use: {allowed or 'none'}. "
            f"An administrator can add it to tiers.{name}.teams in the policy.",
            NOT_ALLOWED,
        )
    return tier


def time_limit_for(tier: Tier, asked: float | None) -> float | None:
    """Return a job's time limit. Raises UserError if it asked for more than the tier allows."""
    if asked is None:
        return tier.default_time_limit or tier.max_time_limit
    if tier.max_time_limit is not None and asked > tier.max_time_limit:
        raise UserError(
            f"a time limit of {show_duration(asked)} is more than tier '{tier.name}' allows. "
            f"Set it to {show_duration(tier.max_time_limit).replace(' ', '')} or less."
        )
    return asked


def unstated_request(
    policy: Policy, team: str, user: str, tasks: Sequence[Task]
) -> RequestUnstated | None:
    """Return why a new job is refused, if it asks for none of something that it has a limit on."""
    holders: dict[str, Limited] = {
        f"team {name}": policy.team(name) for name in policy.ancestors(team)
    }
    if user:
        holders[f"user {user}"] = policy.user(user)
    for holder, rules in holders.items():
        resources = []
        if rules.cpu_limit and not all(task.cpu for task in tasks):
            resources.append(CPUS)
        if rules.memory_limit and not all(task.memory for task in tasks):
            resources.append(MEMORY)
        if resources:
            return RequestUnstated(holder, tuple(resources))
    return None
