"""This module holds a team's fixed place in the policy's tree."""

from __future__ import annotations

from giveway._engine.base.limit import Limit
from giveway._policy.schema import Policy


class Team:
    """A Team is one node of the team tree, with its rules. What it uses is kept in TeamUsage."""

    def __init__(self, name: str, number: int, policy: Policy, parent: Team | None) -> None:
        self.name = name
        self.number = number
        """Teams are numbered from 0, for the index of victims."""
        self.rules = policy.team(name)
        """What the policy says of it."""
        self.guarantee = policy.guarantee(name) if name in policy.teams else {}
        """Its stated guarantee, or else the sum of its children's."""
        self.guarantee_by_model = policy.guarantee_by_model(name) if self.guarantee else {}
        self.parent = parent
        self.children: list[Team] = []
        self.ancestors: list[Team] = [self, *parent.ancestors] if parent else [self]
        """The team itself, then its parent, and so on up to the root."""
        self.root = self.ancestors[-1]
        self.depth = len(self.ancestors) - 1
        self.under_a_guarantee = any(team.guarantee for team in self.ancestors)
        own = (Limit(name, most),) if (most := self.rules.all_limits()) else ()
        self.limits: tuple[Limit, ...] = (*own, *parent.limits) if parent else own
        """Those of it and its ancestors, which its jobs count against."""
        if parent:
            parent.children.append(self)
