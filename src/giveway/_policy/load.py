"""Reading the policy file."""

import gzip
import io
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from giveway._model.resources import ALL_MODELS, LEVELS, WHOLE, Amounts
from giveway._policy.document import Value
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
MAX_TEAMS, MAX_TIERS = 5_000, 100
_DEEPEST_TREE = 32


def read_policy_bytes(path: Path) -> bytes:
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
        raise UserError(f"{path}: larger than 4 MiB. Is this the policy file?")
    return content


def load_policy(path: Path) -> Policy:
    return parse_policy(decode_text(read_policy_bytes(path)), str(path))


def parse_policy(text: str, source: str = "policy") -> Policy:
    document = Value.parse(text, source)
    found = document.fields(
        {
            "tiers": _tiers,
            "default_tier": Value.name,
            "teams": _teams,
            "team_defaults": lambda value: value.fields(_TEAM_DEFAULTS),
            "preemption": _preemption,
            "fair_share": lambda value: FairShare(**value.fields({"half_life": _span})),
            "kubernetes": lambda value: Kubernetes(**value.fields(_KUBERNETES)),
            "idle": lambda value: IdleRules(**value.fields(_IDLE)),
            "retention": lambda value: Retention(**value.fields(_RETENTION)),
            "prices": _prices,
            "currency": _currency,
        }
    )
    defaults = found.pop("team_defaults", {})
    stated = found.pop("teams", {})
    # Left in, this default would hide what a team's parent states.
    inherited = {key: value for key, value in defaults.items() if key != "reclaim_idle"}
    # A default cap or limit on a parent would silently override what its children are granted.
    parents = {team.get("parent") for team in stated.values()}
    teams = {
        name: Team(**(team if name in parents else inherited | team))
        for name, team in stated.items()
    }
    policy = Policy(teams=teams, team_defaults=Team(**defaults), **found)
    _check_tree(policy, document.get("teams"))
    _check_quotas(policy, document.get("teams"))
    _check_default_tier(policy, document)
    return policy


def _by_model(value: Value, read: Callable[[Value], T]) -> dict[str, T]:
    if not value.is_mapping:
        return {ALL_MODELS: read(value)}
    for model, amount in value.items():
        if model in (ALL_MODELS, "default"):
            amount.fail("give either one number for all GPUs, or a number for each model.")
    return {model: read(amount) for model, amount in value.items()}


def _gpus(value: Value) -> int:
    return round(value.number() * WHOLE)


def _quota(value: Value) -> Amounts:
    return _by_model(value, _gpus)


def _weight(value: Value) -> float:
    if value.number() < 1e-6:
        value.fail("a weight must be above 0. To stop a team from borrowing, set its limit.")
    return value.number()


def _share(value: Value) -> int:
    if not 0 < _gpus(value) < WHOLE:
        value.fail("a share of a card is from 0.001 to 0.999. Leave it out for whole cards.")
    return _gpus(value)


def _span(value: Value) -> float:
    return value.duration() or value.fail("this must be longer than 0. Leave it out for no value.")


def _above_zero(value: Value) -> float:
    return value.number() or value.fail("this must be above 0. To stop all borrowing, set a limit.")


def _budget(value: Value) -> Budget:
    stated = (
        value.fields(dict.fromkeys(Budget.__struct_fields__, _above_zero))
        if value.is_mapping
        else {}
    )
    return (
        Budget(**stated)
        if stated
        else value.fail("write {gpu_hours: N} or {money: N}, for a month.")
    )


def _per_cent(value: Value) -> float:
    bare = value.raw.removesuffix("%") if isinstance(value.raw, str) else value.raw
    number = Value(bare, value.source, value.line, value.path).number()
    if number > 100 or (number < 1 and bare == value.raw) or not number:
        value.fail("this is in per cent, above 0 and up to 100. Write it like 5%.")
    return number


def _count(value: Value) -> int:
    return value.integer() if value.integer() >= 0 else value.fail("this must be 0 or more.")


def _currency(value: Value) -> str:
    return (
        value.name() if len(value.name()) <= 4 else value.fail("write a sign, or a code as in EUR.")
    )


def _days(value: Value, least: int = 1) -> int:
    days, rest = divmod(value.duration(), 86400)
    if rest or days < least:
        value.fail(f"this is in whole days, from {least}d. Write it like 90d.")
    return int(days)


def _size(value: Value) -> int:
    try:
        return parse_memory(value.name()) or value.fail("this must be 1M or more.")
    except ValueError:
        value.fail("this is a size. Write it like 512M or 2G.")


