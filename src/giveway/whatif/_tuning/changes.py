"""This module lists the changes that a search may make to a policy.

They bear on when a job gives way, and on who is owed what. None bears on tiers, limits, caps,
weights, graces, or which jobs may be preempted at all: those are the user's to decide.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._policy.schema import DAY, Overdue, Policy
from giveway.whatif._quotas.draft import as_duration

_MINUTE = 60.0
_HOUR = 3600.0


class Edit(NamedTuple):
    """An Edit gives one key of the policy a value."""

    path: tuple[str, ...]
    value: Any
    """Seconds, whole GPUs, a flag or a word. None removes the key."""
    before: str | int | None
    """This and `after` are as a policy file has them. None means that the key is not set."""
    after: str | int | None


class Change(NamedTuple):
    """A Change is one step that a search can take."""

    setting: str
    """Changes of one setting exclude each other."""
    title: str
    effect: str
    """What it does, as a sentence."""
    edits: tuple[Edit, ...]


Candidate = tuple[Change, ...]
"""A policy, as the changes that lead to it from the user's."""
START: Candidate = ()
"""The user's own policy."""


class _Setting(NamedTuple):
    """This is a key that a search may set, with the values that it tries."""

    section: str
    key: str
    values: tuple[Any, ...]
    effect: str
    """{} stands for the value."""
    needs_preemption: bool = True


_SETTINGS = (
    _Setting(
        "preemption",
        "min_runtime",
        (_MINUTE, 5 * _MINUTE, 20 * _MINUTE, _HOUR),
        "A new run is safe from most preemption for {}.",
    ),
    _Setting(
        "preemption",
        "patience",
        (None, 10 * _MINUTE, _HOUR, 6 * _HOUR),
        "After waiting {}, a job preempts lower ranks whatever they lose. One that never saves "
        "can then be stopped again and again.",
    ),
    _Setting(
        "preemption",
        "max_overtake",
        (_HOUR, 6 * _HOUR, float(DAY)),
        "Smaller jobs may overtake a waiting one for {}.",
        needs_preemption=False,
    ),
    _Setting(
        "preemption",
        "head_start",
        (0.0, 15 * _MINUTE, _HOUR),
        "A new gang goes before its equals for {}.",
    ),
    _Setting(
        "fair_share",
        "half_life",
        (6 * _HOUR, float(DAY), 7.0 * DAY),
        "A team's past use counts for half after {}.",
        needs_preemption=False,
    ),
    _Setting(
        "preemption",
        "overdue",
        tuple(Overdue),
        "A job that has been overtaken for too long takes its turn {}.",
        needs_preemption=False,
    ),
    # If the user has forbidden moving jobs, that stands.
    _Setting("preemption", "consolidate", (False,), "No job is moved to bring free GPUs together."),
)
_WITHOUT_PATIENCE = "A job waits to preempt for longer, the more its victims would lose."


def changes_of_settings(policy: Policy) -> Iterator[Change]:
    for setting in _SETTINGS:
        if setting.needs_preemption and not policy.preemption.enabled:
            continue
        path = (setting.section, setting.key)
        before = getattr(getattr(policy, setting.section), setting.key)
        for value in setting.values:
            if value == before:
                continue
            shown = show_value(_as_written(value))
            effect = setting.effect.format(shown.replace("-", " "))
            yield Change(
                setting.key,
                title=f"no {setting.key}" if value is None else f"{setting.key}: {shown}",
                effect=_WITHOUT_PATIENCE if value is None else effect,
                edits=(Edit(path, value, _as_written(before), _as_written(value)),),
            )


def edits_of(changes: Iterable[Change]) -> list[Edit]:
    return [edit for change in changes for edit in change.edits]


def with_changes(policy: Policy, changes: Iterable[Change]) -> Policy:
    teams = dict(policy.teams)
    # As in a file, a team that is named gets the defaults, but for this one.
    new_team = replace(policy.team_defaults, reclaim_idle=None)
    for edit in edits_of(changes):
        match edit.path:
            case "teams", team, _:
                guarantee = {ALL_MODELS: edit.value * WHOLE}
                teams[team] = replace(teams.get(team, new_team), guarantee=guarantee)
            case section, key:
                changed = replace(getattr(policy, section), **{key: edit.value})
                policy = replace(policy, **{section: changed})
    return replace(policy, teams=teams)


def show_value(written: str | int | None) -> str:
    return "not set" if written is None else str(written).lower()


def _as_written(value: float | str | None) -> str | bool | None:
    if value is None or isinstance(value, bool):
        return value
    return str(value) if isinstance(value, str) else as_duration(value)
