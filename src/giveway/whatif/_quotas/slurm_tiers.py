"""This module turns Slurm's QOS into tiers.

A site's own QOS say little about a policy but their order. Those that `giveway export` made are
known by their descriptions, and also give the caps and the rules of preemption.
"""

import itertools
import re
from collections import Counter

from giveway._policy.slurm import DEFAULT_QOS, PROTECTED_TIER, ROOT_ACCOUNT, TIER
from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration
from giveway._slurm.tres import parse_amounts
from giveway.whatif._quotas.draft import Draft, Settings, as_duration, check_size
from giveway.whatif._quotas.slurm_dump import Row

WHOLE_NUMBER = re.compile("[0-9]{1,10}")
_CARRIED = ("Name", "Priority", "MaxWall", "ID", "Descr")
_CARRIED_IF_EXPORTED = (*_CARRIED, "Preempt", "GraceTime", "PreemptExemptTime")
_EXPORTED_VALUES = {"PreemptMode": "requeue", "Flags": "denyonlimit"}
_DEFAULT_VALUES = ("", "00:00:00", "cluster", "1.000000")


def add_tiers(qos: list[Row], associations: list[Row], draft: Draft) -> None:
    """Add a tier for each priority, the highest first. It has the name of one of its QOS."""
    exported = list(filter(_is_exported, qos))
    if exported:
        for row in itertools.filterfalse(_is_exported, qos):
            draft.drop("a QOS that is not among the exported tiers", row["Name"])
    qos = sorted(exported or qos, key=_priority_of, reverse=True)
    check_size(tiers=len({_priority_of(row) for row in qos}))
    for _, group in itertools.groupby(qos, key=_priority_of):
        rows = sorted(group, key=lambda row: row["Name"] != DEFAULT_QOS)
        draft.tiers[rows[0]["Name"]] = _tier_of(rows, associations, draft)

    if exported:
        _add_protection(qos, draft)
        _add_preemption(qos, draft)
    else:
        _open_lowest_tier(draft)
        draft.comments.append(
            "Each QOS priority becomes a tier. A tier may preempt lower ones, whatever Slurm's "
            "Preempt says, and no tier is protected."
        )
    _add_default_tier(associations, draft)


def _is_exported(qos: Row) -> bool:
    return qos.get("Descr") in (TIER, PROTECTED_TIER)


def _priority_of(qos: Row) -> int:
    text = qos.get("Priority") or "0"
    if not WHOLE_NUMBER.fullmatch(text):
        raise ValueError(f"the priority {quoted(text)} is not a whole number.")
    return int(text)


def _open_lowest_tier(draft: Draft) -> None:
    lowest = list(draft.tiers)[-1]
    if draft.tiers[lowest].pop("teams") is not None:
        draft.drop("who may use the lowest tier, which has to be open to all", f"QOS {lowest}")


def _tier_of(qos: list[Row], associations: list[Row], draft: Draft) -> Settings:
    """Return the tier for the QOS of one priority."""
    names = [row["Name"] for row in qos]
    is_exported = _is_exported(qos[0])
    for row in qos:
        owner = f"QOS {row['Name']}"
        if is_exported:
            added = {k: v for k, v in row.items() if v.lower() != _EXPORTED_VALUES.get(k)}
            drop_other_columns(added, (*_CARRIED_IF_EXPORTED, "MaxTRESPA"), owner, draft)
        else:
            drop_other_columns(row, _CARRIED, owner, draft)

    max_time_limit = None
    max_wall = qos[0].get("MaxWall")
    if any(row.get("MaxWall") != max_wall for row in qos):
        draft.drop("MaxWall, which differs among QOS of the same priority", ", ".join(names))
    elif max_wall:
        max_time_limit = as_duration(parse_duration(max_wall))
    return {
        "protected": False,
        "priority_classes": (names[1:] or None) if is_exported else names,
        "teams": _teams_allowed(names, associations, draft, is_exported=is_exported),
        "max_time_limit": max_time_limit,
    }


