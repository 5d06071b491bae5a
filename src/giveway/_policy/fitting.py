"""This module matches the GPU models that a policy names to those of a fleet.

A policy may say H100 where the nodes say NVIDIA H100 80GB HBM3.
"""

from collections.abc import Callable, Collection
from typing import TypeVar

from msgspec.structs import replace

from giveway._model.gpu_models import models_named
from giveway._model.resources import ALL_MODELS
from giveway._policy.schema import Policy, Team, User

T = TypeVar("T")

_Matcher = Callable[[Collection[str], Collection[str]], list[str]]
"""It is given some names and the fleet's models, and returns the models that the names match."""


def with_full_model_names(
    policy: Policy, models: Collection[str], match: _Matcher = models_named
) -> Policy:
    """Return the policy with each short name replaced by the model, if it matches only one."""

    def rename(by_name: dict[str, T]) -> dict[str, T]:
        renamed: dict[str, T] = {}
        for name, amount in by_name.items():
            matches = [] if name == ALL_MODELS else match([name], models)
            # A model that already has an amount of its own keeps it.
            if len(matches) == 1 and matches[0] not in by_name and matches[0] not in renamed:
                renamed[matches[0]] = amount
            else:
                renamed[name] = amount
        return renamed

    def rename_in_team(team: Team) -> Team:
        return replace(
            team,
            guarantee=None if team.guarantee is None else rename(team.guarantee),
            limit=rename(team.limit),
            lending_limit=rename(team.lending_limit),
            weight=rename(team.weight),
        )

    def rename_in_user(user: User) -> User:
        return replace(user, limit=rename(user.limit))

    users = {name: rename_in_user(user) for name, user in policy.users.items()}
    teams = {name: rename_in_team(team) for name, team in policy.teams.items()}
    return replace(
        policy,
        teams=teams,
        team_defaults=rename_in_team(policy.team_defaults),
        users=users,
        user_defaults=rename_in_user(policy.user_defaults),
    )
