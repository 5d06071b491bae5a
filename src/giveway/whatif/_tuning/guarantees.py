"""This module proposes guarantees that follow what teams used in a part of a history."""

import math
from collections import defaultdict
from collections.abc import Iterator

from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.step_function import Span, StepFunction
from giveway._model.resources import ALL_MODELS, WHOLE, quota_total
from giveway._policy.advice import total_guarantee
from giveway._policy.schema import MAX_TEAMS, Policy
from giveway.whatif._quotas.from_history import scale_down
from giveway.whatif._tuning.changes import Change, Edit

_QUANTILES = (0.75, 0.5, 0.95)


def names_models(policy: Policy) -> bool:
    """Say whether any guarantee is of a GPU model. Use in all says nothing about those."""
    return any(
        model != ALL_MODELS for team in policy.teams.values() for model in team.guarantee or ()
    )


def changes_of_guarantees(part: Scenario, until: float) -> Iterator[Change]:
    """Yield ways to move guarantees from teams that leave them unused to teams that borrow.

    GPUs move only between teams with one parent, so no parent's guarantee changes.
    """
    policy = part.policy
    demands = _demands(part)
    owners = [name for name in policy.teams if name not in part.stated_policy.teams]
    if names_models(policy) or len({*policy.teams, *demands}) > MAX_TEAMS:
        return
    parents = {team.parent for team in policy.teams.values()}
    siblings: dict[str | None, list[str]] = defaultdict(list)
    for name in sorted(demands):
        if name not in parents and _may_change(policy, name):
            siblings[policy.team(name).parent].append(name)

    since = part.jobs[0].record.submit
    seen: list[dict[str, int]] = [{}]
    for quantile in _QUANTILES:
        moved: dict[str, int] = {}
        for parent, names in siblings.items():
            use = {name: demands[name].quantile(quantile, since, until) for name in names}
            moved |= _moves(policy, use, _unpromised(policy, parent, part.fleet.gpus))
        if moved in seen:
            continue
        seen.append(moved)
        # What teams have by owning nodes is written out too, so that the file has every guarantee.
        edits = []
        for name in dict.fromkeys([*moved, *filter(_is_usable_name, owners)]):
            before = _guarantee(policy, name)
            after = before + moved.get(name, 0)
            edits.append(Edit(("teams", name, "guarantee"), after, before, after))
        yield Change(
            "guarantees",
            title=f"guarantees for {quantile:.0%} of the time",
            effect="Guarantees move towards the GPUs that each team stayed within for "
            f"{quantile:.0%} of the time.",
            edits=tuple(edits),
        )


def _demands(part: Scenario) -> dict[str, StepFunction]:
    """Return the GPUs that each team would have held, had no job waited."""
    spans: dict[str, list[Span]] = defaultdict(list)
    for traced in part.jobs:
        record = traced.record
        gpus = traced.job.request.gpus / WHOLE
        spans[traced.job.team].append((record.submit, record.submit + record.duration, gpus))
    return {team: StepFunction.of_spans(own) for team, own in spans.items()}


def _may_change(policy: Policy, name: str) -> bool:
    """A guarantee of 0 is a decision. Under a lending limit, a guarantee withholds GPUs too."""
    team = policy.team(name)
    if team.guarantee is not None:
        stated = quota_total(team.guarantee)
        if not stated or stated % WHOLE:
            return False
    return _is_usable_name(name) and not team.lending_limit


def _is_usable_name(name: str) -> bool:
    return bool(name) and name.isprintable() and name == name.strip()


def _guarantee(policy: Policy, name: str) -> int:
    return quota_total(policy.team(name).guarantee or {}) // WHOLE


def _unpromised(policy: Policy, parent: str | None, fleet_gpus: int) -> int:
    """Return the GPUs of a parent's guarantee, or of the fleet, that no team under it is owed."""
    if parent is None:
        return max(0, fleet_gpus * WHOLE - total_guarantee(policy, ALL_MODELS)) // WHOLE
    of_children = sum(quota_total(policy.guarantee(child)) for child in policy.children(parent))
    return max(0, quota_total(policy.guarantee(parent)) - of_children) // WHOLE


def _moves(policy: Policy, use: dict[str, float], unpromised: int) -> dict[str, int]:
    """Return the GPUs that some siblings gain or lose. No more are taken than others lack."""
    lacking = {}
    spare = {}
    for name, used in use.items():
        guarantee = _guarantee(policy, name)
        limits = [
            limit // WHOLE
            for each in policy.ancestors(name)
            for limit in policy.team(each).limit.values()
        ]
        wanted = math.ceil(used)
        if wanted < guarantee:
            spare[name] = guarantee - wanted
        elif (more := min([wanted, *limits]) - guarantee) > 0:
            lacking[name] = more
    given = min(sum(lacking.values()), unpromised + sum(spare.values()))
    gains = scale_down(lacking, given)
    losses = scale_down(spare, max(0, given - unpromised))
    moves = gains | {name: -gpus for name, gpus in losses.items()}
    return {name: gpus for name, gpus in moves.items() if gpus}
