"""This module warns of things in a valid policy that its author probably did not mean."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import islice

from giveway._model.gpu_models import models_named
from giveway._model.resources import (
    ALL_MODELS,
    UNLIMITED,
    WHOLE,
    Amounts,
    Node,
    quota_total,
    show_gpus,
)
from giveway._policy.calendar_advice import reservation_fleet_warnings, reservation_warnings
from giveway._policy.prices import ASSUMED_PRICE
from giveway._policy.schema import DEFAULT_TIERS, Policy, Preemption, Team, Victims
from giveway._protocol.errors import suggest

_KEYS_THAT_NEED_PREEMPTION = (
    "victims",
    "skip_unused_grace",
    "min_runtime",
    "patience",
    "head_start",
    "victim_order",
)

# Some warnings search all the teams for a similar name, which is slow in a large policy.
_MAX_WARNINGS_PER_CHECK = 20


def policy_warnings(policy: Policy) -> list[str]:
    """Return the warnings that do not depend on the fleet."""
    checks = (
        _misspelt_tiers,
        _uncapped_protected_tiers,
        _overcommitted_parents,
        _unknown_teams,
        _unpriced_budgets,
        _keys_that_need_preemption,
        _spared_for_ever,
        _mig_keys_without_effect,
        reservation_warnings,
    )
    warnings: list[str] = []
    for check in checks:
        warnings += islice(check(policy), _MAX_WARNINGS_PER_CHECK)
    return warnings


def fleet_warnings(policy: Policy, capacity: Amounts, nodes: Sequence[Node] = ()) -> list[str]:
    """Return the warnings that depend on which GPUs there are."""
    return [
        *overcommit_warnings(policy, capacity),
        *_unknown_models(policy, capacity),
        *islice(_unknown_mig_places(policy, nodes), _MAX_WARNINGS_PER_CHECK),
        *_models_open_to_other_guarantees(policy, capacity),
        *_guarantees_above_limits_by_model(policy, capacity),
        *islice(reservation_fleet_warnings(policy, capacity, nodes), _MAX_WARNINGS_PER_CHECK),
    ]


def overcommit_warnings(policy: Policy, capacity: Amounts) -> list[str]:
    warnings = []
    for model, available in capacity.items():
        guaranteed = total_guarantee(policy, model)
        if guaranteed > available:
            warnings.append(
                f"guarantees add up to {show_gpus(guaranteed, model)}, which exceeds the capacity "
                f"of {available / WHOLE:g}, so they cannot all be met at once."
            )
    return warnings


def total_guarantee(policy: Policy, model: str) -> int:
    """Return the sum of the top-level teams' guarantees, for one model or for ALL_MODELS."""
    roots = (name for name, team in policy.teams.items() if not team.parent)
    return sum(_guaranteed(policy, name, model) for name in roots)


def _guaranteed(policy: Policy, team: str, model: str) -> int:
    if model == ALL_MODELS:
        return quota_total(policy.guarantee(team))
    return policy.guarantee_by_model(team).get(model, 0)


def dropped_tier_problem(old: Policy, new: Policy, tiers_of_jobs: Mapping[str, str]) -> str | None:
    """Say why a running server cannot take the new policy yet, or return None if it can."""
    for job_id, tier in tiers_of_jobs.items():
        if old.tier(tier) and not new.tier(tier):
            return (
                f"it drops tier '{tier}', which job {job_id} is in. "
                "It will apply once that tier has no jobs."
            )
    return None


def _unknown_models(policy: Policy, capacity: Amounts) -> Iterator[str]:
    models = [model for model in capacity if model not in (ALL_MODELS, "")]
    for name, team in policy.teams.items():
        named = {*(team.guarantee or ()), *team.limit, *team.lending_limit, *team.weight}
        for model in sorted(named - capacity.keys() - {ALL_MODELS}):
            yield f"teams.{name}: {_describe_unknown_model(model, models)}"
    # A user's limit may be the default's, which is warned of once.
    limits = {f"users.{name}": user.limit for name, user in policy.users.items()}
    seen = {*capacity, ALL_MODELS}
    for key, limit in ({"user_defaults": policy.user_defaults.limit} | limits).items():
        for model in sorted(limit.keys() - seen):
            seen.add(model)
            yield f"{key}: {_describe_unknown_model(model, models)}"


