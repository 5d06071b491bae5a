"""This module finds the users and groups that a policy names, and that this machine lacks."""

import grp
import pwd
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from giveway._policy.schema import Policy

_MAX_MISSING = 20


class Member(NamedTuple):
    """This is a user or a group that the policy lists."""

    listed_in: str
    kind: str
    name: str

    def exists(self) -> bool:
        try:
            (pwd.getpwnam if self.kind == "user" else grp.getgrnam)(self.name)
        except (KeyError, ValueError):
            return self.kind == "user" and _is_nameless_uid(self.name)
        return True


def missing_members(policy: Policy) -> list[Member]:
    """Return the first few members that do not exist here."""
    return list(islice((each for each in _members(policy) if not each.exists()), _MAX_MISSING))


def describe_missing(members: Iterable[Member]) -> list[str]:
    """Return one warning that names all of the members, or none if there are none."""
    listed = ", ".join(f"{each.kind} '{each.name}' ({each.listed_in})" for each in members)
    return [f"the policy names accounts that this machine lacks: {listed}."] if listed else []


def _members(policy: Policy) -> Iterator[Member]:
    for name, team in policy.teams.items():
        yield from _listed(f"team {name}", team.users, team.groups)
        yield from _listed(f"admins of team {name}", team.admins, team.admin_groups)
    yield from _listed("admins", policy.admins, policy.admin_groups)
    yield from _listed("users", policy.users, ())


def _listed(place: str, users: Iterable[str], groups: Iterable[str]) -> Iterator[Member]:
    yield from (Member(place, "user", user) for user in users)
    yield from (Member(place, "group", group) for group in groups)


def _is_nameless_uid(name: str) -> bool:
    """A user who is not in the password database goes by their number."""
    if not name.isdecimal():
        return False
    try:
        pwd.getpwuid(int(name))
    except (KeyError, ValueError):
        return True
    return False
