"""This module reads the policy file, and refuses one that is not valid.

Each section of the file has a table of its keys, which names the function that reads each value.
Checks that involve several keys come at the end.
"""

import gzip
import io
import itertools
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from giveway._model.resources import ALL_MODELS, LEVELS, WHOLE, Amounts
from giveway._policy.document import Readers, Value
from giveway._policy.schema import (
    DEFAULT_TIERS,
    Budget,
    FairShare,
    IdleRules,
    Kubernetes,
    Policy,
    Preemption,
    Retention,
    Team,
    Tier,
)
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.text import GZIP, decode_text
from giveway._protocol.units import parse_memory

T = TypeVar("T")

MAX_POLICY_BYTES = 4 << 20
MAX_TEAMS = 5_000
MAX_TIERS = 100
_MAX_TEAM_DEPTH = 32
_MAX_CURRENCY_LENGTH = 4
_MIN_WEIGHT = 1e-6
_DAY = 86400


def load_policy(path: Path) -> Policy:
    return parse_policy(decode_text(read_policy_bytes(path)), str(path))


def read_policy_bytes(path: Path) -> bytes:
    """Return the file's content, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_POLICY_BYTES + 1)
        if content.startswith(GZIP):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_POLICY_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path}: this gzip file is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name a policy file to read.") from None
    if len(content) > MAX_POLICY_BYTES:
        raise UserError(f"{path}: it is larger than 4 MiB. Is this the policy file?")
    return content


def parse_policy(text: str, source: str = "policy") -> Policy:
    """Return the policy in some YAML. Errors call the file `source`."""
    document = Value.parse(text, source)
    sections = document.fields(_POLICY_KEYS)
    team_defaults = sections.pop("team_defaults", {})
    teams = _apply_team_defaults(sections.pop("teams", {}), team_defaults)
    policy = Policy(teams=teams, team_defaults=Team(**team_defaults), **sections)
    _check_parents_exist(policy, document.get("teams"))
    _check_teams_form_a_tree(policy, document.get("teams"))
    _check_quotas(policy, document.get("teams"))
    _check_default_tier(policy, document)
    return policy


def _apply_team_defaults(
    stated: dict[str, dict[str, Any]], defaults: dict[str, Any]
) -> dict[str, Team]:
    # A default for reclaim_idle is not copied, since it would hide what a team's parent states.
    inherited = {key: value for key, value in defaults.items() if key != "reclaim_idle"}
    # Parents get no defaults: a default cap or limit would override what their children are given.
    parents = {fields.get("parent") for fields in stated.values()}
    teams = {}
    for name, fields in stated.items():
        teams[name] = Team(**fields) if name in parents else Team(**inherited | fields)
    return teams


# Readers of single values


def _gpus(value: Value) -> int:
    return round(value.number() * WHOLE)


def _by_model(value: Value, read: Callable[[Value], T]) -> dict[str, T]:
    """Read either one value for all GPUs, or a mapping with one for each model."""
    if not value.is_mapping:
        return {ALL_MODELS: read(value)}
    for model, amount in value.items():
        if model in (ALL_MODELS, "default"):
            amount.fail("give either one number for all GPUs, or a number for each model.")
    return {model: read(amount) for model, amount in value.items()}


def _quota(value: Value) -> Amounts:
    return _by_model(value, _gpus)


def _weight(value: Value) -> float:
    weight = value.number()
    if weight < _MIN_WEIGHT:
        value.fail("a weight must be above 0. To stop a team from borrowing, set its limit.")
    return weight


def _share(value: Value) -> int:
    share = _gpus(value)
    if not 0 < share < WHOLE:
        value.fail("a share of a card is from 0.001 to 0.999. Leave it out for whole cards.")
    return share


def _positive_duration(value: Value) -> float:
    seconds = value.duration()
    if not seconds:
        value.fail("this must be longer than 0. Leave it out to get the default.")
    return seconds


def _budget_amount(value: Value) -> float:
    amount = value.number()
    if not amount:
        value.fail("this must be above 0. To stop all borrowing, set a limit.")
    return amount


def _per_cent(value: Value) -> float:
    has_sign = isinstance(value.raw, str) and value.raw.endswith("%")
    number = value.with_raw(value.raw[:-1]).number() if has_sign else value.number()
    # Someone who writes 0.05 probably means 5%.
    may_be_a_fraction = number < 1 and not has_sign
    if may_be_a_fraction or not 0 < number <= 100:
        value.fail("this is in per cent, above 0 and up to 100. Write it like 5%.")
    return number


def _count(value: Value) -> int:
    count = value.integer()
    if count < 0:
        value.fail("this must be 0 or more.")
    return count


def _currency(value: Value) -> str:
    currency = value.name()
    if len(currency) > _MAX_CURRENCY_LENGTH:
        value.fail("write a symbol such as $, or a code such as EUR.")
    return currency


def _days(value: Value, minimum: int = 1) -> int:
    days, remainder = divmod(value.duration(), _DAY)
    if remainder or days < minimum:
        value.fail(f"this must be a whole number of days, at least {minimum}d. Write it like 90d.")
    return int(days)


def _mib(value: Value) -> int:
    try:
        mib = parse_memory(value.name())
    except ValueError:
        value.fail("this is a size. Write it like 512M or 2G.")
    if not mib:
        value.fail("this must be 1M or more.")
    return mib


# Readers of sections


def _section(struct: Callable[..., T], keys: Readers) -> Callable[[Value], T]:
    """Return a reader that makes a struct from a mapping with these keys."""
    return lambda value: struct(**value.fields(keys))


def _budget(value: Value) -> Budget:
    fields = value.fields(_BUDGET_KEYS) if value.is_mapping else {}
    if not fields:
        value.fail("write {gpu_hours: N} or {money: N}, for a month.")
    return Budget(**fields)


def _prices(value: Value) -> dict[str, float]:
    return {model: price.number() for model, price in value.items()}


def _limited_items(value: Value, limit: int) -> list[tuple[str, Value]]:
    if value.is_mapping and len(value.raw) > limit:
        value.fail(f"there are more than {limit:,}. Merge some.")
    return list(value.items())


def _teams(value: Value) -> dict[str, dict[str, Any]]:
    return {name: team.fields(_TEAM_KEYS) for name, team in _limited_items(value, MAX_TEAMS)}


def _tiers(value: Value) -> tuple[Tier, ...]:
    """Read the tiers. Naming only built-in ones adjusts them. Any other name replaces the list."""
    built_in = {tier.name: tier for tier in DEFAULT_TIERS}
    by_name = {}
    for name, settings in _limited_items(value, MAX_TIERS):
        tier = built_in.get(name, Tier(name))
        by_name[name] = replace(tier, **settings.fields(_TIER_KEYS))
    if by_name.keys() <= built_in.keys():
        by_name = built_in | by_name
    tiers = tuple(by_name.values())
    _check_tiers(tiers, value)
    return tiers


# The keys of each section

_BUDGET_KEYS: Readers = {"gpu_hours": _budget_amount, "money": _budget_amount}
_TEAM_DEFAULT_KEYS: Readers = {
    "limit": _quota,
    "weight": partial(_by_model, read=_weight),
    "protected": _gpus,
    "budget": _budget,
    "reclaim_idle": Value.flag,
}
_TEAM_KEYS: Readers = {
    "parent": Value.name,
    "guarantee": _quota,
    "lending_limit": _quota,
    "users": Value.names,
    "groups": Value.names,
    "namespaces": Value.names,
    **_TEAM_DEFAULT_KEYS,
}
_TIER_KEYS: Readers = {
    "protected": Value.flag,
    "teams": Value.names,
    "default_time_limit": _positive_duration,
    "max_time_limit": _positive_duration,
    "max_grace": Value.duration,
    "overrides_budgets": Value.flag,
    "priority_classes": Value.names,
    "min_priority": Value.integer,
    "share": _share,
    "reclaim_idle": Value.flag,
}
_PREEMPTION_KEYS: Readers = {
    "grace": Value.duration,
    "max_grace": Value.duration,
    "min_runtime": Value.duration,
    "patience": Value.duration,
    "max_overtake": Value.duration,
    "save_time": Value.duration,
    "restart_time": Value.duration,
    "consolidate": Value.flag,
}
_IDLE_KEYS: Readers = {
    "below": _per_cent,
    "after": _positive_duration,
    "warning": Value.duration,
    "longest_snooze": Value.duration,
    "only_when_waiting": Value.flag,
    "most_per_hour": _count,
    "reclaim_protected": Value.flag,
    "reclaim_serving": Value.flag,
}
_RETENTION_KEYS: Readers = {
    "output": _mib,
    "jobs": _days,
    "decisions": _days,
    "ledger": partial(_days, minimum=31),  # Budgets need the whole month.
}
_KUBERNETES_KEYS: Readers = {
    "gang_timeout": _positive_duration,
    "preempt_serving": Value.flag,
    "topology": _section(dict, dict.fromkeys(LEVELS, Value.name)),
}
_POLICY_KEYS: Readers = {
    "tiers": _tiers,
    "default_tier": Value.name,
    "teams": _teams,
    "team_defaults": _section(dict, _TEAM_DEFAULT_KEYS),
    "preemption": _section(Preemption, _PREEMPTION_KEYS),
    "fair_share": _section(FairShare, {"half_life": _positive_duration}),
    "kubernetes": _section(Kubernetes, _KUBERNETES_KEYS),
    "idle": _section(IdleRules, _IDLE_KEYS),
    "retention": _section(Retention, _RETENTION_KEYS),
    "prices": _prices,
    "currency": _currency,
}


# Checks across keys. Each takes the part of the document that an error should point into.


def _check_tiers(tiers: tuple[Tier, ...], section: Value) -> None:
    for above, tier in itertools.pairwise(tiers):
        if tier.protected and not above.protected:
            section.get(tier.name).fail(
                f"a protected tier cannot rank below the unprotected '{above.name}'. "
                "List tiers from the highest to the lowest."
            )
    for tier in tiers:
        if tier.overrides_budgets and not tier.protected:
            problem = "only a protected tier may override disruption budgets. Remove the key."
            section.get(tier.name).fail(problem)
        if tier.max_time_limit and (tier.default_time_limit or 0) > tier.max_time_limit:
            section.get(tier.name).fail("default_time_limit is above max_time_limit. Lower it.")


def _check_parents_exist(policy: Policy, teams: Value) -> None:
    for name, team in policy.teams.items():
        if team.parent is not None and team.parent not in policy.teams:
            suggestion = suggest(team.parent, [other for other in policy.teams if other != name])
            teams.get(name).get("parent").fail(f"there is no team '{team.parent}'. {suggestion}")


def _check_teams_form_a_tree(policy: Policy, teams: Value) -> None:
    for name, team in policy.teams.items():
        chain = [name]
        parent = team.parent
        while parent is not None:
            if parent in chain:
                cycle = " -> ".join([*chain, parent])
                teams.get(name).get("parent").fail(f"{cycle} is a cycle. Remove one parent.")
            chain.append(parent)
            if len(chain) > _MAX_TEAM_DEPTH:
                teams.get(name).fail(f"teams nest more than {_MAX_TEAM_DEPTH} deep. Flatten them.")
            parent = policy.teams[parent].parent


def _check_quotas(policy: Policy, teams: Value) -> None:
    for name, team in policy.teams.items():
        guarantee = team.guarantee or {}
        for model, limit in team.limit.items():
            guaranteed = sum(guarantee.values()) if model == ALL_MODELS else guarantee.get(model, 0)
            if guaranteed > limit:
                teams.get(name).get("limit").fail(
                    f"the limit of {limit / WHOLE:g} is below the guarantee of "
                    f"{guaranteed / WHOLE:g}. Raise the team's limit or lower its guarantee."
                )
        models_lent = team.lending_limit.keys() - {ALL_MODELS}
        if models_lent and models_lent - policy.guarantee(name).keys():
            teams.get(name).get("lending_limit").fail(
                "this names a model that the guarantee does not. State both for the same models."
            )


def _check_default_tier(policy: Policy, document: Value) -> None:
    if policy.tier(policy.default_tier):
        return
    names = [tier.name for tier in policy.tiers]
    stated = document.get("default_tier")
    if stated.raw is not None:
        stated.fail(f"there is no tier '{policy.default_tier}'. {suggest(stated.name(), names)}")
    document.get("tiers").fail(
        f"these tiers ({', '.join(names)}) replace critical, standard and experiment. "
        "Correct a misspelt name, or set default_tier to the tier of jobs that name none."
    )
