"""This module works out what sacctmgr has to set: the QOS, the accounts and the users' limits."""

import math
from typing import NamedTuple

from giveway._model.resources import ALL_MODELS, WHOLE, Amounts
from giveway._policy import slurm
from giveway._policy.schema import DAY, Limited, Policy, Tier, User
from giveway._policy.slurm import slurm_name
from giveway._protocol.units import count_of
from giveway.whatif._export.differences import Differences
from giveway.whatif._export.names import gpu_type

NO_LIMIT = "-1"
GPU = "gres/gpu"
_SCALES = (1, 10, 100, 1000, 10_000)
_MAX_SHARE = 1_000_000_000

Settings = dict[str, str]
"""These are the KEY=VALUE words of a command."""


class Qos(NamedTuple):
    """This is a tier, as Slurm has it."""

    name: str
    settings: Settings


class Account(NamedTuple):
    """This is a team, as Slurm has it."""

    name: str
    parent: str | None
    share: int
    limits: str
    """Its GrpTRES."""
    allowed_qos: list[str]
    denied_qos: list[str]
    default_qos: str | None
    users: list[str]
    groups: list[str]


def qos_of(policy: Policy, differences: Differences) -> list[Qos]:
    """Return each tier's QOS, the lowest first, since a QOS can only name those that exist."""
    _list_how_preemption_differs(policy, differences)
    return [_qos_of(policy, tier, differences) for tier in reversed(policy.tiers)]


def _qos_of(policy: Policy, tier: Tier, differences: Differences) -> Qos:
    cap = slurm.protected_cap(policy, tier)
    if tier.protected:
        _list_how_caps_differ(policy, tier, cap, differences)
    max_wall = NO_LIMIT
    if tier.max_time_limit:
        key = f"tiers.{tier.name}.max_time_limit"
        max_wall = in_whole_minutes(tier.max_time_limit, key, differences)
    settings = {
        "Description": slurm.PROTECTED_TIER if tier.protected else slurm.TIER,
        "Priority": str(slurm.qos_priority(policy, tier)),
        "Preempt": ",".join(slurm_name(lower.name) for lower in slurm.preempted_by(policy, tier)),
        "PreemptMode": "requeue" if policy.preemption.enabled else "cluster",
        "GraceTime": str(math.ceil(policy.preemption.grace)),
        "PreemptExemptTime": show_time_span(math.ceil(slurm.exempt_time(policy))),
        "MaxWall": max_wall,
        "MaxTRESPerAccount": f"{GPU}={NO_LIMIT if cap is None else cap // WHOLE}",
        # Without this, a job that asks for more than a limit would wait for ever.
        "Flags+": "DenyOnLimit",
    }
    return Qos(slurm_name(tier.name), settings)


def in_whole_minutes(seconds: float, key: str, differences: Differences) -> str:
    if seconds % 60:
        differences.approximate(key, "It is rounded up to whole minutes.")
    return show_time_span(math.ceil(seconds / 60) * 60)


def show_time_span(seconds: int) -> str:
    days, left = divmod(seconds, DAY)
    clock = f"{left // 3600:02}:{left // 60 % 60:02}:{left % 60:02}"
    return f"{days}-{clock}" if days else clock


def _list_how_preemption_differs(policy: Policy, differences: Differences) -> None:
    rules = policy.preemption
    for key in ("grace", "min_runtime"):
        if getattr(rules, key) % 1:
            differences.approximate(f"preemption.{key}", "It is rounded up to whole seconds.")
    if slurm.exempt_time(policy) != rules.min_runtime:
        differences.lose(
            "preemption.min_runtime",
            "Slurm would make protected jobs wait for it too, so a new run is not safe.",
        )