def _models_open_to_other_guarantees(policy: Policy, capacity: Amounts) -> Iterator[str]:
    """A guarantee in all covers a job on any model, and no other guarantee can preempt that job."""
    named = {model for team in policy.teams.values() for model in team.guarantee or ()}
    if ALL_MODELS not in named or len(named) == 1:
        return
    in_all = total_guarantee(policy, ALL_MODELS)
    if in_all > capacity.get(ALL_MODELS, 0):
        return  # That has a warning of its own.
    roots = [name for name, team in policy.teams.items() if not team.parent]
    of_any_model = in_all - sum(quota_total(policy.guarantee_by_model(name)) for name in roots)
    lent = {
        model
        for name, team in policy.teams.items()
        for model in team.guarantee or ()
        if not any(_lends_none(policy.team(each), model) for each in policy.ancestors(name))
    }
    for model in sorted(lent & capacity.keys() - {ALL_MODELS}):
        guaranteed = total_guarantee(policy, model)
        if 0 < guaranteed <= capacity[model] < guaranteed + of_any_model:
            yield (
                f"guarantees that name no model cover {show_gpus(of_any_model)}, whose jobs can "
                f"keep some of the {show_gpus(guaranteed, model)} that are guaranteed by name. "
                "State every guarantee by model."
            )


def _lends_none(team: Team, model: str) -> bool:
    return 0 in (team.lending_limit.get(model), team.lending_limit.get(ALL_MODELS))


def _guarantees_above_limits_by_model(policy: Policy, capacity: Amounts) -> Iterator[str]:
    models = capacity.keys() - {ALL_MODELS}
    for name, team in policy.teams.items():
        guaranteed = (team.guarantee or {}).get(ALL_MODELS, 0)
        limits = [policy.team(ancestor).limit for ancestor in policy.ancestors(name)]
        allowed = sum(
            min(capacity[model], *(limit.get(model, UNLIMITED) for limit in limits))
            for model in models
        )
        if models and allowed < guaranteed <= capacity[ALL_MODELS]:
            yield (
                f"teams.{name}: limits by model let it hold only {show_gpus(allowed)}, which is "
                f"less than its guarantee of {guaranteed / WHOLE:g}."
            )


def _describe_unknown_model(name: str, models: list[str]) -> str:
    matches = models_named([name], models)
    if len(matches) > 1:
        listed = ", ".join(matches)
        return f"'{name}' matches several models, so it applies to none. Name each: {listed}."
    return f"no GPU is of model '{name}', so this has no effect. {suggest(name, models)}"


def _misspelt_tiers(policy: Policy) -> Iterator[str]:
    dropped = [tier.name for tier in DEFAULT_TIERS if not policy.tier(tier.name)]
    for tier in policy.tiers:
        if similar := get_close_matches(tier.name.lower(), dropped, n=1, cutoff=0.8):
            yield (
                f"tier '{tier.name}' is not built in, so this list drops {' and '.join(dropped)}. "
                f"Did you mean '{similar[0]}'?"
            )


def _uncapped_protected_tiers(policy: Policy) -> Iterator[str]:
    parents = _parents(policy)
    for tier in policy.tiers:
        if not tier.protected:
            continue
        granted = set(tier.teams or ())
        uncapped = []
        for name in dict.fromkeys([*policy.teams, *(tier.teams or ())]):
            if name in parents:
                continue
            ancestors = policy.ancestors(name)
            if tier.teams is not None and granted.isdisjoint(ancestors):
                continue  # It may not use the tier.
            if all(policy.team(ancestor).protected is None for ancestor in ancestors):
                uncapped.append(name)
        if tier.teams is None and policy.team_defaults.protected is None:
            uncapped.append("any team that the policy does not name")
        if uncapped:
            yield (
                f"tier '{tier.name}' is protected, with no cap for {' or '.join(uncapped)}: "
                "they could protect all their jobs. Set 'protected' for each team, "
                "or 'team_defaults: {protected: 0}'."
            )