def _teams_allowed(
    qos_names: list[str], associations: list[Row], draft: Draft, *, is_exported: bool
) -> list[str] | None:
    """Return the teams that may use any of some QOS, or None if all may.

    A team grants a tier to all that are below it, so it is named only if all of those may use it.
    """
    if not any(row.get("QOS") for row in associations):
        return None
    wanted = set(qos_names)
    allowed = {
        row["Account"] for row in associations if wanted & set(row.get("QOS", "").split(","))
    }
    parent_of = {name: team.get("parent") for name, team in draft.teams.items()}
    leaves = parent_of.keys() - set(parent_of.values())
    # An export gives the root account each tier that is open to teams which it does not name.
    if leaves <= allowed and (ROOT_ACCOUNT in allowed or not is_exported):
        return None
    short = set()
    for leaf in leaves - allowed:
        name: str | None = leaf
        while name and name not in short:
            short.add(name)
            name = parent_of.get(name)
    for parent in sorted(allowed & short & parent_of.keys()):
        if draft.teams[parent].get("users"):
            draft.drop(f"QOS {qos_names[0]} for an account but not for all below it", parent)
    whole = (allowed & parent_of.keys()) - short
    return sorted(name for name in whole if parent_of[name] not in whole)


def _add_protection(qos: list[Row], draft: Draft) -> None:
    """Protect the tiers that were exported so, as far down as Slurm still never preempts them."""
    preempted = {name for row in qos for name in row.get("Preempt", "").split(",")}
    is_below_unprotected = False
    for row in qos:
        owner = f"QOS {row['Name']}"
        caps = parse_amounts(row.get("MaxTRESPA", ""))
        was_protected = row["Descr"] == PROTECTED_TIER
        tier = draft.tiers.get(row["Name"])
        if tier and was_protected and row["Name"] not in preempted and not is_below_unprotected:
            tier["protected"] = True
            if "gres/gpu" in caps:
                _add_cap(tier["teams"], caps.pop("gres/gpu"), draft)
        else:
            is_below_unprotected = True
            if was_protected:
                draft.drop("the protection of a tier that can be preempted or outranked", owner)
        for resource in caps:
            draft.drop(f"MaxTRESPA {resource}", owner)


def _add_cap(teams: list[str] | None, cap: float, draft: Draft) -> None:
    """Give the cap to each team that may use a tier. A parent's would cover all below it."""
    children: dict[str | None, list[str]] = {}
    for name, team in draft.teams.items():
        children.setdefault(team.get("parent"), []).append(name)
    holders = [draft.team_defaults] if teams is None else []
    left, seen = list(teams or ()), set()
    while left:
        if (name := left.pop()) not in seen:
            seen.add(name)
            left += children.get(name, ())
            holders += [] if name in children else [draft.teams[name]]
    for holder in holders:
        holder["protected"] = max(cap, holder.get("protected", 0))


def _add_preemption(qos: list[Row], draft: Draft) -> None:
    victims = [row for row in qos if not draft.tiers.get(row["Name"], {}).get("protected")]
    if any(row.get("Preempt") for row in qos):
        for row in qos:
            lower = {each["Name"] for each in victims if _priority_of(each) < _priority_of(row)}
            if set(filter(None, row.get("Preempt", "").split(","))) != lower:
                draft.drop("a Preempt that is not just the lower tiers", f"QOS {row['Name']}")
    elif all(row.get("PreemptMode", "").lower() != "requeue" for row in qos):
        draft.preemption["enabled"] = False

    for key, column in (("grace", "GraceTime"), ("min_runtime", "PreemptExemptTime")):
        times = {parse_duration(row.get(column) or "0") for row in victims or qos}
        draft.preemption[key] = as_duration(max(times))
        if len(times) > 1:
            draft.drop(f"a {column} that is less than the longest", "the tiers' QOS")


def _add_default_tier(associations: list[Row], draft: Draft) -> None:
    """Take the QOS that most accounts have as their default."""
    defaults = {
        row["Account"]: row.get("Def QOS") or DEFAULT_QOS
        for row in associations
        if row["Account"] in draft.teams and not row.get("User")
    }
    tier_of = {
        qos: name
        for name, tier in draft.tiers.items()
        for qos in (name, *(tier["priority_classes"] or ()))
    }
    counts = Counter(tier_of[qos] for qos in defaults.values() if qos in tier_of)
    otherwise = tier_of.get(DEFAULT_QOS) or list(draft.tiers)[-1]
    draft.default_tier = max(counts, key=counts.__getitem__, default=otherwise)
    for account, qos in defaults.items():
        if qos != DEFAULT_QOS and tier_of.get(qos) != draft.default_tier:
            draft.drop("an account's own default QOS", account)


def drop_other_columns(row: Row, carried: tuple[str, ...], owner: str, draft: Draft) -> None:
    stated = {column: value for column, value in row.items() if value not in _DEFAULT_VALUES}
    draft.drop_other_keys(stated, carried, owner)
