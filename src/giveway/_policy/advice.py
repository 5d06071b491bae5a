"""Things in a valid policy that its author probably did not mean."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import islice

from giveway._model.gpu_models import models_named
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts, quota_total, show_gpus
from giveway._policy.prices import ASSUMED_PRICE
from giveway._policy.schema import DEFAULT_TIERS, Policy
from giveway._protocol.errors import suggest

# Each of some kinds searches all the teams for a near name.
_MOST_OF_A_KIND = 20


def policy_warnings(policy: Policy) -> list[str]:
    checks = (_misspelt_tiers, _open_caps, _overdrawn_parents, _unknown_teams, _unpriced_budgets)
    return [warning for check in checks for warning in islice(check(policy), _MOST_OF_A_KIND)]


def fleet_warnings(policy: Policy, capacity: Amounts) -> list[str]:
    """Warnings that depend on the GPUs that there really are."""
    return [*overcommit_warnings(policy, capacity), *_unknown_models(policy, capacity)]


def dropped_tier_problem(old: Policy, new: Policy, tiers_of_jobs: Mapping[str, str]) -> str | None:
    """Why a running server cannot take the new policy yet."""
    for job_id, tier in tiers_of_jobs.items():
        if old.tier(tier) and not new.tier(tier):
            return (
                f"it drops tier '{tier}', which job {job_id} is in. It will apply once no job is."
            )
    return None


def total_guarantee(policy: Policy, model: str) -> int:
    roots = (policy.guarantee(name) for name, team in policy.teams.items() if not team.parent)
    return sum(quota_total(g) if model == ALL_MODELS else g.get(model, 0) for g in roots)


def overcommit_warnings(policy: Policy, capacity: Amounts) -> list[str]:
    warnings = []
    for model, has in capacity.items():
        promised = total_guarantee(policy, model)
        if promised > has:
            warnings.append(
                f"guarantees add up to {show_gpus(promised, model)}, which passes the capacity "
                f"of {has / WHOLE:g}, so they cannot all be met at once."
            )
    return warnings


def _unknown_models(policy: Policy, capacity: Amounts) -> list[str]:
    warnings = []
    models = [model for model in capacity if model not in (ALL_MODELS, "")]
    for name, team in policy.teams.items():
        named = {*(team.guarantee or ()), *team.limit, *team.lending_limit, *team.weight}
        warnings += [
            f"teams.{name}: {_unknown_model(model, models)}"
            for model in sorted(named - capacity.keys() - {ALL_MODELS})
        ]
    return warnings


def _unknown_model(name: str, models: list[str]) -> str:
    if len(named := models_named([name], models)) > 1:
        return (
            f"'{name}' fits several models, so it counts for none. Name each: {', '.join(named)}."
        )
    return f"no GPU is of model '{name}', so this counts for none. {suggest(name, models)}"


def _misspelt_tiers(policy: Policy) -> list[str]:
    dropped = [tier.name for tier in DEFAULT_TIERS if not policy.tier(tier.name)]
    return [
        f"tier '{tier.name}' is not built in, so this list drops {' and '.join(dropped)}. "
        f"Did you mean '{close}'?"
        for tier in policy.tiers
        for close in get_close_matches(tier.name.lower(), dropped, n=1, cutoff=0.8)
    ]


def _parents(policy: Policy) -> set[str | None]:
    return {team.parent for team in policy.teams.values()}


def _open_caps(policy: Policy) -> list[str]:
    warnings, parents = [], _parents(policy)
    for tier in policy.tiers:
        if not tier.protected:
            continue
        granted = set(tier.teams or ())
        allowed = [
            name
            for name in dict.fromkeys([*policy.teams, *(tier.teams or ())])
            if name not in parents
            and (tier.teams is None or not granted.isdisjoint(policy.ancestors(name)))
        ]
        uncapped = [
            name
            for name in allowed
            if all(policy.team(above).protected is None for above in policy.ancestors(name))
        ]
        if tier.teams is None and policy.team_defaults.protected is None:
            uncapped.append("any team that the policy does not name")
        if uncapped:
            warnings.append(
                f"tier '{tier.name}' is protected, with no cap for {' or '.join(uncapped)}: "
                "all their jobs could be marked so. Set 'protected' for each team, "
                "or 'team_defaults: {protected: 0}'."
            )
    return warnings


def _overdrawn_parents(policy: Policy) -> list[str]:
    warnings, parents = [], _parents(policy)
    for name, team in policy.teams.items():
        if name not in parents or team.guarantee is None:
            continue
        own = quota_total(policy.guarantee(name))
        below = sum(quota_total(policy.guarantee(child)) for child in policy.children(name))
        if below > own:
            warnings.append(
                f"teams.{name}: its children are guaranteed {show_gpus(below)}, "
                f"more than its own {own / WHOLE:g}."
            )
    return warnings


def _unknown_teams(policy: Policy) -> Iterator[str]:
    return (
        f"tiers.{tier.name}.teams: '{name}' is not under teams, so it can only be a user's own "
        f"team. {suggest(name, policy.teams)}"
        for tier in policy.tiers
        for name in tier.teams or ()
        if policy.teams and name not in policy.teams
    )


def _unpriced_budgets(policy: Policy) -> list[str]:
    budgets = (team.budget for team in (policy.team_defaults, *policy.teams.values()))
    if "default" in policy.prices or not any(budget and budget.money for budget in budgets):
        return []
    return [
        f"a budget is in money, and a GPU with no price is assumed to cost {ASSUMED_PRICE:.2f} an "
        "hour. Set prices.default."
    ]