def _overcommitted_parents(policy: Policy) -> Iterator[str]:
    parents = _parents(policy)
    for name, team in policy.teams.items():
        if name not in parents:
            continue
        children = policy.children(name)
        models = dict.fromkeys(m for child in children for m in policy.guarantee_by_model(child))
        for model in (ALL_MODELS, *models):
            of_children = sum(_guaranteed(policy, child, model) for child in children)
            own = _guaranteed(policy, name, model)
            limit = team.limit.get(model, UNLIMITED)
            if of_children > min(own, limit):
                bound = f"own {own / WHOLE:g}" if own < limit else f"limit of {limit / WHOLE:g}"
                yield (
                    f"teams.{name}: its children are guaranteed {show_gpus(of_children, model)}, "
                    f"more than its {bound}."
                )
                break


def _unknown_teams(policy: Policy) -> Iterator[str]:
    if not policy.teams:
        return
    for tier in policy.tiers:
        for name in tier.teams or ():
            if name not in policy.teams:
                yield (
                    f"tiers.{tier.name}.teams: '{name}' is not under teams, so it can only be a "
                    f"user's own team. {suggest(name, policy.teams)}"
                )


def _unpriced_budgets(policy: Policy) -> Iterator[str]:
    teams = (policy.team_defaults, *policy.teams.values())
    has_budget_in_money = any(team.budget and team.budget.money for team in teams)
    if has_budget_in_money and "default" not in policy.prices:
        yield (
            f"a budget is in money, and a GPU with no price is assumed to cost {ASSUMED_PRICE:.2f} "
            "an hour. Set prices.default."
        )


def _keys_that_need_preemption(policy: Policy) -> Iterator[str]:
    rules = policy.preemption
    if rules.enabled:
        return
    for key in _KEYS_THAT_NEED_PREEMPTION:
        if getattr(rules, key) != getattr(Preemption(), key):
            yield f"preemption.{key} has no effect, since preemption.enabled is false. Remove it."
    for tier in policy.tiers:
        if tier.overrides_budgets:
            yield (
                f"tiers.{tier.name}.overrides_budgets has no effect, since preemption.enabled is "
                "false. Remove it."
            )


def _spared_for_ever(policy: Policy) -> Iterator[str]:
    """Warn if nothing would ever end a job that the policy spares from preemption."""
    if not policy.preemption.enabled:
        spared = "no job is preempted"
    elif policy.preemption.victims is not Victims.ANY:
        spared = "a job that cannot save is not preempted for its own tier"
    else:
        return
    for tier in policy.tiers:
        is_open = tier.teams != ()
        if is_open and not (tier.protected or tier.default_time_limit or tier.max_time_limit):
            yield (
                f"{spared}, and tier '{tier.name}' has no time limit, so such a job can keep "
                f"borrowed GPUs for ever. Set tiers.{tier.name}.default_time_limit."
            )


def _parents(policy: Policy) -> set[str | None]:
    return {team.parent for team in policy.teams.values()}


def _mig_keys_without_effect(policy: Policy) -> Iterator[str]:
    rules = policy.mig
    if not rules.automatic and (rules.nodes or rules.cards):
        yield "mig.nodes and mig.cards open nothing without mig.automatic. Set that to true."
    if rules.automatic and not rules.at_once:
        yield "mig.at_once is 0, so no layout is ever changed, in spite of mig.automatic."


def _unknown_mig_places(policy: Policy, nodes: Sequence[Node]) -> Iterator[str]:
    for pattern in policy.mig.nodes if nodes else ():
        if not any(fnmatchcase(node.name, pattern) for node in nodes):
            yield f"mig.nodes has '{pattern}', which matches no node."
    most = max((len(node.devices) for node in nodes), default=0)
    for number in policy.mig.cards if most else ():
        if number >= most:
            yield f"mig.cards has {number}, and no node has such a GPU. They count from 0."