_TEAM_DEFAULTS: dict[str, Callable[[Value], Any]] = {
    "limit": _quota,
    "weight": lambda value: _by_model(value, _weight),
    "protected": _gpus,
    "budget": _budget,
    "reclaim_idle": Value.flag,
}
_TEAM = {
    "parent": Value.name,
    "guarantee": _quota,
    "lending_limit": _quota,
    "users": Value.names,
    "groups": Value.names,
    "namespaces": Value.names,
    **_TEAM_DEFAULTS,
}
_TIER: dict[str, Callable[[Value], Any]] = {
    "protected": Value.flag,
    "teams": Value.names,
    "default_time_limit": _span,
    "max_time_limit": _span,
    "max_grace": Value.duration,
    "overrides_budgets": Value.flag,
    "priority_classes": Value.names,
    "min_priority": Value.integer,
    "share": _share,
    "reclaim_idle": Value.flag,
}
_IDLE: dict[str, Callable[[Value], Any]] = {
    "below": _per_cent,
    "after": _span,
    "warning": Value.duration,
    "longest_snooze": Value.duration,
    "only_when_waiting": Value.flag,
    "most_per_hour": _count,
    "reclaim_protected": Value.flag,
    "reclaim_serving": Value.flag,
}
_RETENTION: dict[str, Callable[[Value], Any]] = {
    "output": _size,
    "jobs": _days,
    "decisions": _days,
    "ledger": lambda value: _days(value, least=31),  # Budgets need the whole month.
}
_KUBERNETES: dict[str, Callable[[Value], Any]] = {
    "gang_timeout": _span,
    "preempt_serving": Value.flag,
    "topology": lambda value: value.fields(dict.fromkeys(LEVELS, Value.name)),
}


def _preemption(value: Value) -> Preemption:
    spans: dict[str, Callable[[Value], Any]] = dict.fromkeys(
        Preemption.__struct_fields__, Value.duration
    )
    return Preemption(**value.fields(spans | {"consolidate": Value.flag}))


def _prices(value: Value) -> dict[str, float]:
    return {model: price.number() for model, price in value.items()}


def _at_most(most: int, value: Value) -> list[tuple[str, Value]]:
    if value.is_mapping and len(value.raw) > most:
        value.fail(f"there are more than {most:,}. Join some.")
    return list(value.items())


def _teams(value: Value) -> dict[str, dict[str, Any]]:
    return {name: team.fields(_TEAM) for name, team in _at_most(MAX_TEAMS, value)}


def _tiers(value: Value) -> tuple[Tier, ...]:
    """Naming only built-in tiers adjusts them. Any other name makes the list the whole list."""
    built_in = {tier.name: tier for tier in DEFAULT_TIERS}
    stated = {
        name: replace(built_in.get(name) or Tier(name), **tier.fields(_TIER))
        for name, tier in _at_most(MAX_TIERS, value)
    }
    tiers = tuple((built_in | stated if stated.keys() <= built_in.keys() else stated).values())
    for above, tier in zip((tiers[0], *tiers), tiers, strict=False):
        if tier.protected and not above.protected:
            value.get(tier.name).fail(
                f"a protected tier cannot rank below the unprotected '{above.name}'. "
                "List tiers from the highest to the lowest."
            )
        if tier.overrides_budgets and not tier.protected:
            value.get(tier.name).fail("only a protected tier may override budgets. Remove the key.")
        if tier.max_time_limit and (tier.default_time_limit or 0) > tier.max_time_limit:
            value.get(tier.name).fail("default_time_limit is above max_time_limit. Lower it.")
    return tiers


def _check_tree(policy: Policy, teams: Value) -> None:
    for name, team in policy.teams.items():
        if team.parent is not None and team.parent not in policy.teams:
            mend = suggest(team.parent, [other for other in policy.teams if other != name])
            teams.get(name).get("parent").fail(f"there is no team '{team.parent}'. {mend}")
    for name in policy.teams:
        chain = [name]
        while (parent := policy.teams[chain[-1]].parent) is not None:
            if parent in chain:
                circle = " -> ".join([*chain, parent])
                teams.get(name).get("parent").fail(f"{circle} is a circle. Remove one parent.")
            chain.append(parent)
            if len(chain) > _DEEPEST_TREE:
                teams.get(name).fail(f"teams nest more than {_DEEPEST_TREE} deep. Flatten them.")


def _check_quotas(policy: Policy, teams: Value) -> None:
    for name, team in policy.teams.items():
        guarantee = team.guarantee or {}
        for model, limit in team.limit.items():
            promised = sum(guarantee.values()) if model == ALL_MODELS else guarantee.get(model, 0)
            if promised > limit:
                teams.get(name).get("limit").fail(
                    f"the limit of {limit / WHOLE:g} is below the guarantee of "
                    f"{promised / WHOLE:g}. Raise the team's limit or lower its guarantee."
                )
        lent = team.lending_limit.keys() - {ALL_MODELS}
        if lent and lent - policy.guarantee(name).keys():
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
        "Mend a misspelt name, or set default_tier to the tier of jobs that name none."
    )
