"""This module defines what a search reports. The fields of its structs are keys under `tuning`."""

from enum import StrEnum

from msgspec import Struct

from giveway.whatif._tuning.figures import Figures
from giveway.whatif._tuning.judging import Gain


class Verdict(StrEnum):
    """This says what came of the search."""

    NOTHING_BETTER = "nothing-better"
    UNPROVEN = "unproven"
    """Nothing was chosen, but the search was cut short while a change looked promising."""
    HELD = "held"
    """On the rest of the history too, the gain is beyond chance, and nothing is worse."""
    UNCLEAR = "unclear"
    """On the rest, nothing is worse, but the gain may be chance."""
    DID_NOT_HOLD = "did-not-hold"
    UNCHECKED = "unchecked"
    """The user stopped the check on the rest."""


class SearchEnd(StrEnum):
    """This says why the search ended."""

    FINISHED = "finished"
    TIME = "time"
    INTERRUPT = "interrupt"


class Part(Struct):
    """This is one of the two parts of the history."""

    jobs: int
    period_s: tuple[float, float]


class KeyChange(Struct):
    """This is one key of the policy, with its values as the file has them. None means not set."""

    key: str
    before: str | int | None
    after: str | int | None


class Trial(Struct):
    """This is how a change did on variants of the first part."""

    title: str
    effect: str
    keys: list[KeyChange]
    variants: int
    before: Figures
    after: Figures
    gain: Gain
    worse: list[str]


class Point(Struct):
    """This is one policy in the trade-off between delay and work redone, on the first part."""

    changes: list[str]
    """Their titles. The user's own policy has none."""
    mean_delay_s: float
    redone_work_pct: float
    worse: list[str]
    is_chosen: bool
    is_on_front: bool = False
    """Whether no other policy did as well by both figures, and better by one."""


class TeamChange(Struct):
    """This is a team's mean delay under the user's policy, and under the chosen one."""

    before_s: float
    after_s: float


class Check(Struct):
    """This is how the chosen policy, or else the unproven change, did on the rest's variants."""

    variants: int
    before: Figures
    after: Figures
    gain: Gain
    worse: list[str]
    mean_delays_s: list[tuple[float, float]]
    """Before and after, on each variant. The first is the history as it was recorded."""
    by_team: dict[str, TeamChange]


class Tuning(Struct):
    """This is the whole result."""

    verdict: Verdict
    ended_by: SearchEnd
    time_wanted_s: float | None
    """If time ran out, a --tune-for that should settle the changes that were left."""
    first_part: Part
    rest: Part
    policies_tried: int
    replays: int
    changes: list[Trial]
    rejected: list[Trial]
    unproven: Trial | None
    """The most promising change that was left. Its figures include the variants that picked it."""
    trade_off: list[Point]
    trade_off_variants: int
    check: Check | None
    notes: list[str]
