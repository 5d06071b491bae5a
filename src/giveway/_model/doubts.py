"""A doubt is a reason not to trust some of the figures of `simulate`, `audit` or `report`.

Each of those reports lists its doubts under `doubts`. A figure that a doubt names gets no headline
and no price, and the doubt's text is shown in its place.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any

import msgspec


class Figure(StrEnum):
    """These are the figures that can be in doubt. Their values are public, in JSON."""

    GAIN = "gain"
    """How a policy would change today's delays."""
    SPARE_GPUS = "spare-gpus"
    """How many GPUs a policy could do without."""
    SAVING = "saving"
    """What doing without them would save in a year."""
    COST = "cost"
    """What the fleet, or any part of it, costs."""
    HELD = "held"
    """How many GPUs jobs hold. There may be more."""
    USE = "use"
    """How much the GPUs that are held were used."""
    WASTE = "waste"
    """How many GPUs are wasted in all. Each finding stands, but there may be more."""
    PAST = "past"
    """What an audit finds in a past period. There may be more."""


SIZING = [Figure.SPARE_GPUS, Figure.SAVING]
GAIN_AND_SIZING = [Figure.GAIN, *SIZING]


class DoubtKind(StrEnum):
    """These are the causes of doubt. Their values are public, in JSON."""

    UNEXPLAINED_WAITS = "unexplained-waits"
    JOBS_LEFT_OUT = "jobs-left-out"
    JOBS_MISSING = "jobs-missing"
    JOBS_UNFINISHED = "jobs-unfinished"
    ENDS_UNKNOWN = "ends-unknown"
    OTHER_FLEET = "other-fleet"
    SHORT_PERIOD = "short-period"
    UNIT_UNKNOWN = "unit-unknown"
    CARDS_UNKNOWN = "cards-unknown"
    SLOW_DOWN_UNKNOWN = "slow-down-unknown"
    VIRTUAL_GPUS = "virtual-gpus"
    UNMEASURED = "unmeasured"
    UNLISTED = "unlisted"


class Doubt(msgspec.Struct):
    """This is one doubt. Its fields are keys in JSON."""

    kind: DoubtKind
    figures: list[Figure]
    text: str
    """What is wrong and what to do about it, in whole sentences."""
    policy: str | None = None
    """The policy whose figures are meant, if not all policies' are."""


def is_doubted(doubts: Iterable[Doubt], figure: Figure, policy: str | None = None) -> bool:
    return any(figure in doubt.figures and doubt.policy in (None, policy) for doubt in doubts)


def doubts_in(report: Mapping[str, Any]) -> list[Doubt]:
    """Return a report's doubts. One that version 0.1.0 saved has none."""
    return msgspec.convert(report.get("doubts", []), list[Doubt])
