"""This module picks out the groups of jobs that a change of scheduler leaves worse off."""

from typing import Any

from giveway._protocol.units import count_of

Report = dict[str, Any]
"""A report, or any dict within one."""

_MAX_TEAMS_LISTED = 3


def added_delay(change: Report) -> float:
    return float((change["mean_after_s"] or 0) - (change["mean_before_s"] or 0))


def is_worse_off(change: Report) -> bool:
    """Return whether a group has a job that does not finish, or a noticeably longer mean delay."""
    return bool(change["stranded"] or (change["later"] and added_delay(change) > 0))


def worst_first(groups: Report) -> list[tuple[str, Report]]:
    """Return each group's name and change, with those that lose most first."""

    def rank(group: tuple[str, Report]) -> tuple[bool, float]:
        _, change = group
        return not is_worse_off(change), -added_delay(change)

    return sorted(groups.items(), key=rank)


def list_losers(changes: Report) -> str:
    """List the tiers, sizes and teams that are worse off, or return "" if none is."""
    tiers = [name for name, change in changes["by_tier"].items() if is_worse_off(change)]
    sizes = [name for name, change in changes["by_size"].items() if is_worse_off(change)]
    teams = [name for name, change in worst_first(changes["by_team"]) if is_worse_off(change)]
    losers = [f"the {name} tier" for name in tiers]
    losers += [f"jobs of {name}" for name in sizes]
    losers += [f"team {name}" for name in teams[:_MAX_TEAMS_LISTED]]
    if len(teams) > _MAX_TEAMS_LISTED:
        losers.append(count_of(len(teams) - _MAX_TEAMS_LISTED, "more team"))
    return ", ".join(losers)
