"""This module says what becomes of each key of a policy on Slurm, and lists what is not the same.

A key is written with `*` for a name, as in `teams.*.limit`. Every key is in one of the three tables
here, so a new key of the policy needs a line in one of them.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from giveway._policy.schema import Policy, Tier


class Kind(StrEnum):
    """This says how a key fares on Slurm, if it does not mean the same there."""

    LOST = "not-expressed"
    APPROXIMATE = "approximated"
    SERVED = "kept-by-serve"


class Difference(NamedTuple):
    """This is one way in which Slurm will not do as the policy says."""

    kind: Kind
    keys: list[str]
    """The keys that it is about, as in `teams.fraud.guarantee`."""
    reason: str


class Differences:
    """This collects differences. Keys that have the same reason share one."""

    def __init__(self) -> None:
        self._keys: dict[tuple[Kind, str], dict[str, None]] = {}

    def add(self, kind: Kind, key: str, reason: str) -> None:
        self._keys.setdefault((kind, reason), {})[key] = None

    def lose(self, key: str, reason: str) -> None:
        self.add(Kind.LOST, key, reason)

    def approximate(self, key: str, reason: str) -> None:
        self.add(Kind.APPROXIMATE, key, reason)

    def listed(self) -> list[Difference]:
        found = (Difference(kind, list(keys), why) for (kind, why), keys in self._keys.items())
        return sorted(found, key=lambda difference: list(Kind).index(difference.kind))


def _under(sections: str, keys: str) -> list[str]:
    return [f"{section}.{key}" for section in sections.split() for key in keys.split()]


_TEAMS = "teams.* team_defaults"
_LIMITS = "limit cpu_limit memory_limit mig_limit"

EXPORTED = [
    "default_tier",
    *_under("tiers.*", "protected teams max_time_limit"),
    *_under("teams.*", "parent users groups"),
    *_under(_TEAMS, f"{_LIMITS} weight protected"),
    *_under("users.* user_defaults", f"{_LIMITS} job_limit"),
    *_under("reservations.*", "team gpus nodes start duration repeat until time_zone"),
    *_under("preemption", "enabled grace min_runtime"),
    "fair_share.half_life",
]
"""These become settings. The module that writes one says where it can only come near."""

SERVED = {
    "Slurm does not watch for idle GPUs.": [
        *_under(f"tiers.* {_TEAMS}", "reclaim_idle"),
        *_under("idle", "below after warning longest_snooze only_when_waiting most_per_hour"),
        *_under("idle", "reclaim_protected reclaim_serving requeues"),
    ],
    "A team past its budget is warned, and Slurm still starts its jobs.": _under(_TEAMS, "budget"),
    "They are for the ledger and its reports.": [
        "prices",
        "currency",
        *_under("retention", "decisions ledger"),
    ],
    "Jobs of those QOS or partitions are reported under the tier, and keep their own priority.": [
        "tiers.*.priority_classes"
    ],
}
"""These have no setting, and `giveway serve --slurm` acts on them. They are listed by reason."""

LOST = {
    "Slurm has no guarantees: a team cannot take GPUs back from a job of the same tier.": [
        *_under("teams.*", "guarantee lending_limit"),
        "preemption.guarantee_order",
    ],
    "A QOS has no default time limit. A job gets its partition's DefaultTime, or the maximum.": [
        "tiers.*.default_time_limit"
    ],
    "Every victim gets the GraceTime of its own QOS, whoever preempts it and whatever it asks.": [
        "tiers.*.max_grace",
        *_under("preemption", "max_grace skip_unused_grace"),
    ],
    "Slurm preempts at once, and does not know what a job has saved or would lose.": _under(
        "preemption", "victims patience victim_order save_time restart_time"
    ),
    "Slurm's backfill goes by time limits, and never preempts a job for its equal.": [
        *_under("preemption", "head_start overdue max_overtake"),
        "fair_share.over_time",
    ],
    "Slurm does not move jobs to bring free GPUs together.": ["preemption.consolidate"],
    "A QOS cannot give jobs a part of a GPU by default.": ["tiers.*.share"],
    "Slurm's coordinators and operators can also change limits and users, so none is made.": [
        "admins",
        "admin_groups",
        *_under("teams.*", "admins admin_groups"),
    ],
    "Slurm reserves no cards by number, so the reservation is not made.": ["reservations.*.cards"],
    "Reserved GPUs that the team leaves unused stay idle.": ["reservations.*.lend"],
    "Slurm keeps off every job whose time limit overlaps, from the moment that it is made.": [
        "reservations.*.lead_time"
    ],
    "Users see only the reservation's name.": ["reservations.*.reason"],
    "Slurm does not change MIG layouts.": _under(
        "mig", "automatic nodes cards after keep_for preempt at_once timeout config_delay"
    ),
    "It is for Kubernetes.": [
        *_under("tiers.*", "serve_past_cap overrides_budgets min_priority"),
        *_under("teams.*", "namespaces queues"),
        *_under("kubernetes", "device_timeout gang_timeout preempt_serving require_requests"),
        *_under("kubernetes", "spread_replicas topology vacate_cordoned"),
    ],
    "It is for one machine. In Slurm, cgroup.conf does that.": ["enforce_limits"],
    "It is for one machine.": [
        *_under("outside", "ignore_below compute_only"),
        *_under("retention", "output jobs"),
    ],
}
"""Slurm cannot express these. They are listed by reason."""

# These are rules that Giveway follows by default, so they are listed even if the file omits them.
_RULES_OF_PREEMPTION = _under("preemption", "max_grace patience head_start consolidate")
_RULES = ["preemption.max_overtake", "fair_share.over_time"]


def list_keys_with_no_setting(policy: Policy, differences: Differences) -> None:
    fates = {
        key: (kind, reason)
        for kind, table in ((Kind.LOST, LOST), (Kind.SERVED, SERVED))
        for reason, keys in table.items()
        for key in keys
    }
    for pattern, key in keys_in_force(policy):
        if pattern not in EXPORTED:
            kind, reason = fates[pattern]
            differences.add(kind, key, reason)


def keys_in_force(policy: Policy) -> Iterator[tuple[str, str]]:
    """Yield each key that changes a default or is a rule anyway: with `*`, and with its name."""
    rules = _RULES + (_RULES_OF_PREEMPTION if policy.preemption.enabled else [])
    for pattern, key, value, default in values_of(policy):
        if pattern == "reservations.*.lend":
            continue  # Its default is what Slurm cannot do, so `reservations` lists it.
        if value != default or (pattern in rules and value not in (False, 0)):
            yield pattern, key


def values_of(policy: Policy) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield each key with `*` and with its name, its value and its default."""
    defaults = Policy()
    for key in policy.__struct_fields__:
        value = getattr(policy, key)
        if key == "tiers":
            value = {tier.name: tier for tier in value}
        if key in ("tiers", "teams", "users", "reservations"):
            for name, section in value.items():
                yield from _values_of_section(f"{key}.*", f"{key}.{name}", section)
        elif isinstance(value, Struct):
            yield from _values_of_section(key, key, value)
        else:
            yield key, key, value, getattr(defaults, key)


def _values_of_section(
    pattern: str, place: str, section: Any
) -> Iterator[tuple[str, str, Any, Any]]:
    required: dict[str, Any] = {"name": section.name} if isinstance(section, Tier) else {}
    if hasattr(section, "start"):
        required = {"start": None, "on_trace_clock": section.on_trace_clock}
    defaults = type(section)(**required)
    for key in section.__struct_fields__:
        yield f"{pattern}.{key}", f"{place}.{key}", getattr(section, key), getattr(defaults, key)
