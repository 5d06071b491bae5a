"""This module refuses the names in a policy that Slurm would read as something else.

Quoting for the shell is not enough. sacctmgr splits a name at commas, strips its quotes, lowers its
case, and takes a leading sign to mean adding or removing.
"""

import re
from collections.abc import Iterable

from giveway._policy.schema import Policy
from giveway._policy.slurm import DEFAULT_QOS, ROOT_ACCOUNT, slurm_name
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted

_MAX_KEY_LENGTH = 42
"""Slurm's database tells QOS, accounts and users apart by so many characters."""
_FORBIDDEN = re.compile(r"^[.@-]|[^A-Za-z0-9_.@-]")
_FORBIDDEN_IN_GROUP = re.compile(r"^-|[^\w .@\\-]")
_FORBIDDEN_IN_TYPE = re.compile(r"[^a-z0-9_.+-]")
_RENAME = "Use letters, digits, '_', '.' and '-', and begin with a letter."


def check_names(policy: Policy) -> None:
    """Raise UserError for the first name that cannot be exported."""
    teams = policy.teams.values()
    _check_keys("tier", (tier.name for tier in policy.tiers))
    _check_keys("team", policy.teams)
    _check_keys("user", [*policy.users, *(user for team in teams for user in team.users)])
    for tier in policy.tiers:
        if slurm_name(tier.name) == DEFAULT_QOS:
            raise UserError(
                f"the tier {quoted(tier.name)} would change Slurm's built-in QOS, which every "
                f"account has. Rename it, and give it priority_classes: [{DEFAULT_QOS}]."
            )
        if tier.name.isdecimal():
            raise UserError(f"Slurm would take the tier {tier.name} for a QOS's id. {_RENAME}")
    for name, team in policy.teams.items():
        if slurm_name(name) == ROOT_ACCOUNT:
            raise UserError(f"the team {quoted(name)} would be Slurm's top account. Rename it.")
        for group in team.groups:
            _check_characters("group", group, _FORBIDDEN_IN_GROUP)
    for name, entry in policy.reservations.items():
        _check_characters("reservation", name, _FORBIDDEN)
        for node in entry.nodes:
            _check_characters("node", node, _FORBIDDEN)
            if node.upper() == "ALL":
                raise UserError(
                    f"Slurm would take the node {quoted(node)} for every node. "
                    f"If that is meant, leave out the nodes of the reservation {name}."
                )


def gpu_type(model: str) -> str:
    """Return a GPU model as Slurm's AutoDetect spells it, as in nvidia_h100_80gb_hbm3."""
    spelt = model.lower().replace(" ", "_")
    if _FORBIDDEN_IN_TYPE.search(spelt):
        raise UserError(
            f"the GPU model {quoted(model)} cannot be a type of GPU in Slurm. "
            "Write it as this shows it: sinfo -o %G"
        )
    return spelt


def _check_keys(kind: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        _check_characters(kind, name, _FORBIDDEN)
        if len(name) > _MAX_KEY_LENGTH:
            raise UserError(
                f"the {kind} {quoted(name)} has a longer name than the {_MAX_KEY_LENGTH} "
                "characters by which Slurm tells names apart. Shorten it."
            )
        if (other := seen.setdefault(slurm_name(name), name)) != name:
            raise UserError(
                f"the {kind}s {quoted(other)} and {quoted(name)} would be one in Slurm, "
                "which ignores case. Rename one."
            )


def _check_characters(kind: str, name: str, forbidden: re.Pattern[str]) -> None:
    if found := forbidden.search(name):
        raise UserError(
            f"the {kind} {quoted(name)} has a {found[0]!r}, which Slurm may misread. {_RENAME}"
        )
