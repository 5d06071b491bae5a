"""This module lists the changes that a search may make to a policy.

They bear on when a job gives way, and on who is owed what. None bears on tiers, limits, caps,
weights, graces, `enabled`, `victims` or `preempt_serving`: those are the user's to decide.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._policy.schema import DAY, GuaranteeOrder, Overdue, Policy, VictimOrder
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
    title: str
    effect: str
    """What it does, in sentences."""
    edits: tuple[Edit, ...]
    replaces_old_rule: bool = False
    """Whether it sets a key to its default, from the value that brings back version 0.1.0."""

    def excludes(self, other: "Change") -> bool:
        """Say whether the two share a setting or a key, which a search changes only once."""
        paths = {edit.path for edit in self.edits}
        return self.setting == other.setting or any(edit.path in paths for edit in other.edits)


Candidate = tuple[Change, ...]
"""A policy, as the changes that lead to it from the user's."""
START: Candidate = ()
"""The user's own policy."""


class _Setting(NamedTuple):
    """This is a key that a search may set."""

    section: str
    key: str
    effects: Mapping[Any, str]
    """The values that it tries, and what each does. {} stands for the value."""
    needs_preemption: bool = True

    def value_in(self, policy: Policy) -> Any:
        return getattr(getattr(policy, self.section), self.key)


_SETTINGS = (
    _Setting(
        "preemption",
        "min_runtime",
        dict.fromkeys(
            (_MINUTE, 5 * _MINUTE, 20 * _MINUTE, _HOUR),
            "A new run is safe from most preemption for {}.",
        ),
    ),
    _Setting(
        "preemption",
        "patience",
        {
            None: "A job waits to preempt for longer, the more its victims would lose.",
            **dict.fromkeys(
                (10 * _MINUTE, _HOUR, 6 * _HOUR),
                "After waiting {}, a job preempts lower ranks whatever they lose. One that never "
                "saves can then be stopped again and again.",
            ),
        },
    ),
    _Setting(
        "preemption",
        "max_overtake",
        dict.fromkeys(
            (_HOUR, 6 * _HOUR, float(DAY)), "Smaller jobs may overtake a waiting one for {}."
        ),
        needs_preemption=False,
    ),
    _Setting(
        "preemption",
        "head_start",
        {
            0.0: "A new gang waits its turn among its equals.",
            **dict.fromkeys((15 * _MINUTE, _HOUR), "A new gang goes before its equals for {}."),
        },
    ),
    _Setting(
        "fair_share",
        "half_life",
        dict.fromkeys(
            (6 * _HOUR, float(DAY), 7.0 * DAY), "A team's past use counts for half after {}."
        ),
        needs_preemption=False,
    ),
    _Setting(
        "preemption",
        "overdue",
        {
            Overdue.WITHIN_FAIR_SHARE: "A job that has been overtaken for too long takes its turn "
            "within fair share.",
            Overdue.BEFORE_FAIR_SHARE: "A job that has been overtaken for too long takes its turn "
            "before fair share.",
        },
        needs_preemption=False,
    ),
    _Setting(
        "preemption",
        "victim_order",
        {
            VictimOrder.LOWER_TIERS_FIRST: "A higher tier is preempted only if the lower ones are "
            "not enough.",
            VictimOrder.BORROWERS_FIRST: "Borrowers are preempted before other teams' guaranteed "
            "jobs, and a victim's tier only weights its loss.",
        },
    ),
    _Setting(
        "preemption",
        "guarantee_order",
        {
            GuaranteeOrder.UNSAVED_FIRST: "Within a tier, a guarantee first covers the jobs that "
            "would lose work if they were stopped.",
            GuaranteeOrder.OLDEST_FIRST: "Within a tier, a guarantee first covers the oldest jobs, "
            "and a waiting job can claim the cover of a later one.",
        },
        needs_preemption=False,
    ),
    _Setting(
        "fair_share",
        "over_time",
        {
            True: "Teams' shares are evened out over days.",
            False: "Shares are not evened out over days, so one job can keep an equal team out for "
            "long.",
        },
        needs_preemption=False,
    ),
    # If the user has forbidden moving jobs, that stands.
    _Setting("preemption", "consolidate", {False: "No job is moved to bring free GPUs together."}),
)

_OLD_RULES = {
    "patience": _HOUR,
    "head_start": 0,
    "overdue": Overdue.BEFORE_FAIR_SHARE,
    "victim_order": VictimOrder.BORROWERS_FIRST,
    "guarantee_order": GuaranteeOrder.OLDEST_FIRST,
    "over_time": False,
}
"""These values bring back the rules of version 0.1.0."""


def changes_of_settings(policy: Policy) -> Iterator[Change]:
    for setting in _SETTINGS:
        if setting.needs_preemption and not policy.preemption.enabled:
            continue
        path = (setting.section, setting.key)
        before = setting.value_in(policy)
        is_old_rule = (setting.key, before) in _OLD_RULES.items()
        for value, effect in setting.effects.items():
            if value == before:
                continue
            shown = show_value(_as_written(value))
            yield Change(
                setting.key,
                title=f"no {setting.key}" if value is None else f"{setting.key}: {shown}",
                effect=effect.format(shown),
                edits=(Edit(path, value, _as_written(before), _as_written(value)),),
                replaces_old_rule=is_old_rule and value == setting.value_in(Policy()),
            )


def with_old_rules_together(changes: Sequence[Change]) -> Sequence[Change]:
    """If several of the changes replace an old rule, put first one that makes all of those.

    Their gains may each be lost in chance, or come only with the others.
    """
    parts = [change for change in changes if change.replaces_old_rule]
    if len(parts) < 2:
        return changes
    together = Change(
        "old rules",
        title="defaults for the rules of 0.1.0",
        effect=" ".join(part.effect for part in parts),
        edits=tuple(edits_of(parts)),
    )
    return [together, *changes]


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