def _list_how_caps_differ(
    policy: Policy, tier: Tier, cap: int | None, differences: Differences
) -> None:
    shared = "none" if cap is None else count_of(cap // WHOLE, "GPU")
    reason = (
        f"The QOS {slurm_name(tier.name)} has one cap for all accounts: {shared}. It covers no "
        "other QOS and no sub-account. A job past it waits, and does not run unprotected."
    )
    closed = "The team may not use a protected QOS, since Slurm cannot run its jobs unprotected."
    for name, team in policy.teams.items():
        if team.protected is not None:
            differences.approximate(f"teams.{name}.protected", reason if team.protected else closed)
        elif cap is not None and slurm.may_use_qos(policy, name, tier):
            differences.approximate(f"teams.{name}.protected", reason)
    for_others = policy.team_defaults.protected
    if for_others is not None or (cap is not None and tier.teams is None):
        differences.approximate("team_defaults.protected", closed if for_others == 0 else reason)


def accounts_of(policy: Policy, differences: Differences) -> list[Account]:
    """Return each team's account, in the policy's order."""
    _list_what_other_teams_lack(policy, differences)
    shares = _shares(policy, differences)
    accounts = []
    for name, team in policy.teams.items():
        if team.groups:
            differences.approximate(
                f"teams.{name}.groups",
                "The script adds the groups' members as they are when it runs. "
                "Run it again when people join.",
            )
        allowed = qos_open_to(policy, name)
        every_qos = [slurm_name(tier.name) for tier in policy.tiers]
        account = Account(
            name=slurm_name(name),
            parent=team.parent and slurm_name(team.parent),
            share=shares[name],
            limits=show_tres(_limits_of(team, f"teams.{name}", differences)),
            allowed_qos=allowed,
            denied_qos=[qos for qos in every_qos if qos not in allowed],
            default_qos=_default_qos(policy, name, allowed, differences),
            users=list(team.users),
            groups=list(team.groups),
        )
        accounts.append(account)
    return accounts


def qos_open_to(policy: Policy, team: str) -> list[str]:
    tiers = (tier for tier in policy.tiers if slurm.may_use_qos(policy, team, tier))
    return [slurm_name(tier.name) for tier in tiers]


def _default_qos(
    policy: Policy, team: str, allowed: list[str], differences: Differences
) -> str | None:
    every_qos = [slurm_name(tier.name) for tier in policy.tiers]
    wanted = slurm_name(policy.default_tier)
    if wanted in allowed:
        return wanted
    lower = (qos for qos in every_qos[every_qos.index(wanted) :] if qos in allowed)
    default = next(lower, allowed[-1] if allowed else None)
    instead = f"the QOS {default}" if default else "whatever QOS its account inherits"
    differences.approximate(
        "default_tier", f"The team {team} may not use it, so its jobs get {instead}."
    )
    return default


def _list_what_other_teams_lack(policy: Policy, differences: Differences) -> None:
    reason = "It reaches only the accounts of teams that the policy names."
    if not policy.teams:
        differences.lose("default_tier", reason)
    for key in ("limit", "cpu_limit", "memory_limit", "mig_limit", "weight"):
        if getattr(policy.team_defaults, key):
            differences.approximate(f"team_defaults.{key}", reason)


def _shares(policy: Policy, differences: Differences) -> dict[str, int]:
    """Return whole numbers that are in the proportions of the teams' weights."""
    weights = {name: slurm.share_weight(team) for name, team in policy.teams.items()}

    def makes_all_whole(scale: int) -> bool:
        return all(math.isclose(w * scale, round(w * scale)) for w in weights.values())

    scale = next(filter(makes_all_whole, _SCALES), _SCALES[-1])
    shares = {}
    for name, weight in weights.items():
        shares[name] = min(max(1, round(weight * scale)), _MAX_SHARE)
        key = f"teams.{name}.weight"
        if policy.teams[name].weight.keys() - {ALL_MODELS}:
            differences.approximate(key, "Slurm has one share for all models, so it is their mean.")
        if shares[name] != weight:
            why = f"A share is a whole number up to {_MAX_SHARE:,}: the weight times {scale}."
            differences.approximate(key, why)
    return shares


def user_limits_of(
    policy: Policy, differences: Differences
) -> tuple[Settings, dict[str, Settings]]:
    """Return the limits of everyone in a team's account, and the exceptions by user."""
    for_all = _limits_of(policy.user_defaults, "user_defaults", differences)
    by_user = {}
    for name, user in policy.users.items():
        # An exception by model takes the place of a default for all models, and the reverse.
        limits = dict.fromkeys(for_all, -1) | _limits_of(user, f"users.{name}", differences)
        if settings := _user_settings(user, limits, f"users.{name}", differences):
            by_user[name] = settings
    return _user_settings(policy.user_defaults, for_all, "user_defaults", differences), by_user


def _user_settings(
    user: User, limits: dict[str, int], place: str, differences: Differences
) -> Settings:
    for key in user.__struct_fields__:
        if getattr(user, key) not in (None, {}):
            differences.approximate(
                f"{place}.{key}",
                "It holds in each of a user's accounts by itself, and only for those who are in "
                "an account when the script runs.",
            )
    settings = {"GrpTRES": show_tres(limits)} if limits else {}
    return settings | ({} if user.job_limit is None else {"GrpJobs": str(user.job_limit)})


def _limits_of(holder: Limited, place: str, differences: Differences) -> dict[str, int]:
    limits = gpu_tres(holder.limit, f"{place}.limit", differences)
    if holder.limit.keys() - {ALL_MODELS}:
        differences.approximate(
            f"{place}.limit", "Slurm holds a job to a model's limit only if it asks for that model."
        )
    if holder.cpu_limit is not None:
        limits["cpu"] = _whole(holder.cpu_limit, f"{place}.cpu_limit", differences)
    if holder.memory_limit is not None:
        limits["mem"] = holder.memory_limit
    for profile, slices in holder.mig_limit.items():
        limits[f"{GPU}:{profile}"] = slices
        differences.approximate(
            f"{place}.mig_limit",
            "The profile has to be the slices' type in gres.conf. Against any limit on all GPUs, "
            "Slurm counts a slice as a whole one.",
        )
    return limits


def gpu_tres(amounts: Amounts, key: str, differences: Differences) -> dict[str, int]:
    """Return whole GPUs by the name of their trackable resource, as in gres/gpu:a100."""
    tres = {}
    for model, amount in amounts.items():
        resource = GPU
        if model != ALL_MODELS:
            resource += f":{gpu_type(model)}"
            if gpu_type(model) != model:
                differences.approximate(key, f"The model {model} is taken to be {resource}.")
        tres[resource] = _whole(amount, key, differences)
    return tres


def _whole(thousandths: int, key: str, differences: Differences) -> int:
    if thousandths % WHOLE:
        differences.approximate(key, "It is rounded down to a whole number.")
    return thousandths // WHOLE


def show_tres(amounts: dict[str, int]) -> str:
    return ",".join(f"{resource}={amount}" for resource, amount in amounts.items())
