"""The leader publishes the part of its policy that gives a pod its team, tier and time limit.

With that a command can judge a job that has no pod, by the scheduler's own functions.
"""

import msgspec
from msgspec import Struct

from giveway._policy.schema import Policy, Team, Tier

ADMISSION_RULES = "admission.json"
"""This is its key in the status ConfigMap."""

_MAX_BYTES = 100_000


class _TierRules(Struct, omit_defaults=True):
    """These are the fields of a Tier that say who may use it, and for how long."""

    name: str
    teams: tuple[str, ...] | None = None
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    priority_classes: tuple[str, ...] = ()


class _TeamRules(Struct, omit_defaults=True):
    """These are the fields of a Team that say which pods are its own."""

    parent: str | None = None
    namespaces: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()


class _Rules(Struct):
    """Other versions read this, so its fields are never renamed, and only added with defaults."""

    tiers: tuple[_TierRules, ...]
    default_tier: str
    teams: dict[str, _TeamRules]


def encode_rules(policy: Policy) -> str:
    """Return no text for a policy that would crowd the status out of their ConfigMap."""
    encoded = msgspec.json.encode(msgspec.convert(policy, _Rules, from_attributes=True))
    return encoded.decode() if len(encoded) <= _MAX_BYTES else ""


def decode_rules(text: str) -> Policy | None:
    """Return a policy that has those rules, and is good for nothing else."""
    if not text:
        return None
    rules = msgspec.json.decode(text, type=_Rules)
    fields = msgspec.structs.asdict
    return Policy(
        tiers=tuple(Tier(**fields(tier)) for tier in rules.tiers),
        default_tier=rules.default_tier,
        teams={name: Team(**fields(team)) for name, team in rules.teams.items()},
    )
