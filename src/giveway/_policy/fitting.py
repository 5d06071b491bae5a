"""Fitting a policy's names of GPU models to a fleet's."""

from collections.abc import Callable, Collection
from typing import TypeVar

from msgspec.structs import replace

from giveway._model.gpu_models import models_named
from giveway._model.resources import ALL_MODELS
from giveway._policy.schema import Policy, Team

T = TypeVar("T")
_Match = Callable[[Collection[str], Collection[str]], list[str]]


def with_full_model_names(
    policy: Policy, models: Collection[str], match: _Match = models_named
) -> Policy:
    """A short name stands for a model only if it fits no other."""

    def renamed(by_model: dict[str, T]) -> dict[str, T]:
        found: dict[str, T] = {}
        for name, amount in by_model.items():
            named = [] if name == ALL_MODELS else match([name], models)
            unique = len(named) == 1 and named[0] not in by_model and named[0] not in found
            found[named[0] if unique else name] = amount
        return found

    def fitted(team: Team) -> Team:
        return replace(
            team,
            guarantee=team.guarantee and renamed(team.guarantee),
            limit=renamed(team.limit),
            lending_limit=renamed(team.lending_limit),
            weight=renamed(team.weight),
        )

    teams = {name: fitted(team) for name, team in policy.teams.items()}
    return replace(policy, teams=teams, team_defaults=fitted(policy.team_defaults))
